"""A group of sequences as the tensors of one micro-batch."""

from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from launcher.data import Sequence
from launcher.plan.batching import Group, Limits, inputs_of, shared_lengths
from launcher.plan.graphs import Capacity

# Ranks must take part in the same number of micro-batches. This one has no targets.
FILLER = Sequence(np.zeros(3, np.int32), np.zeros(3, bool))
# oneDNN compiles kernels for each number of tokens, so a CPU's batches get a few spare ones.
CPU_MULTIPLE, SMALLEST_PADDED = 32, 192


class DoesNotPack(Exception):
    """The model needs something that the packed or the fused path does not offer."""


class Spans(NamedTuple):
    """A layout as variable-length flash attention reads it.

    Span `i` holds the queries `query_starts[i]:query_starts[i + 1]`. They are the end of a sequence
    whose keys are `key_slots[key_starts[i]:key_starts[i + 1]]`.
    """

    query_starts: Tensor
    key_starts: Tensor
    key_slots: Tensor | None  # None where nothing is shared, and the keys are in place
    most_queries: int
    most_keys: int


@dataclass(frozen=True)
class Layout:
    """Sequences packed as a prefix tree: each adds the tokens that the one before it lacks.

    A slot is a token's index in the packed batch. Slots are in depth-first order, so the tokens
    that can see a token are the slots from its own up to its entry in `ends`.
    """

    paths: list[np.ndarray]  # for each sequence that adds tokens, the slots of all of its tokens
    device: torch.device
    predicting: Tensor | None = None  # the slots that predict a target, if they are few
    capacity: Capacity | None = None  # of the CUDA graph that it is padded for
    tables: dict[tuple[Any, ...], Any] = field(default_factory=dict)
    derived: dict[Hashable, Any] = field(default_factory=dict)

    @property
    def tokens(self) -> int:
        return int(self.paths[-1][-1]) + 1

    @cached_property
    def longest(self) -> int:
        return self.capacity.longest if self.capacity else max(map(len, self.paths))

    @cached_property
    def starts(self) -> np.ndarray:
        """The first slot that each path adds, and at the end the number of tokens."""
        return np.array([0, *(path[-1] + 1 for path in self.paths)])

    @cached_property
    def positions(self) -> np.ndarray:
        added = zip(self.paths, np.diff(self.starts), strict=True)
        return np.concatenate([np.arange(len(path) - count, len(path)) for path, count in added])

    @cached_property
    def ends(self) -> np.ndarray:
        ends = np.zeros(self.tokens, np.int64)
        for path in self.paths:
            ends[path] = path[-1] + 1
        return ends

    def before(self, slot: int) -> np.ndarray:
        """The slots of the tokens that precede this one in its sequence."""
        path = self.paths[np.searchsorted(self.starts, slot, side="right") - 1]
        return path[: self.positions[slot]]

    def once[Value](self, key: Hashable, make: Callable[[], Value]) -> Value:
        """A value that all layers need, such as a mask, made by the first one that asks."""
        if key not in self.derived:
            self.derived[key] = make()
        return self.derived[key]

    def table[Table: tuple[Any, ...]](self, make: Callable[..., Table], *options: Any) -> Table:
        """Tensors of indices that follow from the paths. A `capacity` must fix their shapes."""
        if (key := (make, *options)) not in self.tables:
            self.tables[key] = make(self, *options)
        return self.tables[key]


def spans_of(layout: Layout) -> Spans:
    slots, most_queries = np.concatenate(layout.paths), int(np.diff(layout.starts).max())
    starts = [layout.starts, np.cumsum([0, *map(len, layout.paths)])]
    shares = len(slots) > layout.tokens
    if capacity := layout.capacity:  # spare spans are empty
        starts = [np.pad(x, (0, capacity.spans + 1 - len(x)), "edge") for x in starts]
        slots, shares = np.resize(slots, capacity.keys), capacity.keys > 0
        most_queries = capacity.longest
    query_starts, key_starts = (send(x, layout.device, np.int32) for x in starts)
    key_slots = send(slots, layout.device) if shares else None
    return Spans(query_starts, key_starts, key_slots, most_queries, layout.longest)


