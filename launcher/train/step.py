"""One optimizer step. Its result does not depend on ranks or micro-batches."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from math import isfinite
from time import perf_counter

import numpy as np
import torch

from launcher.data import Examples
from launcher.data.steps import Steps
from launcher.plan.batching import Group, computed_tokens, divide_step, sequences_of
from launcher.plan.hardware import peak_host_memory
from launcher.plan.planner import Plan
from launcher.report.metrics import StepMetrics
from launcher.train.engine.base import Engine
from launcher.train.engine.ranks import Ranks
from launcher.train.layers.packing import MicroBatch
from launcher.train.schedule import learning_rate

LOWEST_LOSS_SCALE = 2  # DeepSpeed raises on an overflow at 1

Poll = Callable[[], Sequence[bool]]


@dataclass(frozen=True)
class StepInputs:
    batches: list[MicroBatch]  # this rank's; the counts are over all ranks
    tokens: int
    target_tokens: int
    computed_tokens: int


class Stepper:
    """Runs steps with one wait for the device each, and prepares the next one before that wait."""

    def __init__(self, engine: Engine, plan: Plan, ranks: Ranks, examples: Examples) -> None:
        self.engine, self.plan, self.ranks, self.examples = engine, plan, ranks, examples
        self.recipe = plan.job.recipe
        self.steps = Steps(examples, self.recipe.train, self.recipe.data.shuffle)
        self._prepared: dict[int, StepInputs] = {}

    def train(self, step: int, poll: Poll = tuple) -> tuple[StepMetrics, list[bool]]:
        """The step's metrics and, for each flag that `poll` gives, whether any rank raised it."""
        started = perf_counter()
        inputs = self._prepared.pop(step, None) or self._prepare(self.sequences(step))
        rate = learning_rate(self.recipe, step, self.steps.total)
        flags: list[bool] = []

        def meanwhile() -> list[float]:
            if step < self.steps.total and step + 1 not in self._prepared:
                self._prepared[step + 1] = self._prepare(self.sequences(step + 1))
            flags[:] = flags or poll()  # once, though fp16 may try the step again
            return [peak_memory(self.ranks.device), *flags]

        loss, grad_norm, (peaks, *raised) = self._run(step, inputs, rate, meanwhile)
        metrics = StepMetrics(
            step=step,
            loss=loss,
            grad_norm=grad_norm,
            learning_rate=rate,
            tokens=inputs.tokens,
            target_tokens=inputs.target_tokens,
            computed_tokens=inputs.computed_tokens,
            seconds=perf_counter() - started,
            peak_memory=int(max(peaks)),
        )
        return metrics, list(map(any, raised))

    def measure(self, sequences: Group) -> tuple[float, float]:
        """The loss and gradient norm of the weights as they are. It may disturb Adam's moments."""
        return self._run(0, self._prepare(sequences), 0.0, list)[:2]

    def sequences(self, step: int) -> Group:
        return sequences_of(self.examples, self.steps.examples(step))

    def _prepare(self, sequences: Group) -> StepInputs:
        limits, ranks, objective = self.plan.choices.limits, self.ranks, self.engine.objective
        shares = divide_step(sequences, limits, ranks.count, self.plan.job.fewest_micro_batches)
        return StepInputs(
            [objective.micro_batch(group, ranks.device) for group in shares[ranks.rank]],
            sum(len(sequence.ids) for sequence in sequences),
            targets_in(sequences),
            sum(computed_tokens(group, limits) for share in shares for group in share),
        )

    def _run(
        self, step: int, inputs: StepInputs, rate: float, meanwhile: Callable[[], list[float]]
    ) -> tuple[float, float, list[list[float]]]:
        """The loss, the gradient norm, and each rank's values from `meanwhile`."""
        engine, batches, weight = self.engine, inputs.batches, 1 / inputs.target_tokens
        # Dropout follows from these three numbers, so a checkpoint needs no random state.
        seeds = np.random.SeedSequence([self.recipe.train.seed, step, self.ranks.rank])
        while True:
            _seed(int(seeds.generate_state(1)[0]), self.ranks.device)
            losses = [engine.accumulate(batch, weight, batch is batches[-1]) for batch in batches]
            values = [torch.stack(losses).sum(), engine.squared_norm(), *meanwhile()]
            summed_losses, squares, *others = self.ranks.gather(values)
            loss = sum(summed_losses) * weight
            grad_norm = engine.update(rate, sum(squares))
            if isfinite(grad_norm) or not _scale_was_too_high(engine, loss):
                return loss, grad_norm, others


def _seed(seed: int, device: torch.device) -> None:
    """`torch.manual_seed` takes a millisecond over absent kinds of device, while the GPU waits."""
    torch.default_generator.manual_seed(seed)
    if device.type == "cuda":
        torch.cuda.manual_seed(seed)


def _scale_was_too_high(engine: Engine, loss: float) -> bool:
    """If so, DeepSpeed has halved it, and the step is tried again rather than lost."""
    scaler = engine.loss_scaler
    if scaler is None:
        return False
    retry = isfinite(loss) and scaler.cur_scale >= LOWEST_LOSS_SCALE
    scaler.cur_scale = max(scaler.cur_scale, LOWEST_LOSS_SCALE)
    return retry


def targets_in(sequences: Group) -> int:
    return sum(int(sequence.targets.sum()) for sequence in sequences)


def peak_memory(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.max_memory_reserved(device)
    return peak_host_memory()
