"""The adapters of linear layers that share an input, joined into one pair of matrices.

The A matrices are stacked, and the B matrices form one block-diagonal matrix. Layers whose adapters
lie evenly spaced in the flat parameter are joined together, so a model takes a few calls in all.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn


class Sizes(NamedTuple):
    inputs: int
    outputs: int
    rank: int
    scale: float
    adapted: tuple[range, ...]  # the outputs of each linear layer that has an adapter


class JoinedAdapters:
    matrices: tuple[Tensor, ...] = ()
    """The joined A and the joined, scaled B of the current micro-batch."""

    def __init__(self, linears: Sequence[Any]) -> None:
        ends = list(accumulate(linear.out_features for linear in linears))
        outputs = {
            linear: range(end - linear.out_features, end)
            for linear, end in zip(linears, ends, strict=True)
            if hasattr(linear, "lora_A")
        }
        self.modules = [x["default"] for each in outputs for x in (each.lora_A, each.lora_B)]
        first = next(iter(outputs))  # the rank and the scale are the same for all
        rank, scale = first.r["default"], first.scaling["default"]
        self.sizes = Sizes(first.in_features, ends[-1], rank, scale, tuple(outputs.values()))


@dataclass
class Series:
    """Adapters of one size, each of which lies `stride` elements after the one before."""

    sizes: Sizes
    members: list[JoinedAdapters]
    offsets: list[int]  # of the first member's modules
    stride: int = 0

    def blocks(self, flat: Tensor, downs: Tensor, ups: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        """Each A and each B of all members: as a view of `flat`, and of the joined matrices."""
        rank, offsets = self.sizes.rank, iter(self.offsets)
        for number, outputs in enumerate(self.sizes.adapted):
            ranks = slice(number * rank, (number + 1) * rank)
            for block in (downs[:, ranks], ups[:, outputs.start : outputs.stop, ranks]):
                strides = self.stride, block.shape[2], 1
                yield flat[next(offsets) :].as_strided(block.shape, strides), block


def in_series(adapters: list[JoinedAdapters], offsets: Mapping[nn.Module, int]) -> list[Series]:
    """`adapters` are in the model's order. `offsets` locates each module's weight."""
    found: dict[Sizes, list[Series]] = defaultdict(list)
    for each in adapters:
        own = [offsets[module] for module in each.modules]
        for series in found[each.sizes]:
            count = len(series.members)
            stride = series.stride or own[0] - series.offsets[0]
            if stride > 0 and own == [offset + count * stride for offset in series.offsets]:
                series.members.append(each)
                series.stride = stride
                break
        else:
            found[each.sizes].append(Series(each.sizes, [each], own))
    return [series for alike in found.values() for series in alike]


def join(flat: Tensor, all_series: list[Series]) -> None:
    """Set the `matrices` of every member."""
    _release(all_series)
    members = [member for series in all_series for member in series.members]
    matrices = _Join.apply(flat, all_series) if members else ()
    for number, member in enumerate(members):
        member.matrices = matrices[2 * number : 2 * number + 2]


def _release(all_series: list[Series]) -> None:
    for series in all_series:
        for member in series.members:
            member.matrices = ()


class _Join(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, flat: Tensor, all_series: list[Series]) -> tuple[Tensor, ...]:
        ctx.all_series, ctx.size = all_series, len(flat)
        matrices: list[Tensor] = []
        for series in all_series:
            count, sizes = len(series.members), series.sizes
            rank = sizes.rank * len(sizes.adapted)
            downs = flat.new_empty(count, rank, sizes.inputs)
            ups = flat.new_zeros(count, sizes.outputs, rank)
            for stored, block in series.blocks(flat, downs, ups):
                block.copy_(stored)
            matrices += (x for pair in zip(downs, ups.mul_(sizes.scale), strict=True) for x in pair)
        return tuple(matrices)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, None]:
        _release(ctx.all_series)  # every layer is done with them
        flat, start = grads[0].new_zeros(ctx.size), 0
        for series in ctx.all_series:
            end = start + 2 * len(series.members)
            downs, ups = torch.stack(grads[start:end:2]), torch.stack(grads[start + 1 : end : 2])
            ups *= series.sizes.scale
            for stored, block in series.blocks(flat, downs, ups):
                stored.copy_(block)
            start = end
        return flat, None
