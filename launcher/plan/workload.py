"""How much work a step holds, from a sample of the run's own steps."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from launcher.data import Dataset
from launcher.data.steps import Steps
from launcher.plan.batching import Group, Limits, in_order, inputs_of, sequences_of, shared_lengths
from launcher.recipe import Recipe

SAMPLED_STEPS = 24


@dataclass(frozen=True)
class Workload:
    steps: int
    longest: int  # tokens in one sequence, in all of the data
    sequences: float  # in a mean step, as are the next two
    tokens: float
    shared_tokens: float  # those that a prefix tree does not compute again
    spread: float  # the largest sampled step over the mean one
    most_sequences: int  # in a sampled step


def first_steps(recipe: Recipe, dataset: Dataset, count: int) -> Iterator[Group]:
    """These may go past the run's last step."""
    steps = Steps(dataset.train, recipe.train, recipe.data.shuffle)
    for step in range(1, count + 1):
        yield sequences_of(dataset.train, steps.examples(step))


def measure_workload(recipe: Recipe, dataset: Dataset) -> Workload:
    """The sample ignores the run's length, so a run that is made longer keeps its rounding."""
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
    most = int(table[:, 0].max())
    return Workload(steps.total, int(longest), sequences, tokens, shared, float(spread), most)