def sees(
    at: Tensor, to: Tensor, ends: Tensor, positions: Tensor, window: Tensor | int | None
) -> Tensor:
    """Whether the query in slot `at` attends to the key in slot `to`."""
    on_its_path = (to <= at) & (at < ends[to])
    return on_its_path if window is None else on_its_path & (positions[at] - positions[to] < window)


class Current:
    """Gives a model's modules the layout of the micro-batch that is passing through them.

    Keyword arguments cannot: many layers do not hand them on.
    """

    layout: Layout
    windows: list[int | None] | None = None  # for the self-check: one entry per attention call


@dataclass(frozen=True)
class MicroBatch:
    ids: Tensor  # (1, tokens) when packed, else (rows, width)
    predictors: Tensor  # for each target, the place in the flattened ids that predicts it
    labels: Tensor
    positions: Tensor | None = None
    layout: Layout | None = None


def micro_batch(group: Group, limits: Limits, device: torch.device) -> MicroBatch:
    group = group or [FILLER]
    return _padded(group, device) if limits.padded else _packed(group, limits, device)


def _packed(group: Group, limits: Limits, device: torch.device) -> MicroBatch:
    shared = shared_lengths(group) if limits.share_prefixes else [0] * len(group)
    ids, paths, slots_by_sequence = [], [], []
    slots, size = np.zeros(0, np.int64), 0
    for sequence, common in zip(group, shared, strict=True):
        own = inputs_of(sequence)[common:]
        slots = np.concatenate([slots[:common], np.arange(size, size + len(own))])
        slots_by_sequence.append(slots)
        size += len(own)
        if len(own):
            ids.append(own)
            paths.append(slots)
    if device.type == "cpu" and size >= SMALLEST_PADDED and (spare := -size % CPU_MULTIPLE):
        ids.append(np.zeros(spare, np.int32))
        paths.append(np.arange(size, size + spare))
    predictors, labels = _targets(group, slots_by_sequence)
    predicting = np.unique(predictors)
    few = 0 < len(predicting) < 0.9 * size
    layout = Layout(paths, device, send(predicting, device) if few else None)
    parts = (np.concatenate(ids)[None], predictors, labels, layout.positions[None])
    packed_ids, sent_predictors, sent_labels, positions = (send(x, device) for x in parts)
    return MicroBatch(packed_ids, sent_predictors, sent_labels, positions, layout)


def padded_to(batch: MicroBatch, capacities: Iterable[Capacity]) -> MicroBatch:
    """To the first capacity that holds it. The spare tokens form sequences of their own."""
    assert batch.layout and batch.positions is not None
    paths, tokens = batch.layout.paths, batch.layout.tokens
    needed = tokens, sum(map(len, paths)), len(paths), batch.layout.longest
    capacity = next(each for each in capacities if each.holds(*needed))
    spare, step = np.arange(tokens, capacity.tokens), capacity.longest
    paths = paths + [spare[n : n + step] for n in range(0, len(spare), step)]
    ids, positions = (F.pad(x, (0, len(spare))) for x in (batch.ids, batch.positions))
    layout = Layout(paths, batch.layout.device, capacity=capacity)
    return replace(batch, ids=ids, positions=positions, layout=layout)


def _padded(group: Group, device: torch.device) -> MicroBatch:
    """Padding is on the right, where a causal model cannot see it, so it needs no mask."""
    rows = [inputs_of(sequence) for sequence in group]
    ids = np.zeros((len(rows), max(map(len, rows))), np.int64)
    for row, inputs in zip(ids, rows, strict=True):
        row[: len(inputs)] = inputs
    predictors, labels = _targets(group, list(np.arange(ids.size).reshape(ids.shape)))
    return MicroBatch(send(ids, device), send(predictors, device), send(labels, device))


def _targets(group: Group, slots: list[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    places = [np.flatnonzero(sequence.targets) for sequence in group]
    predictors = [path[at - 1] for path, at in zip(slots, places, strict=True)]
    labels = [sequence.ids[at] for sequence, at in zip(group, places, strict=True)]
    return np.concatenate(predictors), np.concatenate(labels)


def send(values: np.ndarray, device: torch.device, dtype: type = np.int64) -> Tensor:
    tensor = torch.from_numpy(values.astype(dtype))
    # A copy from pinned memory does not wait for the GPU.
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor
