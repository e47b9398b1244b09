"""Attention over a prefix tree as batched matrix products, for any device, dtype and head size.

The queries are cut into tiles of consecutive slots. All that a tile can see is the tokens before
its first one and the tile itself, so those are its keys. Tiles with about as many keys form a
batch. The backward pass computes the attention weights again, unless they are few.
"""

from collections import defaultdict
from dataclasses import dataclass
from itertools import batched

import numpy as np
import torch
from torch import Tensor

from launcher.plan.activations import KEYS_WITH_KEPT_WEIGHTS
from launcher.train.layers.chain import Saved, Tensors
from launcher.train.layers.packing import Layout, sees, send

SCORES_AT_ONCE = {"cpu": 2**19, "cuda": 2**26}
KEY_STEP = 64  # key counts are rounded up, so that few shapes occur


@dataclass(frozen=True)
class Rule:
    """How scores become attention weights."""

    scale: float
    window: int | None = None  # a query sees this many keys, its own included
    cap: float | None = None  # scores become cap * tanh(scores / cap)
    dropout: float = 0.0


@dataclass(frozen=True)
class Batch:
    """Tiles of one shape. Rows index a (tokens * key heads, size) view of the tensors."""

    count: int  # tiles times key heads
    query_rows: Tensor
    key_rows: Tensor
    mask: Tensor  # (tiles, 1, queries, 1, keys): 0 where a query sees a key, else -inf


