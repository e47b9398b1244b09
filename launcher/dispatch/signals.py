"""Turning signals into a checkpoint and a clean stop, and leaving no orphan process."""

import ctypes
import io
import signal
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

PR_SET_PDEATHSIG = 1


class Signals:
    """Installs handlers that record SIGTERM, SIGUSR1, SIGINT and SIGHUP."""

    def __init__(self) -> None:
        self.received: list[int] = []
        self._interrupts = False
        self._ctrl_c_times: list[float] = []
        numbers = [signal.SIGTERM, signal.SIGUSR1, signal.SIGINT]
        if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # as nohup leaves it
            numbers.append(signal.SIGHUP)
        for number in numbers:
            signal.signal(number, self._receive)

    def _receive(self, number: int, _frame: object) -> None:
        self.received.append(number)
        if number == signal.SIGINT:
            self._ctrl_c_times.append(time.monotonic())
        if self._interrupts and self.urgent:
            self._interrupts = False
            raise KeyboardInterrupt

    @property
    def urgent(self) -> bool:
        """Any signal but SIGUSR1, which waits for a step so that each requeued job progresses."""
        return any(number != signal.SIGUSR1 for number in self.received)

    @property
    def impatient(self) -> bool:
        """Whether Ctrl-C was pressed twice. A wrapper that forwards SIGINT doubles one press."""
        times = self._ctrl_c_times
        return bool(times) and times[-1] - times[0] > 0.2

    @contextmanager
    def interrupting(self) -> Iterator[None]:
        """For work that has nothing to save: an urgent signal raises KeyboardInterrupt."""
        if self.urgent:
            raise KeyboardInterrupt
        self._interrupts = True
        try:
            yield
        finally:
            self._interrupts = False


class _IgnoringErrors(io.FileIO):
    def write(self, data: Any) -> int:
        try:
            return super().write(data)
        except OSError:
            return len(data)


def ignore_broken_stderr() -> None:
    """Writes to a closed terminal or pipe must not abort the checkpoint save."""
    raw = _IgnoringErrors(2, "w", closefd=False)
    encoding = sys.stderr.encoding
    sys.stderr = io.TextIOWrapper(raw, encoding, "backslashreplace", write_through=True)


def die_with_parent() -> None:
    """Have the kernel kill this process when its parent ends, even by SIGKILL."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))
