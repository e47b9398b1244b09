"""torch's CPU flash attention over a prefix tree: with its mask, or a rectangle at a time."""

from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from launcher.train.layers.chain import Saved, Tensors
from launcher.train.layers.packing import Layout, sees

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


class WholeMask(NamedTuple):
    """All of the batch in one call."""

    layout: Layout
    scale: float

    def forward(self, heads: Tensors, sinks: None, saved: Saved) -> Tensor:
        inputs = list(map(heads_first, heads))
        mask = self.layout.once((WholeMask, heads[0].dtype), lambda: self._mask(heads[0].dtype))
        outputs = aten._scaled_dot_product_flash_attention_for_cpu(
            *inputs, attn_mask=mask, scale=self.scale
        )
        saved.append((*inputs, *outputs, mask))
        return tokens_first(outputs[0])

    def backward(self, grad: Tensor, sinks: None, saved: Saved) -> Tensors:
        *tensors, mask = saved.pop()
        grads = aten._scaled_dot_product_flash_attention_for_cpu_backward(
            heads_first(grad), *tensors, 0.0, False, attn_mask=mask, scale=self.scale
        )
        return list(map(tokens_first, grads)), None

    def _mask(self, dtype: torch.dtype) -> Tensor:
        slots = torch.arange(self.layout.tokens)
        ends, positions = map(torch.from_numpy, (self.layout.ends, self.layout.positions))
        seen = sees(slots[:, None], slots, ends, positions, None)
        return torch.where(seen, 0.0, -torch.inf).to(dtype)


class Rectangles(NamedTuple):
    """Each span attends to itself causally and to its prefix with no mask. The two are merged."""

    layout: Layout
    scale: float

    def forward(self, heads: Tensors, sinks: None, saved: Saved) -> Tensor:
        (query, key, value), scale = heads, self.scale
        result = torch.empty(query.shape, dtype=query.dtype)
        sums = torch.full(query.shape[:2], -torch.inf)
        for queries, keys, causal in self.layout.once(_blocks, lambda: _blocks(self.layout)):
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
        saved.append((query, key, value, result, sums))
        return result

    def backward(self, grad: Tensor, sinks: None, saved: Saved) -> Tensors:
        query, key, value, result, sums = saved.pop()
        totals = [torch.zeros(x.shape) for x in (query, key, value)]
        for queries, keys, causal in self.layout.derived[_blocks]:
            by_query = [x[queries] for x in (grad, query, result, sums)]
            inputs = map(heads_first, (*by_query[:2], key[keys], value[keys], *by_query[2:]))
            parts = aten._scaled_dot_product_flash_attention_for_cpu_backward(
                *inputs, 0.0, causal, scale=self.scale
            )
            for total, rows, part in zip(totals, (queries, keys, keys), parts, strict=True):
                total[rows].add_(tokens_first(part))
        return [total.to(query.dtype) for total in totals], None
