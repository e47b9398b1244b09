"""The connection between a worker and its node's launcher: a Unix socket with lines of JSON.

The launcher sends its orders once the run is prepared, then at most one byte, which means "stop".
The worker reports when it has begun and how it ended. If the socket closes before that, it died.
"""

import json
import os
import select
import socket
import time
from dataclasses import asdict, dataclass, field
from typing import Any, Literal

from launcher.dispatch import LINK_ADDRESS


@dataclass(frozen=True)
class Outcome:
    kind: Literal["finished", "stopped", "killed", "mistake", "crash"]
    text: str = ""
    time: float = field(default_factory=time.time)

    @property
    def failed(self) -> bool:
        return self.kind not in ("finished", "stopped")


def root_cause(outcomes: list[Outcome]) -> Outcome:
    """When one rank ends, the others crash in their collectives, so crashes are blamed last."""
    order = ["killed", "mistake", "crash", "stopped", "finished"]
    return min(outcomes, key=lambda outcome: (order.index(outcome.kind), outcome.time))


def encode(message: dict[str, Any]) -> bytes:
    return json.dumps(message).encode() + b"\n"


class Link:
    """The worker's end."""

    def __init__(self) -> None:
        self.socket = socket.socket(socket.AF_UNIX)
        self.socket.connect("\0" + os.environ.pop(LINK_ADDRESS))

    def orders(self) -> dict[str, Any]:
        with self.socket.makefile("rb", buffering=0) as lines:  # unbuffered: "stop" may follow
            return json.loads(lines.readline())

    def stop_requested(self) -> bool:
        return bool(select.select([self.socket], [], [], 0)[0])

    def begin(self) -> None:
        self.socket.sendall(encode({}))

    def end(self, outcome: Outcome) -> None:
        self.socket.sendall(encode(asdict(outcome)))
