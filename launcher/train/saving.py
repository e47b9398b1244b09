"""When checkpoints, `best/` and `final/` are saved. Each is whole or absent."""

import shutil
from contextlib import nullcontext
from pathlib import Path
from time import monotonic
from typing import Any

from launcher.files import aside, sync
from launcher.plan.planner import Plan
from launcher.report.card import model_card
from launcher.run import results
from launcher.run.checkpoints import checkpoint_path, delete_checkpoint, saved_steps, seal
from launcher.run.folder import RunFolder
from launcher.train.engine.base import Engine
from launcher.train.engine.checkpoint import save_optimizer
from launcher.train.engine.ranks import Ranks
from launcher.train.result import ResultWriter

SHORTEST_INTERVAL = 600  # seconds
INTERVAL_PER_SAVE = 60  # so that saving takes less than 2% of the time
ASSUMED_BYTES_PER_SECOND = 5e8  # until a save has been timed


class Saver:
    """Every rank calls its methods, and rank 0 writes."""

    def __init__(self, run: RunFolder, plan: Plan, engine: Engine, ranks: Ranks, done: int) -> None:
        self.run, self.engine, self.ranks = run, engine, ranks
        self.recipe = plan.job.recipe
        self.result = ResultWriter(run, plan, engine.objective, engine.master)
        self.saved_step, self.saved_at = done, monotonic()
        self.seconds = plan.checkpoint_bytes / ASSUMED_BYTES_PER_SECOND
        self.has_surplus = done > 0

    def is_due(self, step: int) -> bool:
        """A checkpoint stays due until it is written."""
        if (every := self.recipe.checkpoint.every) != "auto":
            return step // every > self.saved_step // every
        interval = max(SHORTEST_INTERVAL, INTERVAL_PER_SAVE * self.seconds)
        return self.ranks.leads and monotonic() - self.saved_at >= interval

    def checkpoint(self, step: int, skipped_in_a_row: int = 0, healthy: bool = True) -> None:
        """Its predecessor stays until `prune`, since this step's update may have diverged."""
        started = monotonic()
        draft = aside(checkpoint_path(self.run, step)) if self.ranks.leads else None
        if draft:
            sync(self.run.metrics)  # so that no checkpoint is ever ahead of them
            shutil.rmtree(draft, ignore_errors=True)
            draft.mkdir(parents=True)
        self.result.write(draft)
        save_optimizer(self.engine, draft, skipped_in_a_row)
        if draft:
            # In one file: a backup that leaves out `.cache` folders must not damage a checkpoint.
            self.result.provenance.write(draft)
            keep = self.recipe.checkpoint.keep if healthy else len(saved_steps(self.run)) + 1
            seal(self.run, draft, step, max(2, keep))
        self.ranks.wait()
        self.saved_step, self.saved_at, self.has_surplus = step, monotonic(), True
        self.seconds = self.saved_at - started

    def prune(self) -> None:
        """Call this once the newest checkpoint's weights have proved healthy."""
        if self.has_surplus and self.ranks.leads:
            for old in saved_steps(self.run)[: -self.recipe.checkpoint.keep]:
                delete_checkpoint(checkpoint_path(self.run, old))
        self.has_surplus = False

    def best(self, step: int, loss: float) -> None:
        self._result(self.run.best, step, eval_loss=loss)

    def final(self, step: int, stopped_early: bool) -> None:
        self._result(self.run.final, step, stopped_early=stopped_early)

    def _result(self, folder: Path, step: int, **facts: Any) -> None:
        leads = self.ranks.leads
        with results.saving(self.run, folder, step, **facts) if leads else nullcontext() as draft:
            self.result.write(draft)
            if draft:
                self.result.provenance.write_for_upload(draft)
                (draft / "README.md").write_text(model_card(self.recipe, steps=step))
        self.ranks.wait()
