"""Which examples make up each optimizer step. Only the seed and the step number decide."""

import math
from fractions import Fraction
from functools import lru_cache

import numpy as np

from launcher.data.cache import Examples
from launcher.recipe.schema import TrainSettings


class Steps:
    def __init__(self, examples: Examples, train: TrainSettings, shuffle: bool):
        self._mixture = examples.mixture or ((len(examples), 1),)
        self._size, self._seed, self._shuffle = train.global_batch_size, train.seed, shuffle
        self._order = lru_cache(maxsize=2)(self.epoch)
        self.per_epoch = math.ceil(sum(taken(*entry) for entry in self._mixture) / self._size)
        # As floats, 1.1 epochs of 50 steps would come to 56.
        self.total = train.max_steps or math.ceil(Fraction(str(train.epochs)) * self.per_epoch)

    def examples(self, step: int) -> np.ndarray:
        """The examples of a step, counted from 1. An epoch's last step may be smaller."""
        epoch, position = divmod(step - 1, self.per_epoch)
        return self._order(epoch)[position * self._size :][: self._size].copy()

    def epoch(self, number: int) -> np.ndarray:
        """The examples of an epoch, counted from 0, in order."""
        parts, first = [], 0
        # RandomState's stream is frozen, so a run resumes alike under another NumPy.
        for entry, (count, weight) in enumerate(self._mixture):
            if not count:
                continue
            passes, rest = divmod(taken(count, weight), count)
            parts += [first + np.arange(count)] * passes
            if rest:  # a fraction moves on each epoch, so that every row gets its turn
                turns = np.random.RandomState([self._seed, entry, 1]).permutation(count)
                parts.append(first + np.sort(turns[(number * rest + np.arange(rest)) % count]))
            first += count
        order = np.concatenate(parts)
        if self._shuffle:
            return order[np.random.RandomState([self._seed, number]).permutation(len(order))]
        return order


def taken(count: int, weight: float) -> int:
    """How many examples an epoch takes from a data set that has `count`."""
    return max(round(count * weight), min(count, 1))
