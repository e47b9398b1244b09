"""Where each thing lies in a run folder."""

from dataclasses import dataclass
from pathlib import Path

MANIFEST = "manifest.json"
MERGED_ADAPTER = "merged_adapter"  # in base/: the adapter that `model` named
RESULT_MARKERS = (MANIFEST, "launch.json")  # the final/ of format 1 has only the second


def holds_result(folder: Path) -> bool:
    """False for a `final/` or `best/` in which --overwrite left only the user's own files."""
    return any((folder / name).exists() for name in RESULT_MARKERS)


@dataclass(frozen=True)
class RunFolder:
    path: Path

    @classmethod
    def containing(cls, path: Path) -> "RunFolder | None":
        """The run that `path` is, or whose base, final model or checkpoint it is."""
        path = path.resolve()
        candidates = [path]
        if path.name in ("base", "final", "best", "checkpoints"):
            candidates.append(path.parent)
        if path.parent.name == "checkpoints":
            candidates.append(path.parent.parent)
        runs = (cls(candidate) for candidate in candidates)
        return next((run for run in runs if run.is_prepared), None)

    @property
    def staging(self) -> "RunFolder":
        """Where a new base and data are built, so that a failure costs the old ones nothing."""
        return RunFolder(self.path / ".staging")

    @property
    def state(self) -> Path:
        return self.path / "run.json"

    @property
    def lock(self) -> Path:
        return self.path / ".lock"

    @property
    def logs(self) -> Path:
        return self.path / "logs"

    @property
    def job_script(self) -> Path:
        return self.path / "job.sbatch"

    @property
    def recipe(self) -> Path:
        return self.path / "recipe.yaml"

    @property
    def inputs(self) -> Path:
        return self.path / "inputs.json"

    @property
    def preflight(self) -> Path:
        return self.path / "preflight.json"

    @property
    def base(self) -> Path:
        return self.path / "base"

    @property
    def data(self) -> Path:
        return self.path / "data"

    @property
    def plan(self) -> Path:
        return self.path / "plan.json"

    @property
    def metrics(self) -> Path:
        return self.path / "metrics.jsonl"

    @property
    def evaluations(self) -> Path:
        return self.path / "eval.jsonl"

    @property
    def comparison(self) -> Path:
        """What `launch eval` found."""
        return self.path / "evaluation.json"

    @property
    def checkpoints(self) -> Path:
        return self.path / "checkpoints"

    @property
    def final(self) -> Path:
        return self.path / "final"

    @property
    def best(self) -> Path:
        return self.path / "best"

    @property
    def own_folders(self) -> tuple[Path, ...]:
        """Those that launch writes whole, beside the checkpoints."""
        return self.final, self.best, self.base, self.data

    @property
    def is_prepared(self) -> bool:
        return self.recipe.is_file() and self.base.is_dir()

    @property
    def has_base(self) -> bool:
        return (self.base / "config.json").is_file()

    @property
    def has_final(self) -> bool:
        return holds_result(self.final)

    @property
    def has_best(self) -> bool:
        return holds_result(self.best)

    @property
    def report(self) -> Path:
        return self.path / "report.html"
