"""Dividing a step's sequences among ranks and micro-batches, keeping common prefixes together."""

from bisect import bisect_left
from collections.abc import Iterable
from dataclasses import dataclass, replace
from itertools import pairwise

import numpy as np

from launcher.data import Examples, Sequence

Group = list[Sequence]


@dataclass(frozen=True)
class Limits:
    """What one micro-batch may hold. A sequence that exceeds them goes alone."""

    tokens: int  # computed, padding included
    keys: int  # the sequences' full lengths, which attention reads
    share_prefixes: bool
    padded: bool
    sequences: int = 0  # 0 is no limit


def sequences_of(examples: Examples, indices: Iterable[int]) -> Group:
    return [sequence for index in indices for sequence in examples.sequences(int(index))]


def inputs_of(sequence: Sequence) -> np.ndarray:
    """The tokens to compute. Those from the last target on predict nothing."""
    return sequence.ids[: len(sequence.ids) - 1 - int(sequence.targets[::-1].argmax())]


def shared_lengths(group: Group) -> list[int]:
    """How many leading tokens each sequence has in common with the one before it."""
    shared = [0]
    for before, ids in pairwise(map(inputs_of, group)):
        length = min(len(before), len(ids))
        differing = np.flatnonzero(before[:length] != ids[:length])
        shared.append(int(differing[0]) if len(differing) else length)
    return shared[: len(group)]


def computed_tokens(group: Group, limits: Limits) -> int:
    lengths = [len(inputs_of(sequence)) for sequence in group]
    if limits.padded:
        return len(group) * max(lengths, default=0)
    return sum(lengths) - (sum(shared_lengths(group)) if limits.share_prefixes else 0)


def in_order(group: Group, limits: Limits) -> Group:
    """Longest first where rows are padded; else sorted by content, a prefix tree's walk order."""
    if limits.padded:
        return sorted(group, key=lambda sequence: -len(inputs_of(sequence)))
    return sorted(group, key=lambda sequence: inputs_of(sequence).tobytes())


def divide_step(group: Group, limits: Limits, ranks: int, at_least: int = 1) -> list[list[Group]]:
    """Micro-batches by rank. All ranks get the same number, so some may be empty."""
    shares = _among_ranks(in_order(group, limits), limits, ranks)
    count = max(len(_Runs(share, limits).cut(limits.tokens, limits.keys)) for share in shares)
    count = max(count, min(at_least, max(map(len, shares))), 1)
    runs = [_Runs(share, limits).evenly(count, limits.tokens, limits.keys) for share in shares]
    used = max(1, *(sum(map(bool, own)) for own in runs))
    return [own[:used] for own in runs]


def _among_ranks(group: Group, limits: Limits, ranks: int) -> list[Group]:
    """The cheaper of two ways: runs that keep prefixes together, or dealing by length."""
    if ranks == 1:
        return [group]
    everything = len(group) * max((len(sequence.ids) for sequence in group), default=0)
    runs = _Runs(group, replace(limits, sequences=0)).evenly(ranks, everything, everything)
    dealt: list[Group] = [[] for _ in range(ranks)]
    loads = [0] * ranks
    for sequence in sorted(group, key=lambda sequence: -len(sequence.ids)):
        lightest = loads.index(min(loads))
        dealt[lightest].append(sequence)
        loads[lightest] += len(sequence.ids)
    dealt = [in_order(share, limits) for share in dealt]
    return min(runs, dealt, key=lambda shares: max(computed_tokens(s, limits) for s in shares))


class _Runs:
    """Cuts an ordered group into consecutive runs."""

    def __init__(self, group: Group, limits: Limits) -> None:
        self.group = group
        self.padded, self.most_sequences = limits.padded, limits.sequences or len(group)
        self.lengths = [len(inputs_of(sequence)) for sequence in group]
        self.shared = shared_lengths(group) if limits.share_prefixes else [0] * len(group)

    def cut(self, most_tokens: int, most_keys: int) -> list[Group]:
        runs: list[Group] = []
        tokens = keys = width = 0
        for sequence, length, shared in zip(self.group, self.lengths, self.shared, strict=True):
            tokens += width if self.padded else length - shared
            keys += length
            is_over = tokens > most_tokens or keys > most_keys
            if not runs or is_over or len(runs[-1]) == self.most_sequences:
                runs.append([])
                tokens = keys = width = length
            runs[-1].append(sequence)
        return runs

    def evenly(self, count: int, most_tokens: int, most_keys: int) -> list[Group]:
        """Exactly `count` runs, the largest as small as can be."""
        smallest = bisect_left(
            range(most_tokens), True, key=lambda size: len(self.cut(size, most_keys)) <= count
        )
        runs = self.cut(smallest, most_keys)
        return runs + [[] for _ in range(count - len(runs))]
