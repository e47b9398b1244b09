"""When checkpoints and the final model are saved, and how each comes to be whole or absent."""

import shutil
from contextlib import ExitStack
from functools import partial
from time import monotonic

from launcher.files import aside, whole_folder
from launcher.plan.planner import Plan
from launcher.report.card import model_card
from launcher.run.checkpoints import checkpoint_path, explain_write_errors, seal
from launcher.run.folder import RunFolder
from launcher.train.engine.ranks import Ranks
from launcher.train.engine.state import save_state, whole_tensor
from launcher.train.engine.zero import Engine
from launcher.train.result import Result

SHORTEST_INTERVAL = 600  # seconds
QUICK_SAVE = 2  # seconds; the last step gets a checkpoint if it takes no longer
INTERVAL_PER_SAVE = 60  # so that saving takes less than 2% of the time
ASSUMED_BYTES_PER_SECOND = 5e8  # until a save has been timed


class Saver:
    def __init__(self, run: RunFolder, plan: Plan, engine: Engine, ranks: Ranks) -> None:
        self.run, self.plan, self.engine, self.ranks = run, plan, engine, ranks
        self.recipe = plan.job.recipe
        self.result = Result(run, plan, engine.objective, partial(whole_tensor, engine))
        self.saved_at = monotonic()
        self.seconds = plan.checkpoint_bytes / ASSUMED_BYTES_PER_SECOND

    def is_due(self, step: int) -> bool:
        if self.recipe.checkpoint.every != "auto":
            return step % self.recipe.checkpoint.every == 0
        if step == self.plan.job.workload.steps and self.seconds < QUICK_SAVE:
            return True
        interval = max(SHORTEST_INTERVAL, INTERVAL_PER_SAVE * self.seconds)
        return self.ranks.leads and monotonic() - self.saved_at >= interval

    def checkpoint(self, step: int, skipped_in_a_row: int) -> None:
        started = monotonic()
        with explain_write_errors(self.run):
            draft = aside(checkpoint_path(self.run, step)) if self.ranks.leads else None
            if draft:
                shutil.rmtree(draft, ignore_errors=True)
                draft.mkdir(parents=True)
            self.result.write(draft)
            save_state(self.engine, draft and draft / "state", skipped_in_a_row)
            if draft:
                seal(self.run, draft, step, self.recipe.checkpoint.keep)
        self.ranks.wait()
        self.saved_at = monotonic()
        self.seconds = self.saved_at - started

    def final(self, steps: int) -> None:
        with explain_write_errors(self.run), ExitStack() as stack:
            draft = stack.enter_context(whole_folder(self.run.final)) if self.ranks.leads else None
            self.result.write(draft)
            if draft:
                (draft / "README.md").write_text(model_card(self.recipe, steps=steps))
        self.ranks.wait()
