"""torch's CPU flash attention over a prefix tree, one rectangle of the mask at a time."""

from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from launcher.train.layers.packing import Layout

# These operators return the log-sum-exp and take it back, which the public calls do not.
aten = torch.ops.aten


def _blocks(layout: Layout) -> list[tuple[slice, slice, bool]]:
    """The mask as (queries, keys, is causal): the spans, then the shared parts.

    All that lies below a branch of the tree is contiguous, so one block serves it.
    """
    starts = layout.starts.tolist()
    blocks = [(slice(*ends), slice(*ends), True) for ends in pairwise(starts)]
    shared = layout.positions[starts[:-1]].tolist()
    for span, depth in enumerate(shared):
        # Later spans see fewer and fewer of this one's tokens. Each drop closes a block.
        first, seen = starts[span + 1], len(layout.paths[span])
        for later, later_depth in enumerate([*shared[span + 1 :], 0], span + 1):
            if later_depth < seen:
                keys = slice(starts[span], starts[span] + seen - depth)
                if first < starts[later]:
                    blocks.append((slice(first, starts[later]), keys, False))
                first, seen = starts[later], later_depth
            if seen <= depth:
                break
    return blocks


def heads_first(x: Tensor) -> Tensor:
    return x.transpose(0, 1).unsqueeze(0)


def tokens_first(x: Tensor) -> Tensor:
    return x.squeeze(0).transpose(0, 1)


class FlashOnCpu(torch.autograd.Function):
    """Each span attends to itself causally and to its prefix with no mask. The two are merged."""

    @staticmethod
    def forward(
        ctx: Any, query: Tensor, key: Tensor, value: Tensor, layout: Layout, scale: float
    ) -> Tensor:
        result = torch.empty(query.shape, dtype=query.dtype)
        sums = torch.full(query.shape[:2], -torch.inf)
        blocks = layout.once(_blocks, lambda: _blocks(layout))
        for queries, keys, causal in blocks:
            inputs = map(heads_first, (query[queries], key[keys], value[keys]))
            part, part_sums = map(
                tokens_first,
                aten._scaled_dot_product_flash_attention_for_cpu(*inputs, 0.0, causal, scale=scale),
            )
            if causal:  # a span's own block comes before any other that holds its queries
                result[queries], sums[queries] = part, part_sums
            else:
                share = torch.sigmoid(part_sums - sums[queries]).unsqueeze(-1)
                result[queries].lerp_(part, share.to(part.dtype))
                sums[queries] = torch.logaddexp(sums[queries], part_sums)
        ctx.blocks, ctx.scale = blocks, scale
        ctx.save_for_backward(query, key, value, result, sums)
        return result

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value, result, sums = ctx.saved_tensors
        totals = [torch.zeros(x.shape) for x in (query, key, value)]
        for queries, keys, causal in ctx.blocks:
            by_query = [x[queries] for x in (grad, query, result, sums)]
            inputs = map(heads_first, (*by_query[:2], key[keys], value[keys], *by_query[2:]))
            parts = aten._scaled_dot_product_flash_attention_for_cpu_backward(
                *inputs, 0.0, causal, scale=ctx.scale
            )
            for total, rows, part in zip(totals, (queries, keys, keys), parts, strict=True):
                total[rows].add_(tokens_first(part))
        return *(total.to(query.dtype) for total in totals), None, None
