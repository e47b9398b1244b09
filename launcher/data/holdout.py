"""Finding equal examples by their digests, and holding out a share of them."""

import numpy as np


def first_copies(digests: np.ndarray) -> np.ndarray:
    """For each example, the first that is equal to it."""
    _, firsts, groups = np.unique(digests, return_index=True, return_inverse=True)
    return firsts[groups]


def held_out_share(digests: np.ndarray, share: float, seed: int) -> np.ndarray:
    """A mask of about `share` of the examples, at least one. Equal examples stay together."""
    if not share:
        return np.zeros(len(digests), bool)
    firsts = first_copies(digests)
    # Drawn by position and not by digest, so that every model is tested on the same rows.
    groups = np.random.RandomState(seed).permutation(np.unique(firsts))
    sizes = np.cumsum(np.bincount(firsts)[groups])
    count = int(np.searchsorted(sizes, round(share * len(digests)), side="right"))
    return np.isin(firsts, groups[: max(1, min(count, len(groups) - 1))])
