"""`RUN/run.json`: what marks a folder as a run, and what last happened to it."""

from contextlib import suppress
from dataclasses import asdict, dataclass, fields, replace
from typing import Any, Literal

from launcher.files import json_bytes, read_object, write_whole
from launcher.run.folder import RunFolder

Phase = Literal["preparing", "queued", "running", "stopped", "failed", "finished"]


@dataclass(frozen=True)
class State:
    phase: Phase = "stopped"
    launch_id: str = ""
    host: str = ""
    pid: int = 0
    job: str | None = None
    """The Slurm job that the run was submitted as."""
    total_steps: int | None = None
    error: str | None = None


def read_state(run: RunFolder) -> State:
    stored = _stored(run)
    return State(**{key.name: stored[key.name] for key in fields(State) if key.name in stored})


def is_run(run: RunFolder) -> bool:
    return bool(_stored(run)) or (run.recipe.is_file() and run.preflight.is_file())


def _stored(run: RunFolder) -> dict[str, Any]:
    """Empty if run.json is missing, damaged or another program's."""
    stored = read_object(run.state).get("launch")
    return stored if isinstance(stored, dict) and "phase" in stored else {}


def update_state(run: RunFolder, **changes: Any) -> None:
    state = replace(read_state(run), **changes)
    write_whole(run.state, json_bytes({"launch": asdict(state)}))


def record_end(run: RunFolder, phase: Phase, error: str | None = None) -> None:
    with suppress(OSError):  # a full disk may be why it ended, and that is the error to show
        update_state(run, phase=phase, error=error)
