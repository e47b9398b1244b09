"""A prefix tree cut into chunks at fixed positions. One that is wholly shared exists once."""

from typing import NamedTuple

import numpy as np
from torch import Tensor

from launcher.train.layers.packing import Layout, send

CHUNK = 64


class _Cut(NamedTuple):
    """Chunks in depth-first order. -1 stands for no slot or no chunk."""

    slots: np.ndarray
    places: np.ndarray
    depths: np.ndarray
    parents: np.ndarray
    siblings: np.ndarray  # an earlier chunk with the same parent


def _cut(layout: Layout, history: int) -> _Cut:
    slots: list[np.ndarray] = []
    places, links = [], []
    trail: list[int] = []  # the chunks of the latest path
    for path, added in zip(layout.paths, np.diff(layout.starts), strict=True):
        shared = len(path) - added
        # Nothing reads the padding. It takes different slots, so that its sums do not collide.
        padding = (path[-1] + np.arange(-len(path) % CHUNK)) % layout.tokens
        extended = np.concatenate([np.full(history, -1), path, padding])
        places.append(len(slots) * CHUNK + shared % CHUNK + np.arange(added))
        for depth in range(shared // CHUNK, (len(path) - 1) // CHUNK + 1):
            sibling = trail[depth] if 0 < depth < len(trail) else -1
            links.append((depth, trail[depth - 1] if depth else -1, sibling))
            trail[depth:] = [len(slots)]
            slots.append(extended[depth * CHUNK :][: history + CHUNK])
    return _Cut(np.stack(slots), np.concatenate(places), *np.array(links).T)


class DepthFirst(NamedTuple):
    slots: Tensor  # (chunks, history + CHUNK): a chunk's tokens, after those just before it
    places: Tensor  # where each slot's result lies among all chunks' results
    siblings: Tensor  # where this is -1, a chunk is a root or the child of the one before it
    stops: Tensor  # for a root, the next root; for any other chunk, 0


def depth_first(layout: Layout, history: int) -> DepthFirst:
    cut, spare = _cut(layout, history), 0
    if size := layout.capacity:  # a path may start within a shared chunk, and end within its own
        spare = size.tokens // CHUNK + size.spans * (2 if size.keys else 1) - len(cut.slots)
    filler = np.resize(np.arange(layout.tokens), (spare, history + CHUNK))
    stops = np.zeros(len(cut.slots) + spare, np.int64)
    roots = np.flatnonzero(np.pad(cut.depths, (0, spare)) == 0)
    stops[roots] = [*roots[1:], len(stops)]
    siblings = np.pad(cut.siblings, (0, spare), constant_values=-1)
    tables = np.concatenate([cut.slots, filler]), cut.places, siblings, stops
    return DepthFirst(*(send(table, layout.device) for table in tables))


class ByDepth(NamedTuple):
    """Within a depth, the chunks that have children come first."""

    slots: Tensor
    places: Tensor
    counts: list[int]  # chunks at each depth
    passing: list[int]  # those of them that have children
    parents: list[Tensor]  # for each depth but the first, each chunk's index in the depth before


def by_depth(layout: Layout, history: int) -> ByDepth:
    if layout.capacity:
        raise RuntimeError("without compiled kernels, linear attention has no fixed shapes")
    cut = _cut(layout, history)
    has_children = np.isin(np.arange(len(cut.slots)), cut.parents)
    order = np.lexsort((~has_children, cut.depths))
    numbers, counts = np.argsort(order), np.bincount(cut.depths)
    starts = np.cumsum(counts) - counts
    # Not nested any deeper: mypy would take minutes over NumPy's overloads.
    parents = numbers[cut.parents] - starts[cut.depths - 1]
    parents = parents[order]
    places = numbers[cut.places // CHUNK] * CHUNK + cut.places % CHUNK
    return ByDepth(
        send(cut.slots[order], layout.device),
        send(places, layout.device),
        counts.tolist(),
        np.bincount(cut.depths[has_children], minlength=len(counts)).tolist(),
        list(send(parents, layout.device).split(counts.tolist()))[1:],
    )
