"""How much work a step holds, from a sample of the run's own steps."""

from collections.abc import Iterator
from dataclasses import dataclass
from math import inf

import numpy as np

from launcher.data import Dataset
from launcher.data.steps import Steps
from launcher.plan.split import Group, Limits, in_order, inputs_of, sequences_of, shared_lengths
from launcher.recipe import Recipe

SAMPLED_STEPS = 24
SCANNED_STEPS = 30_000


@dataclass(frozen=True)
class Workload:
    steps: int
    longest: int  # tokens in one sequence, in all of the data
    sequences: float  # in a mean step, as are the next two
    tokens: float
    shared_tokens: float  # those that a prefix tree does not compute again
    spread: float  # the largest sampled step over the mean one
    heaviest: float  # tokens in the largest step of all; infinite in a run too long to scan


def first_steps(recipe: Recipe, dataset: Dataset, most: int) -> Iterator[Group]:
    steps = Steps(dataset.train, recipe.train, recipe.data.shuffle)
    for step in range(1, min(steps.total, most) + 1):
        yield sequences_of(dataset.train, steps.examples(step))


def measure_workload(recipe: Recipe, dataset: Dataset) -> Workload:
    steps = Steps(dataset.train, recipe.train, recipe.data.shuffle)
    sampled = []
    for step in first_steps(recipe, dataset, SAMPLED_STEPS):
        group = in_order(step, Limits(0, 0, share_prefixes=True, padded=False))
        tokens = sum(len(inputs_of(sequence)) for sequence in group)
        sampled.append((len(group), tokens, sum(shared_lengths(group))))
    table = np.array(sampled)
    sequences, tokens, shared = table.mean(axis=0).tolist()
    spread = max(table[:, 1].max() / tokens, (table[:, 1] - table[:, 2]).max() / (tokens - shared))
    longest = max(part.longest_sequence for part in (dataset.train, dataset.eval) if part)
    heaviest = inf
    if steps.total <= SCANNED_STEPS:
        counts = np.asarray(dataset.train.token_counts)
        heaviest = max(int(counts[steps.examples(n + 1)].sum()) for n in range(steps.total))
    return Workload(steps.total, int(longest), sequences, tokens, shared, float(spread), heaviest)
