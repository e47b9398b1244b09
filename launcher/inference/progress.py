"""Progress through rows: one live line on a terminal, and a plain line now and then in a log."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from time import monotonic

from rich import progress

from launcher.report.terminal import console

LOG_EVERY = 10  # seconds


@contextmanager
def counting(label: str, total: int, done: int = 0) -> Iterator[Callable[[], None]]:
    """Yield the function to call as each row is done."""
    columns = (progress.TextColumn(label), progress.BarColumn(), progress.MofNCompleteColumn())
    bar = progress.Progress(
        *columns,
        progress.TimeRemainingColumn(),
        console=console,
        transient=True,
        redirect_stdout=False,
    )
    task, logged_at = bar.add_task("", total=total, completed=done), monotonic()

    def advance() -> None:
        nonlocal done, logged_at
        done += 1
        bar.advance(task)
        if not console.is_interactive and (done == total or monotonic() - logged_at > LOG_EVERY):
            logged_at = monotonic()
            console.print(f"{label} {done:,}/{total:,}")

    with bar if console.is_interactive else nullcontext():
        yield advance
