"""A group of sequences as the tensors of one micro-batch."""

from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, pairwise

import numpy as np
import torch
from torch import Tensor

from launcher.data import Sequence
from launcher.plan.split import Group, Limits, inputs_of, shared_lengths

# Ranks must take part in the same number of micro-batches. This one has no targets.
FILLER = Sequence(np.zeros(3, np.int32), np.zeros(3, bool))


@dataclass(frozen=True)
class Layout:
    """A prefix tree, stored as each sequence's tokens beyond those it shares with the last.

    Span `i` holds the queries `query_starts[i]:query_starts[i + 1]`. They are the end of a sequence
    whose whole run of keys is `key_slots[key_starts[i]:key_starts[i + 1]]`.
    """

    query_lengths: list[int]
    key_lengths: list[int]
    query_starts: Tensor
    key_starts: Tensor
    key_slots: Tensor | None  # None where nothing is shared, and the keys are in place

    @cached_property
    def blocks(self) -> list[tuple[slice, slice, bool]]:
        """The same mask as (queries, keys, is causal): the spans, then the shared parts.

        All that lies below a branch of the tree is contiguous, so one block serves it.
        """
        starts = list(accumulate(self.query_lengths, initial=0))
        blocks = [(slice(*ends), slice(*ends), True) for ends in pairwise(starts)]
        shared = [
            keys - own for keys, own in zip(self.key_lengths, self.query_lengths, strict=True)
        ]
        for span, depth in enumerate(shared):
            # Later spans see fewer and fewer of this one's tokens. Each drop closes a block.
            first, seen = starts[span + 1], self.key_lengths[span]
            for later, later_depth in enumerate([*shared[span + 1 :], 0], span + 1):
                if later_depth < seen:
                    keys = slice(starts[span], starts[span] + seen - depth)
                    if first < starts[later]:
                        blocks.append((slice(first, starts[later]), keys, False))
                    first, seen = starts[later], later_depth
                if seen <= depth:
                    break
        return blocks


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
    ids, positions, paths, slots_by_sequence = [], [], [], []
    slots, size = np.zeros(0, np.int64), 0
    for sequence, common in zip(group, shared, strict=True):
        own = inputs_of(sequence)[common:]
        slots = np.concatenate([slots[:common], np.arange(size, size + len(own))])
        slots_by_sequence.append(slots)
        size += len(own)
        if len(own):
            ids.append(own)
            positions.append(np.arange(common, len(slots)))
            paths.append(slots)
    query_lengths, key_lengths = list(map(len, ids)), list(map(len, paths))
    layout = Layout(
        query_lengths,
        key_lengths,
        _send(np.cumsum([0, *query_lengths]), device).int(),
        _send(np.cumsum([0, *key_lengths]), device).int(),
        _send(np.concatenate(paths), device) if query_lengths != key_lengths else None,
    )
    packed_ids, packed_positions = (
        _send(np.concatenate(x)[None], device) for x in (ids, positions)
    )
    return MicroBatch(
        packed_ids, *_targets(group, slots_by_sequence, device), packed_positions, layout
    )


def _padded(group: Group, device: torch.device) -> MicroBatch:
    """Padding is on the right, where a causal model cannot see it, so it needs no mask."""
    rows = [inputs_of(sequence) for sequence in group]
    ids = np.zeros((len(rows), max(map(len, rows))), np.int64)
    for row, inputs in zip(ids, rows, strict=True):
        row[: len(inputs)] = inputs
    slots = list(np.arange(ids.size).reshape(ids.shape))
    return MicroBatch(_send(ids, device), *_targets(group, slots, device))


def _targets(group: Group, slots: list[np.ndarray], device: torch.device) -> tuple[Tensor, Tensor]:
    places = [np.flatnonzero(sequence.targets) for sequence in group]
    predictors = [path[at - 1] for path, at in zip(slots, places, strict=True)]
    labels = [sequence.ids[at] for sequence, at in zip(group, places, strict=True)]
    return _send(np.concatenate(predictors), device), _send(np.concatenate(labels), device)


def _send(values: np.ndarray, device: torch.device) -> Tensor:
    tensor = torch.from_numpy(values.astype(np.int64))
    # A copy from pinned memory does not wait for the GPU.
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor
