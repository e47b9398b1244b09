"""The workers of one node, as their launcher sees them."""

import json
import os
import re
import secrets
import select
import signal
import socket
import struct
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from importlib.resources import files
from typing import IO, Any

import psutil

from launcher.dispatch import LINK_ADDRESS, PYTHON
from launcher.dispatch.link import Outcome, encode, root_cause
from launcher.dispatch.placement import Node
from launcher.dispatch.signals import Signals

GRACE = 1.0  # seconds in which the other ranks may report, once one has failed
PLACEMENT = ("RANK", "WORLD_SIZE")
# An entry of torchrun's failure report. Its root cause comes last.
FAILURE = re.compile(
    r"local_rank: (?P<rank>\d+)\)\s+exitcode +: (?P<status>-?\d+) \(pid: (?P<pid>\d+)"
)


def agent_command(launcher: str, node: Node, processes: int, arguments: Sequence[str]) -> list[str]:
    start = [*PYTHON, "-m", "launcher.dispatch.agent", f"{node.host}:{node.port}"]
    if launcher == "accelerate":
        start += ["accelerate", "launch"]
        start += [f"--config_file={files('launcher') / 'configs' / 'accelerate.yaml'}"]
        start += [f"--num_machines={node.count}", f"--machine_rank={node.rank}"]
        start += [f"--num_processes={processes * node.count}"]
    else:
        start += ["torchrun", f"--nnodes={node.count}", f"--node-rank={node.rank}"]
        start += [f"--nproc-per-node={processes}"]
    return [*start, "-m", "launcher", *arguments]


@contextmanager
def start_workers(
    command: list[str], count: int, environment: Mapping[str, str]
) -> Iterator["Workers"]:
    """Start workers, which import and then wait for orders. None is left when the block ends."""
    name = f"launch-{secrets.token_hex(16)}"
    inherited = {key: value for key, value in os.environ.items() if key not in PLACEMENT}
    with socket.socket(socket.AF_UNIX) as listener, tempfile.TemporaryFile() as log:
        listener.bind("\0" + name)  # an abstract address leaves no file behind
        listener.listen(socket.SOMAXCONN)
        # torchrun's own complaints go to the log. Workers write everything to its standard output.
        agent = subprocess.Popen(
            command,
            env={**inherited, **environment, LINK_ADDRESS: name, "LAUNCH_PID": str(os.getpid())},
            stdin=subprocess.DEVNULL,
            stdout=sys.stderr,
            stderr=log,
            start_new_session=True,
        )
        workers = Workers(agent, listener, log, count)
        try:
            yield workers
        finally:
            workers.kill()


@dataclass
class Workers:
    agent: subprocess.Popen[bytes]
    listener: socket.socket
    log: IO[bytes]
    count: int
    unread: dict[socket.socket, bytes] = field(default_factory=dict)
    pids: dict[socket.socket, int] = field(default_factory=dict)
    outcomes: list[Outcome] = field(default_factory=list)
    first_silent: int | None = None  # the pid of the first worker to die without reporting
    begun: bool = False

    def supervise(
        self, orders: dict[str, Any], signals: Signals, elsewhere: Callable[[], list[Outcome]]
    ) -> Outcome:
        """Give the orders, pass on a request to stop, and wait for the end.

        `elsewhere` gives other nodes' failures, since NCCL hangs on those rather than raising.
        """
        next_look = 0.0
        told_to_stop = False
        while not self._over():
            if signals.impatient or (signals.urgent and not self.begun):
                return Outcome("stopped")
            if signals.received and self.begun and not told_to_stop:
                told_to_stop = True
                self._ask_to_stop(signals)
            if self.begun and time.monotonic() > next_look:
                next_look = time.monotonic() + 1
                if failures := elsewhere():
                    return root_cause(failures)
            ready = select.select([self.listener, *self.unread], [], [], 0.05)[0]
            if not ready and self.agent.poll() is not None:
                self.outcomes.append(Outcome("killed"))
                break
            for connection in ready:
                if connection is self.listener:
                    self._accept(orders)
                else:
                    self._read(connection)
        outcome = root_cause(self.outcomes)
        return self._explain_death() if outcome.kind == "killed" else outcome

    def _ask_to_stop(self, signals: Signals) -> None:
        for connection in self.unread:  # the ranks all-reduce the request, so one is enough
            with suppress(OSError):
                connection.sendall(b".")
        again = " Ctrl-C again stops without saving." * (signal.SIGINT in signals.received)
        print(f"Saving after this step.{again}", file=sys.stderr)

    def _over(self) -> bool:
        failures = [outcome.time for outcome in self.outcomes if outcome.failed]
        overdue = bool(failures) and time.time() > min(failures) + GRACE
        return overdue or len(self.outcomes) >= self.count

    def _accept(self, orders: dict[str, Any]) -> None:
        connection, _ = self.listener.accept()
        peer = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
        pid, user, _ = struct.unpack("3I", peer)
        if user != os.geteuid():  # an abstract address has no permissions of its own
            connection.close()
            return
        self.unread[connection], self.pids[connection] = b"", pid
        with suppress(OSError):  # a worker that has died shows as a closed connection
            connection.sendall(encode(orders))

    def _read(self, connection: socket.socket) -> None:
        received = b""
        with suppress(OSError):
            received = connection.recv(2**16)
        *messages, self.unread[connection] = (self.unread[connection] + received).split(b"\n")
        self.begun |= b"{}" in messages
        ends = [Outcome(**json.loads(message)) for message in messages if message != b"{}"]
        if ends or not received:
            self.outcomes += ends or [Outcome("killed")]
            if not ends and not self.first_silent:
                self.first_silent = self.pids[connection]
            del self.unread[connection]
            connection.close()

    def _explain_death(self) -> Outcome:
        """Read from torchrun's log why a worker ended without reporting.

        torchrun may list several workers and blame the wrong one, so ours is found by its pid.
        """
        self._kill(self._descendants())
        self.linger(5)
        self.log.seek(0)
        log = self.log.read().decode(errors="replace").strip()
        found = None
        for found in FAILURE.finditer(log):
            if int(found["pid"]) == self.first_silent:
                break
        status = int(found["status"]) if found else self.agent.returncode or 0
        who = f"The worker of local rank {found['rank']}" if found else "torchrun"
        if status < 0:
            hint = " The system does that when memory runs out." * (-status == signal.SIGKILL)
            return Outcome("killed", f"{who} was killed by {signal.Signals(-status).name}.{hint}")
        return Outcome("killed", f"{who} exited with status {status}." if found else log[-4000:])

    def linger(self, seconds: float) -> None:
        with suppress(subprocess.TimeoutExpired):
            self.agent.wait(seconds)

    def kill(self) -> None:
        descendants = self._descendants()
        self.agent.kill()
        self._kill(descendants)
        self.agent.wait()
        for connection in self.unread:
            connection.close()

    def _descendants(self) -> list[psutil.Process]:
        with suppress(psutil.Error):
            if self.agent.poll() is None:
                return psutil.Process(self.agent.pid).children(recursive=True)
        return []

    @staticmethod
    def _kill(processes: list[psutil.Process]) -> None:
        """Kill them, and wait until they are gone, so that none can still write to the run."""
        for process in processes:
            with suppress(psutil.Error):
                process.kill()
        deadline = time.monotonic() + 30
        for process in processes:
            with suppress(psutil.Error):
                while process.status() != psutil.STATUS_ZOMBIE and time.monotonic() < deadline:
                    time.sleep(0.01)
