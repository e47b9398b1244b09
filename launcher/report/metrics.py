"""What each step measured: written to the run folder, shown, and passed on to trackers."""

import json
import math
from contextlib import ExitStack
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Self

from launcher import files
from launcher.recipe.schema import ReportSettings
from launcher.report.progress import Progress
from launcher.report.terminal import console
from launcher.report.trackers import open_trackers
from launcher.run.folder import RunFolder

Entry = dict[str, Any]


@dataclass(frozen=True)
class StepMetrics:
    step: int
    loss: float
    grad_norm: float
    learning_rate: float
    tokens: int
    target_tokens: int
    computed_tokens: int
    seconds: float
    peak_memory: int  # bytes


def read_metrics(run: RunFolder) -> list[Entry]:
    """An entry per finished step. A loss or norm that was not finite is None."""
    return _read_entries(run.metrics)


def read_evaluations(run: RunFolder) -> list[Entry]:
    return _read_entries(run.evaluations)


class Reporter:
    """Rank 0's record of a run. On entry it forgets the steps that will be trained again."""

    def __init__(
        self, run: RunFolder, settings: ReportSettings, *, resumed_step: int, total_steps: int
    ) -> None:
        self._run = run
        self._settings = settings
        self._resumed_step = resumed_step
        self._progress = Progress(resumed_step, total_steps, settings.every)

    def __enter__(self) -> Self:
        for path in (self._run.metrics, self._run.evaluations):
            if path.exists():
                entries = _read_entries(path)
                _write_entries(
                    path, [entry for entry in entries if entry["step"] <= self._resumed_step]
                )
        with ExitStack() as stack:
            self._file = stack.enter_context(self._run.metrics.open("ab"))
            self._trackers = open_trackers(stack, self._run, self._settings, self._resumed_step)
            stack.enter_context(self._progress)
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *error: Any) -> None:
        self._stack.__exit__(*error)

    def step(self, metrics: StepMetrics) -> None:
        entry = asdict(metrics)
        self._file.write(_line(entry))
        self._file.flush()
        self._progress.advance(
            metrics.step, metrics.loss, metrics.tokens, metrics.seconds, metrics.peak_memory
        )
        self._track("train", entry | {"tokens_per_second": metrics.tokens / (metrics.seconds or 1)})

    def evaluation(self, step: int, loss: float) -> None:
        perplexity = math.inf if loss > 709 else math.exp(loss)  # past 709, exp() overflows
        entry = {"step": step, "loss": loss, "perplexity": perplexity}
        earlier = [old for old in read_evaluations(self._run) if old["step"] != step]
        _write_entries(self._run.evaluations, [*earlier, entry])
        self.note(f"step {step}  evaluation loss {loss:.4f}  perplexity {perplexity:.2f}")
        self._track("eval", entry)

    def note(self, text: str) -> None:
        console.print(text)

    def _track(self, group: str, entry: Entry) -> None:
        values = {f"{group}/{key}": value for key, value in entry.items() if key != "step"}
        for log in self._trackers:
            log(entry["step"], values)


def _line(entry: Entry) -> bytes:
    # JSON has no NaN or infinity.
    finite = {k: v if v is not None and math.isfinite(v) else None for k, v in entry.items()}
    return (json.dumps(finite) + "\n").encode()


def _write_entries(path: Path, entries: list[Entry]) -> None:
    files.write_whole(path, b"".join(map(_line, entries)))


def _read_entries(path: Path) -> list[Entry]:
    if not path.exists():
        return []
    entries = []
    for line in path.read_bytes().splitlines():
        try:
            entry = json.loads(line)
        except ValueError:  # torn by a kill or a power cut, or being written just now
            continue
        if isinstance(entry, dict) and "step" in entry:
            entries.append(entry)
    return entries
