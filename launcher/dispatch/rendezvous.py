"""The rendezvous store, which ranks use before a process group and its timeouts exist."""

import os
import socket
import time
from datetime import timedelta
from typing import Any

from launcher.errors import LaunchError

CONNECT_TIMEOUT = timedelta(minutes=10)


def is_loopback(host: str) -> bool:
    return host == "localhost" or host.startswith("127.")


def keep_on_loopback() -> None:
    for name in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
        os.environ.setdefault(name, socket.if_indextoname(1))


def serve_store(host: str, port: int) -> Any:
    """Serve PyTorch's store. Later stores of this process on that port share the server.

    PyTorch by itself listens on every interface, whatever the address.
    """
    from torch.distributed import TCPStore

    everywhere = not is_loopback(host)
    both = everywhere and socket.has_dualstack_ipv6()
    family = socket.AF_INET6 if both else socket.AF_INET
    try:
        address = ("" if everywhere else host, port)
        listener = socket.create_server(address, family=family, dualstack_ipv6=both)
    except OSError as error:
        raise LaunchError(
            f"Cannot listen on {host}:{port}: {os.strerror(error.errno or 0)}. "
            "Set MASTER_PORT to a free port."
        ) from error
    return TCPStore(
        host if not everywhere else "localhost",
        listener.getsockname()[1],
        is_master=True,
        wait_for_workers=False,
        multi_tenant=True,
        master_listen_fd=listener.detach(),
    )


class Meeting:
    """Rank 0 announces once that the run is prepared, however long that takes."""

    def __init__(self) -> None:
        from torch.distributed import DistError, TCPStore

        if not (os.environ.get("MASTER_ADDR") and os.environ.get("MASTER_PORT", "").isdecimal()):
            raise LaunchError("RANK is set, so MASTER_ADDR and MASTER_PORT must be set too.")
        host, port = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
        self.key = f"launch/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}"
        # torchrun may give node 0 of several a loopback address that the others do not use.
        if is_loopback(host) and os.environ.get("GROUP_WORLD_SIZE", "1") == "1":
            keep_on_loopback()
        if os.environ["RANK"] == "0" and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True":
            self.store = serve_store(host, port)
            return
        try:
            self.store = TCPStore(host, port, timeout=CONNECT_TIMEOUT)
        except DistError as error:
            raise LaunchError(
                f"Nothing answers at {host}:{port}. Check MASTER_ADDR, MASTER_PORT and node 0."
            ) from error

    def announce(self, text: str) -> None:
        self.store.set(self.key, text)

    def hear(self) -> str | None:
        """What rank 0 announces, or None if it ends first."""
        from torch.distributed import DistError

        try:
            while not self.store.check([self.key]):
                time.sleep(0.05)
            return self.store.get(self.key).decode()
        except DistError:
            return None
