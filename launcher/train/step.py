"""One step and one evaluation. Neither result depends on ranks or micro-batches."""

from math import isfinite
from time import perf_counter

import numpy as np
import torch

from launcher.data import Examples
from launcher.plan.hardware import peak_host_memory
from launcher.plan.planner import Plan
from launcher.plan.split import Group, computed_tokens, sequences_of, split_step
from launcher.report.metrics import StepMetrics
from launcher.train.engine.ranks import Ranks
from launcher.train.engine.zero import Engine
from launcher.train.layers.packing import micro_batch
from launcher.train.schedule import learning_rate

EVALUATED_AT_ONCE = 256  # examples per rank
LOWEST_LOSS_SCALE = 2  # DeepSpeed raises on an overflow at 1


def train_step(
    engine: Engine, plan: Plan, ranks: Ranks, step: int, sequences: Group
) -> StepMetrics:
    started = perf_counter()
    job, limits = plan.job, plan.choices.limits
    shares = split_step(sequences, limits, ranks.count, job.fewest_micro_batches)
    batches = [micro_batch(group, limits, ranks.device) for group in shares[ranks.rank]]
    targets = _targets_in(sequences)
    rate = learning_rate(job.recipe, step, job.workload.steps)
    # Dropout follows from these three numbers, so a checkpoint needs no random state.
    seeds = np.random.SeedSequence([job.recipe.train.seed, step, ranks.rank])
    while True:
        torch.manual_seed(int(seeds.generate_state(1)[0]))
        (loss,) = ranks.sum([engine.step(batches, 1 / targets, rate)])
        if isfinite(engine.grad_norm) or not _scale_was_too_high(engine, loss):
            break
    return StepMetrics(
        step=step,
        loss=loss / targets,
        grad_norm=engine.grad_norm,
        learning_rate=rate,
        tokens=sum(len(sequence.ids) for sequence in sequences),
        target_tokens=targets,
        computed_tokens=sum(computed_tokens(group, limits) for share in shares for group in share),
        seconds=perf_counter() - started,
        peak_memory=ranks.highest(peak_memory(ranks.device)),
    )


def _scale_was_too_high(engine: Engine, loss: float) -> bool:
    """If so, DeepSpeed has halved it, and the step is tried again rather than lost."""
    scaler = engine.loss_scaler
    if scaler is None:
        return False
    retry = isfinite(loss) and scaler.cur_scale >= LOWEST_LOSS_SCALE
    scaler.cur_scale = max(scaler.cur_scale, LOWEST_LOSS_SCALE)
    return retry


@torch.no_grad()
def evaluate(engine: Engine, plan: Plan, ranks: Ranks, examples: Examples) -> float:
    """The mean loss per target token."""
    limits, at_once = plan.choices.limits, EVALUATED_AT_ONCE * ranks.count
    total, targets = torch.zeros((), dtype=torch.float64, device=ranks.device), 0
    engine.deepspeed.eval()
    for first in range(0, len(examples), at_once):
        sequences = sequences_of(examples, range(first, min(first + at_once, len(examples))))
        targets += _targets_in(sequences)
        for group in split_step(sequences, limits, ranks.count)[ranks.rank]:
            total += engine.deepspeed(micro_batch(group, limits, ranks.device))
    engine.deepspeed.train()
    return ranks.sum([total])[0] / targets


def _targets_in(sequences: Group) -> int:
    return sum(int(sequence.targets.sum()) for sequence in sequences)


def peak_memory(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.max_memory_reserved(device)
    return peak_host_memory()
