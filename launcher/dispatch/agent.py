"""`python -m launcher.dispatch.agent HOST:PORT torchrun|accelerate ARGUMENTS`.

Runs the stock launcher in this process, around a rendezvous that listens only where it must.
"""

import os
import signal
import sys
from importlib import import_module

from launcher.dispatch.rendezvous import is_loopback, keep_on_loopback, serve_store
from launcher.dispatch.signals import die_with_parent
from launcher.errors import LaunchError
from launcher.imports import without_gc


def main() -> None:
    die_with_parent()
    if os.environ.get("LAUNCH_PID", str(os.getppid())) != str(os.getppid()):
        sys.exit("The launcher ended before its workers started.")
    signal.signal(signal.SIGUSR1, signal.SIG_IGN)  # it would kill torchrun and not the workers
    with without_gc(freeze=True):
        import_module("torch")
    _, endpoint, *sys.argv = sys.argv
    host, _, port = endpoint.rpartition(":")
    if is_loopback(host):
        keep_on_loopback()
    if {"--node-rank=0", "--machine_rank=0"} & set(sys.argv):
        try:
            store = serve_store(host, int(port))
        except LaunchError as error:
            sys.exit(str(error))
        port = store.port
    # torchrun reads each option from PET_NAME too, also when accelerate is the one to call it.
    bracketed = f"[{host}]" if ":" in host else host
    os.environ |= {"PET_RDZV_ENDPOINT": f"{bracketed}:{port}", "PET_RDZV_BACKEND": "static"}
    os.environ |= {"PET_LOG_DIR": os.devnull, "PET_MAX_RESTARTS": "0", "PYTHONSAFEPATH": "1"}
    os.environ.setdefault("TORCH_ELASTIC_SHUTDOWN_TIMEOUT", "3600")  # a save may outlast 30 s
    if sys.argv[0] == "accelerate":
        from accelerate.commands.accelerate_cli import main as accelerate

        accelerate()
    else:
        from torch.distributed.run import main as torchrun

        torchrun()


if __name__ == "__main__":
    main()
