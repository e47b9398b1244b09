"""Which examples make up each optimizer step. Only the seed and the step number decide."""

import math
from fractions import Fraction
from functools import lru_cache

import numpy as np

from launcher.recipe.schema import TrainSettings


class Steps:
    def __init__(self, example_count: int, train: TrainSettings, shuffle: bool):
        self._count, self._size = example_count, train.global_batch_size
        self._seed = train.seed if shuffle else None
        self.per_epoch = math.ceil(example_count / self._size)
        # As floats, 1.1 epochs of 50 steps would come to 56.
        self.total = train.max_steps or math.ceil(Fraction(str(train.epochs)) * self.per_epoch)

    def examples(self, step: int) -> np.ndarray:
        """The examples of a step, counted from 1. An epoch's last step may be smaller."""
        epoch, position = divmod(step - 1, self.per_epoch)
        start = position * self._size
        if self._seed is None:
            return np.arange(start, min(start + self._size, self._count))
        return _order(self._count, self._seed, epoch)[start : start + self._size].copy()


@lru_cache(maxsize=2)
def _order(count: int, seed: int, epoch: int) -> np.ndarray:
    # RandomState's stream is frozen, so a run resumes alike under another NumPy.
    return np.random.RandomState([seed, epoch]).permutation(count)
