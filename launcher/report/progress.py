"""Progress for people: one live line on a terminal, plain lines in a log."""

from collections import deque
from datetime import timedelta
from typing import Self

from rich import progress

from launcher.report.terminal import console, size

RECENT_STEPS = 50  # speed and time left follow these, and so forget a slow start


class Progress:
    def __init__(self, done: int, total: int, log_every: int) -> None:
        self._first, self._total, self._log_every = done + 1, total, log_every
        self._recent: deque[tuple[int, float]] = deque(maxlen=RECENT_STEPS)
        self._bar = progress.Progress(
            progress.BarColumn(bar_width=None),
            progress.TextColumn("{task.description}", markup=False),
            console=console,
            refresh_per_second=2,
            redirect_stdout=False,
        )
        self._task = self._bar.add_task(f"step {done}/{total}", total=total, completed=done)

    def __enter__(self) -> Self:
        if console.is_interactive:
            self._bar.start()
            console.show_cursor()  # a killed worker could not bring it back
        return self

    def __exit__(self, *error: object) -> None:
        if console.is_interactive:
            self._bar.stop()

    def advance(self, step: int, loss: float, tokens: int, seconds: float, memory: int) -> None:
        self._recent.append((tokens, seconds))
        recent_tokens, recent_seconds = map(sum, zip(*self._recent, strict=True))
        left = round((self._total - step) * recent_seconds / len(self._recent))
        line = (
            f"step {step}/{self._total}  loss {loss:.4f}  "
            f"{recent_tokens / (recent_seconds or 1):,.0f} tokens/s  "
            f"{size(memory)}  {timedelta(seconds=left)} left"
        )
        if console.is_interactive:
            self._bar.update(self._task, completed=step, description=line)
        elif step % self._log_every == 0 or step in (self._first, self._total):
            console.print(line)
