"""Finding examples that belong together, and holding out a share of them."""

import numpy as np


def first_copies(digests: np.ndarray) -> np.ndarray:
    """For each example, the first that has the same digest."""
    _, firsts, groups = np.unique(digests, return_index=True, return_inverse=True)
    return firsts[groups]


def related_groups(token_digests: np.ndarray, row_digests: np.ndarray) -> np.ndarray:
    """For each example, the first of its group: those linked by equal tokens or by one row.

    One row gives several examples if it is a long text, or if a mixture reads it in two ways.
    """
    links = first_copies(token_digests), first_copies(row_digests)
    groups = np.minimum(*links)
    while not all(np.array_equal(groups, groups[link]) for link in links):
        for link in links:
            np.minimum.at(groups, link, groups.copy())
            groups = groups[link]
        groups = groups[groups]
    return groups


def held_out_share(groups: np.ndarray, share: float, seed: int) -> np.ndarray:
    """A mask of about `share` of the examples, at least one. A group stays on one side."""
    if not share:
        return np.zeros(len(groups), bool)
    # Drawn by position and not by digest, so that every model is tested on the same rows.
    drawn = np.random.RandomState(seed).permutation(np.unique(groups))
    sizes = np.cumsum(np.bincount(groups)[drawn])
    count = int(np.searchsorted(sizes, round(share * len(groups)), side="right"))
    return np.isin(groups, drawn[: max(1, min(count, len(drawn) - 1))])
