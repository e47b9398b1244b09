"""One launch at a time owns a run folder. The kernel frees the lock however its owner ends."""

import fcntl
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

from launcher.errors import LaunchError
from launcher.files import aside, discard
from launcher.run.checkpoints import explain_write_errors
from launcher.run.folder import RunFolder
from launcher.run.state import is_run, read_state, update_state

LITTER = {".DS_Store", "lost+found", ".gitkeep", ".gitignore", ".ipynb_checkpoints"}


def refuse_other_folder(run: RunFolder) -> None:
    if run.path.exists() and not run.path.is_dir():
        raise LaunchError(f"output: {run.path} is a file. Name a new or empty folder.")
    with explain_write_errors(run):
        present = {path.name for path in run.path.iterdir()} if run.path.is_dir() else set()
    others = sorted(present - LITTER - {run.lock.name, aside(run.state).name})
    if others and not is_run(run):
        raise LaunchError(
            f"output: {run.path} is not a run folder, and holds other files, such as {others[0]}. "
            "Nothing was changed. Name a new or empty folder."
        )


@contextmanager
def owning(run: RunFolder, patience: float = 1.0) -> Iterator[None]:
    """Own the folder. If it is new and never gets as far as being prepared, no trace is left."""
    refuse_other_folder(run)
    created = [path for path in [run.path, *run.path.parents] if not path.exists()]
    with _take_lock(run, time.monotonic() + patience):
        new = not is_run(run)
        try:
            if new:
                with explain_write_errors(run):
                    update_state(run, phase="preparing", host=os.uname().nodename, pid=os.getpid())
            yield
        finally:
            if new and not run.recipe.exists():
                _remove_traces(run, created)


def is_owned(run: RunFolder) -> bool:
    try:
        with run.lock.open("rb") as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False


def _take_lock(run: RunFolder, deadline: float) -> IO[bytes]:
    while True:
        try:
            run.path.mkdir(parents=True, exist_ok=True)
            file = run.lock.open("ab")
        except OSError as error:
            raise LaunchError(
                f"output: {run.path} cannot be written: {error.strerror}. Name another folder."
            ) from error
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            if os.fstat(file.fileno()).st_nlink:  # or else a failed launch has just removed it
                return file
        except BlockingIOError:
            pass
        except OSError as error:
            file.close()
            raise LaunchError(
                f"output: {run.path} is on a file system without locks ({error.strerror}). "
                "Name a folder on another, or have it mounted with `flock`."
            ) from error
        file.close()
        if time.monotonic() > deadline:
            state = read_state(run)
            owner = f" (process {state.pid} on {state.host})" if state.pid else ""
            raise LaunchError(
                f"{run.path}: is in use: another launch is already running there{owner}. "
                "Wait for it, stop it, or name another `output`."
            )
        time.sleep(0.05)


def _remove_traces(run: RunFolder, created: list[Path]) -> None:
    with suppress(OSError):
        ours = [run.staging.path, run.base, run.data, run.preflight, aside(run.recipe)]
        for path in [*ours, aside(run.preflight), aside(run.state), run.state, run.lock]:
            discard(path)
        with suppress(OSError):
            run.checkpoints.rmdir()
        for folder in created:
            folder.rmdir()
