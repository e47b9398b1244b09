"""`launch status`: where a run stands, from its files, its lock and Slurm's queue."""

from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from statistics import fmean

from launcher.dispatch import slurm
from launcher.errors import LaunchError
from launcher.report.metrics import Entry, read_evaluations, read_metrics
from launcher.report.terminal import loss_text, printable
from launcher.run.checkpoints import checkpoint_path, saved_steps
from launcher.run.folder import RunFolder
from launcher.run.lock import is_owned
from launcher.run.ownership import read_manifest
from launcher.run.results import is_finished
from launcher.run.state import State, is_run, read_state

RECENT_STEPS = 50
EVALUATIONS_SHOWN = 5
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
    evaluations: list[Entry]
    """`step` and `loss` of each. Step 0 is the model before training."""
    best: Entry | None
    result: str | None
    """`final/`. While a run trains on, it holds the earlier result."""

    def text(self) -> str:
        left = self.seconds_left
        in_folder = f", in {self.best['path']}" if self.best and self.best["path"] else ""
        earlier = "" if self.state == "finished" else " (from before the run was made longer)"
        lines = {
            "State": self.state,
            "Step": f"{self.step} of {self.total_steps}" if self.total_steps else "preparing",
            "Loss": self.loss is not None and f"{self.loss:.4f}",
            "Eval loss": self._evaluations_text(),
            "Best": self.best and f"{_evaluation_text(self.best)}{in_folder}",
            "Time left": left is not None and str(timedelta(seconds=round(left))),
            "Checkpoint": self.checkpoint or "none",
            "Result": self.result and f"{self.result}{earlier}",
            "Slurm job": self.job,
            "Error": self.error,
        }
        return printable("\n".join(f"{label:<11}{text}" for label, text in lines.items() if text))

    def _evaluations_text(self) -> str:
        texts = list(map(_evaluation_text, self.evaluations))
        if len(texts) > EVALUATIONS_SHOWN:
            texts[1 : 1 - EVALUATIONS_SHOWN] = ["..."]
        return ", ".join(texts)


def _evaluation_text(entry: Entry) -> str:
    return f"{loss_text(entry['loss'])} at step {entry['step']}"


def best_evaluation(run: RunFolder) -> Entry | None:
    """`step`, `loss` and `path` of the model in `best/`, or else of the lowest evaluation."""
    manifest = read_manifest(run.best)
    if manifest.get("eval_loss") is not None:
        return {"step": manifest["step"], "loss": manifest["eval_loss"], "path": str(run.best)}
    finite = [entry for entry in read_evaluations(run) if entry["loss"] is not None]
    lowest = min(finite, key=lambda entry: entry["loss"], default=None)
    return lowest and {"step": lowest["step"], "loss": lowest["loss"], "path": None}


def status_of(path: Path) -> Status:
    run = RunFolder.containing(path) or RunFolder(path.resolve())
    if not is_run(run):
        raise LaunchError(f"{path}: is not a run folder. Name the `output` of a recipe.")
    state, entries, saved = read_state(run), read_metrics(run), saved_steps(run)
    phase, step = _phase(run, state), entries[-1]["step"] if entries else 0
    seconds_left = None
    if entries and state.total_steps and phase != "finished":
        start = step if phase == "running" else max(saved, default=0)
        pace = fmean(entry["seconds"] for entry in entries[-RECENT_STEPS:])
        seconds_left = pace * max(0, state.total_steps - start)
    return Status(
        state=phase,
        step=step,
        total_steps=state.total_steps,
        loss=entries[-1]["loss"] if entries else None,
        seconds_left=seconds_left,
        checkpoint=str(checkpoint_path(run, saved[-1])) if saved else None,
        job=state.job,
        error=state.error if phase == "failed" else None,
        evaluations=[
            {"step": entry["step"], "loss": entry["loss"]} for entry in read_evaluations(run)
        ],
        best=best_evaluation(run),
        result=str(run.final) if run.has_final else None,
    )


def _phase(run: RunFolder, state: State) -> str:
    if is_finished(run):
        return "finished"
    if is_owned(run):
        return "running"
    if state.phase == "failed":
        return "failed"
    if state.job and (queued := slurm.job_state(state.job)):
        return "queued" if queued in WAITING else "running"
    return "stopped"  # also if it was killed outright
