"""The held-out loss during a run: when it is measured, `best/`, and stopping early."""

from math import ceil, inf

import torch

from launcher.data import Examples
from launcher.plan.batching import divide_step, sequences_of
from launcher.plan.planner import Plan
from launcher.report.metrics import Reporter, read_evaluations
from launcher.run.ownership import read_manifest
from launcher.train.engine.base import Engine
from launcher.train.engine.ranks import Ranks
from launcher.train.saving import Saver
from launcher.train.step import Stepper, targets_in

EVALUATED_AT_ONCE = 256  # examples per rank
EVALUATIONS_PER_RUN = 10
# A forward pass is a third of a step's work, so this holds evaluation to a tenth of the time.
TRAINED_PER_EVALUATED = 10 / 3


@torch.no_grad()
def evaluate(engine: Engine, plan: Plan, ranks: Ranks, examples: Examples) -> float:
    """The mean loss per target token."""
    limits, at_once = plan.choices.limits, EVALUATED_AT_ONCE * ranks.count
    total, targets = torch.zeros((), dtype=torch.float64, device=ranks.device), 0
    engine.deepspeed.eval()
    for first in range(0, len(examples), at_once):
        sequences = sequences_of(examples, range(first, min(first + at_once, len(examples))))
        targets += targets_in(sequences)
        for group in divide_step(sequences, limits, ranks.count)[ranks.rank]:
            total += engine.deepspeed(engine.objective.micro_batch(group, ranks.device))
    engine.deepspeed.train()
    return ranks.sum([total])[0] / targets


class Evaluator:
    """It reads its history from the run folder, so a resumed run decides as an unbroken one."""

    def __init__(
        self,
        stepper: Stepper,
        saver: Saver,
        reporter: Reporter | None,
        examples: Examples | None,
        done: int,
    ) -> None:
        self.stepper, self.saver, self.reporter, self.examples = stepper, saver, reporter, examples
        run, ranks = saver.run, stepper.ranks
        rows, best, final = ranks.from_leader(
            (read_evaluations(run), read_manifest(run.best), read_manifest(run.final))
        )
        self.losses = {row["step"]: inf if row["loss"] is None else row["loss"] for row in rows}
        # After a kill, `best/` may be ahead of the checkpoint and so of `losses`.
        self.saved_loss = best.get("eval_loss", inf) if done else inf
        self.extended_at = min(done, final.get("step", 0))

    def is_due(self, step: int) -> bool:
        recipe, steps = self.stepper.recipe, self.stepper.steps
        if not self.examples or step in self.losses:
            return False
        if step == steps.total:
            return True
        if recipe.train.eval_every != "auto":
            return step % recipe.train.eval_every == 0
        cheap = ceil(TRAINED_PER_EVALUATED * len(self.examples) / recipe.train.global_batch_size)
        interval = max(ceil(steps.total / EVALUATIONS_PER_RUN), min(cheap, steps.per_epoch))
        saves = recipe.checkpoint.every
        return step % interval == 0 or (saves != "auto" and step % saves == 0)

    def evaluate_if_due(self, step: int) -> None:
        if not self.examples or not self.is_due(step):
            return
        stepper = self.stepper
        loss = evaluate(stepper.engine, stepper.plan, stepper.ranks, self.examples)
        self.losses[step] = loss if loss < inf else inf  # NaN too
        if loss < self.saved_loss:  # before the row, which marks the evaluation as done
            self.saver.best(step, loss)
            self.saved_loss = loss
        if self.reporter:
            self.reporter.evaluation(step, loss)

    @property
    def best_step(self) -> int:
        return min(self.losses, key=self.losses.__getitem__, default=0)

    @property
    def out_of_patience(self) -> bool:
        """A run that was made longer counts afresh from where it had ended."""
        patience, since = self.stepper.recipe.train.patience, max(self.best_step, self.extended_at)
        return patience is not None and sum(step > since for step in self.losses) >= patience
