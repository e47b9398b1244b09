"""The GPU benchmark's workers start together, and take turns on the card by a file lock."""

import fcntl
import os
from functools import cache
from pathlib import Path

LOCK, ROOMY = "BENCHMARK_LOCK", "BENCHMARK_ROOMY_CARD"


def arrange_turns(folder: Path, roomy: bool) -> None:
    """On a `roomy` card, workers load and compile side by side. They are always timed alone."""
    os.environ.update({LOCK: str(folder / "lock"), ROOMY: "1" if roomy else ""})


def take_turn(*, alone: bool = False) -> None:
    """Wait for the card. The turn ends with this process, which then has given back its memory."""
    if LOCK in os.environ:
        fcntl.flock(
            _lock_file(), fcntl.LOCK_SH if os.environ[ROOMY] and not alone else fcntl.LOCK_EX
        )


@cache
def _lock_file() -> int:
    return os.open(os.environ[LOCK], os.O_CREAT)
