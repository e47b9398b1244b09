"""`launch status`: where a run stands, from its files, its lock and Slurm's queue."""

from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from statistics import fmean

from launcher.dispatch import slurm
from launcher.errors import LaunchError
from launcher.report.metrics import read_metrics
from launcher.run.checkpoints import checkpoint_path, saved_steps
from launcher.run.folder import RunFolder
from launcher.run.lock import is_owned
from launcher.run.state import State, is_run, read_state

RECENT_STEPS = 50
WAITING = ("PENDING", "CONFIGURING", "REQUEUED", "REQUEUE_HOLD", "SUSPENDED", "COMPLETING")


@dataclass(frozen=True)
class Status:
    state: str
    step: int
    total_steps: int | None
    loss: float | None
    seconds_left: float | None
    checkpoint: str | None
    job: str | None
    error: str | None

    def text(self) -> str:
        left = self.seconds_left
        lines = {
            "State": self.state,
            "Step": f"{self.step} of {self.total_steps}" if self.total_steps else "preparing",
            "Loss": self.loss is not None and f"{self.loss:.4f}",
            "Time left": left is not None and str(timedelta(seconds=round(left))),
            "Checkpoint": self.checkpoint or "none",
            "Slurm job": self.job,
            "Error": self.error,
        }
        return "\n".join(f"{label:<11}{value}" for label, value in lines.items() if value)


def status_of(path: Path) -> Status:
    run = RunFolder.containing(path) or RunFolder(path.resolve())
    if not is_run(run):
        raise LaunchError(f"{path}: is not a run folder. Name the `output` of a recipe.")
    state, rows, saved = read_state(run) or State(), read_metrics(run), saved_steps(run)
    phase, step = _phase(run, state), rows[-1]["step"] if rows else 0
    seconds_left = None
    if rows and state.total_steps and phase != "finished":
        start = step if phase == "running" else max(saved, default=0)
        pace = fmean(row["seconds"] for row in rows[-RECENT_STEPS:])
        seconds_left = pace * max(0, state.total_steps - start)
    return Status(
        state=phase,
        step=step,
        total_steps=state.total_steps,
        loss=rows[-1]["loss"] if rows else None,
        seconds_left=seconds_left,
        checkpoint=str(checkpoint_path(run, saved[-1])) if saved else None,
        job=state.job,
        error=state.error if phase == "failed" else None,
    )


def _phase(run: RunFolder, state: State) -> str:
    if run.final.is_dir():
        return "finished"
    if is_owned(run):
        return "running"
    if state.phase == "failed":
        return "failed"
    if state.job and (queued := slurm.job_state(state.job)):
        return "queued" if queued in WAITING else "running"
    return "stopped"  # also if it was killed outright