def _batches(layout: Layout, query: Tensor, key_heads: int, window: int | None) -> list[Batch]:
    tokens, heads, _ = query.shape
    # Small tiles waste less on masked scores, and large ones gather each key less often.
    reach = min(float(layout.positions.mean()), window or np.inf)
    size = 64 if reach < 400 else 128 if reach < 1600 else 256
    alike = defaultdict(list)
    for first in range(0, tokens, size):
        queries, before = np.arange(first, min(first + size, tokens)), layout.before(first)
        if window:  # a later branch may start nearer the root than the tile's first token
            before = before[max(0, layout.positions[queries].min() - window + 1) :]
        keys = np.concatenate([np.full(-len(before) % KEY_STEP, -1), before, queries])
        alike[len(queries), len(keys)].append((queries, keys))

    ends, positions = send(layout.ends, query.device), send(layout.positions, query.device)
    head = torch.arange(key_heads, device=query.device)[:, None]
    batches = []
    for (height, width), tiles in alike.items():
        at_once = max(1, SCORES_AT_ONCE[query.device.type] // (heads * height * width))
        for part in batched(tiles, at_once):
            at, to = (send(np.stack(x), query.device)[:, None] for x in zip(*part, strict=True))
            seen = (to >= 0) & sees(at.mT, to, ends, positions, window or None)
            mask = torch.where(seen, 0.0, -torch.inf).to(query.dtype)[:, None, :, None]
            rows = [(slots.clamp(min=0) * key_heads + head).flatten() for slots in (at, to)]
            batches.append(Batch(len(part) * key_heads, rows[0], rows[1], mask))
    return batches


def _by_key_head(key: Tensor, *tensors: Tensor) -> list[Tensor]:
    """A row for each token and key head. It holds all of the query heads that share that key."""
    return [x.reshape(key.shape[0] * key.shape[1], -1) for x in tensors]


def _gather(table: Tensor, rows: Tensor, batch: Batch, size: int) -> Tensor:
    return table.index_select(0, rows).view(batch.count, -1, size)


def _weights(
    query: Tensor, key: Tensor, sinks: Tensor | None, batch: Batch, rule: Rule
) -> tuple[Tensor, Tensor | None]:
    """The attention weights and, under a cap, its derivative at each score."""
    scale = rule.scale / (rule.cap or 1)
    scores = torch.baddbmm(query.new_empty(()), query, key.mT, beta=0, alpha=scale)
    slope = None
    if rule.cap:
        slope = 1 - scores.tanh_().square()
        scores *= rule.cap
    tiles, _, height, _, width = batch.mask.shape
    by_head = scores.view(tiles, batch.count // tiles, height, -1, width).add_(batch.mask)
    weights = by_head.softmax(-1)
    if sinks is not None:  # one more score in each softmax, whose value is zero
        totals = by_head.float().logsumexp(-1, keepdim=True)
        weights *= torch.sigmoid(totals - sinks.view(weights.shape[1], 1, -1, 1))
    return weights.view(scores.shape), slope


class Tiles:
    def __init__(self, layout: Layout, rule: Rule) -> None:
        self.layout, self.rule = layout, rule

    def forward(self, heads: Tensors, sinks: Tensor | None, saved: Saved) -> Tensor:
        (query, key, value), layout, rule = heads, self.layout, self.rule
        kind = (query.shape[1], key.shape[1], query.dtype, rule.window)
        self.batches = layout.once(kind, lambda: _batches(layout, query, key.shape[1], rule.window))
        self.shapes = [x.shape for x in heads]
        size, value_size = key.shape[-1], value.shape[-1]
        result = query.new_empty(*query.shape[:2], value_size)
        queries, keys, values, results = _by_key_head(key, query, key, value, result)
        few_weights, kept = [], []
        for batch in self.batches:
            q = _gather(queries, batch.query_rows, batch, size)
            weights, _ = _weights(q, _gather(keys, batch.key_rows, batch, size), sinks, batch, rule)
            few = weights.is_cpu and weights.shape[-1] <= KEYS_WITH_KEPT_WEIGHTS and not rule.cap
            few_weights.append(weights if few else None)
            if rule.dropout:
                kept.append(torch.rand_like(weights, dtype=torch.float32) >= rule.dropout)
                weights = weights * kept[-1] / (1 - rule.dropout)
            mixed = torch.bmm(weights, _gather(values, batch.key_rows, batch, value_size))
            results.index_copy_(0, batch.query_rows, mixed.view(-1, results.shape[1]))
        saved += (queries, keys, values), few_weights, kept
        return result

    def backward(self, grad: Tensor, sinks: Tensor | None, saved: Saved) -> Tensors:
        kept, few_weights, (queries, keys, values) = saved.pop(), saved.pop(), saved.pop()
        rule, size, value_size = self.rule, keys.shape[1], values.shape[1]
        grads = grad.reshape(len(queries), -1)
        grad_queries = torch.empty_like(queries)
        grad_keys, grad_values = (torch.zeros_like(x, dtype=torch.float32) for x in (keys, values))
        grad_sinks = torch.zeros_like(sinks) if sinks is not None and sinks.requires_grad else None
        for number, batch in enumerate(self.batches):
            q = _gather(queries, batch.query_rows, batch, size)
            k = _gather(keys, batch.key_rows, batch, size)
            g = _gather(grads, batch.query_rows, batch, value_size)
            weights, slope = few_weights[number], None
            if weights is None:
                weights, slope = _weights(q, k, sinks, batch, rule)
            grad_weights = torch.bmm(g, _gather(values, batch.key_rows, batch, value_size).mT)
            used = weights
            if rule.dropout:
                factor = kept[number].to(q.dtype) / (1 - rule.dropout)
                used, grad_weights = weights * factor, grad_weights * factor
            grad_v = torch.bmm(used.mT, g)
            grad_values.index_add_(0, batch.key_rows, grad_v.view(-1, value_size).float())
            grad_scores = torch.ops.aten._softmax_backward_data(grad_weights, weights, -1, q.dtype)
            if grad_sinks is not None:  # a softmax's gradients add up to zero
                tiles, _, height, _, width = batch.mask.shape
                by_head = grad_scores.view(tiles, batch.count // tiles, height, -1, width)
                grad_sinks -= by_head.sum((0, 2, 4), dtype=torch.float32).flatten()
            if slope is not None:
                grad_scores *= slope
            grad_q = torch.bmm(grad_scores, k).view(-1, queries.shape[1])
            grad_queries.index_copy_(0, batch.query_rows, grad_q)
            grad_k = torch.bmm(grad_scores.mT, q).view(-1, size)
            grad_keys.index_add_(0, batch.key_rows, grad_k.float())
        totals = (grad_queries.mul_(rule.scale), grad_keys.mul_(rule.scale), grad_values)
        pairs = zip(totals, self.shapes, strict=True)
        return [x.view(shape).to(grad.dtype) for x, shape in pairs], grad_sinks
