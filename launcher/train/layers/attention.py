"""Causal attention over a packed prefix tree, in which no example sees another."""

from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from launcher.train.layers import kernels
from launcher.train.layers.packing import Layout

NAME = "launch_packed"
# These operators return the log-sum-exp and take it back, which the public calls do not.
aten = torch.ops.aten


class DoesNotPack(Exception):
    """The model needs something that packed attention does not offer."""


def attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    layout: Layout,
    scale: float | None,
    window: int | None = None,
    dropout: float = 0.0,
) -> Tensor:
    """All tensors are (tokens, heads, size). A query sees `window` keys, its own included."""
    if window is not None and window >= max(layout.key_lengths):
        window = None
    size = query.shape[-1]
    if not dropout and size == value.shape[-1]:
        if _has_flash(query.device) and query.element_size() == 2 and size <= 256 and size % 8 == 0:
            return _Flash.apply(query, key, value, layout, scale, window)
        if query.is_cpu and window is None:
            return _FlashOnCpu.apply(query, key, value, layout, scale)
    return _each_span(query, key, value, layout, scale, window, dropout)


def packed_attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    sliding_window: int | None = None,
    layout: Layout | None = None,
    windows_seen: list[int | None] | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    """`attend`, in the form that transformers' `AttentionInterface` calls."""
    extras = [attention_mask, *(others.get(name) for name in ("softcap", "s_aux", "position_bias"))]
    if layout is None or any(extra is not None for extra in extras):
        raise DoesNotPack("its attention needs more than a causal mask")
    if windows_seen is not None:
        windows_seen.append(sliding_window)
    query, key, value = (x.squeeze(0).transpose(0, 1) for x in (query, key, value))
    return attend(query, key, value, layout, scaling, sliding_window, dropout).unsqueeze(0), None


@cache
def _has_flash(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.get_device_capability(device)[0] >= 8


def _gathered(x: Tensor, layout: Layout) -> Tensor:
    return x if layout.key_slots is None else x.index_select(0, layout.key_slots)


def _heads_first(x: Tensor) -> Tensor:
    return x.transpose(0, 1).unsqueeze(0)


def _tokens_first(x: Tensor) -> Tensor:
    return x.squeeze(0).transpose(0, 1)


class _Flash(torch.autograd.Function):
    """One variable-length kernel. Shared keys are gathered for it twice, and never kept."""

    @staticmethod
    def forward(
        ctx: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        layout: Layout,
        scale: float | None,
        window: int | None,
    ) -> Tensor:
        ctx.layout = layout
        ctx.spans = (layout.query_starts, layout.key_starts)
        ctx.spans += (max(layout.query_lengths), max(layout.key_lengths), 0.0, True)
        ctx.options = {"scale": scale}
        if window is not None:
            ctx.options |= {"window_size_left": window - 1, "window_size_right": 0}
        # Where keys outnumber queries, this kernel aligns the causal mask at their ends.
        keys, values = _gathered(key, layout), _gathered(value, layout)
        result, sums, *ctx.random, _ = aten._flash_attention_forward(
            query, keys, values, *ctx.spans, False, **ctx.options
        )
        ctx.save_for_backward(query, key, value, result, sums)
        return result

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value, result, sums = ctx.saved_tensors
        slots = ctx.layout.key_slots
        inputs = (query, _gathered(key, ctx.layout), _gathered(value, ctx.layout))
        grad_query, *grads = aten._flash_attention_backward(
            grad.contiguous(), *inputs, result, sums, *ctx.spans, *ctx.random, **ctx.options
        )
        del inputs
        if slots is not None:
            grads = [kernels.sum_by_slot(rows, slots.unsqueeze(1), key) for rows in grads]
        return grad_query, *grads, None, None, None


class _FlashOnCpu(torch.autograd.Function):
    """Each span attends to itself causally and to its prefix with no mask. The two are merged."""

    @staticmethod
    def forward(
        ctx: Any, query: Tensor, key: Tensor, value: Tensor, layout: Layout, scale: float | None
    ) -> Tensor:
        result = torch.empty(query.shape, dtype=query.dtype)
        sums = torch.full(query.shape[:2], -torch.inf)
        for queries, keys, causal in layout.blocks:
            inputs = map(_heads_first, (query[queries], key[keys], value[keys]))
            part, part_sums = map(
                _tokens_first,
                aten._scaled_dot_product_flash_attention_for_cpu(*inputs, 0.0, causal, scale=scale),
            )
            if causal:  # a span's own block comes before any other that holds its queries
                result[queries], sums[queries] = part, part_sums
            else:
                share = torch.sigmoid(part_sums - sums[queries]).unsqueeze(-1)
                result[queries].lerp_(part, share.to(part.dtype))
                sums[queries] = torch.logaddexp(sums[queries], part_sums)
        ctx.layout, ctx.scale = layout, scale
        ctx.save_for_backward(query, key, value, result, sums)
        return result

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value, result, sums = ctx.saved_tensors
        totals = [torch.zeros(x.shape) for x in (query, key, value)]
        for queries, keys, causal in ctx.layout.blocks:
            by_query = [x[queries] for x in (grad, query, result, sums)]
            inputs = map(_heads_first, (*by_query[:2], key[keys], value[keys], *by_query[2:]))
            parts = aten._scaled_dot_product_flash_attention_for_cpu_backward(
                *inputs, 0.0, causal, scale=ctx.scale
            )
            for total, rows, part in zip(totals, (queries, keys, keys), parts, strict=True):
                total[rows].add_(_tokens_first(part))
        return *(total.to(query.dtype) for total in totals), None, None


def _each_span(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    layout: Layout,
    scale: float | None,
    window: int | None,
    dropout: float,
) -> Tensor:
    """For dropout, windows on a CPU, and GPUs or dtypes that flash attention does not serve."""
    repeats = query.shape[1] // key.shape[1]
    keys, values = (
        _gathered(x, layout).repeat_interleave(repeats, 1).split(layout.key_lengths)
        for x in (key, value)
    )
    results = []
    for span in zip(query.split(layout.query_lengths), keys, values, strict=True):
        queries, length = len(span[0]), len(span[1])
        mask = None
        if queries < length or window is not None:
            mask = query.new_ones(queries, length, dtype=torch.bool).tril(length - queries)
            mask = mask.triu(length - queries - (window or length) + 1)
        q, k, v = map(_heads_first, span)
        result = F.scaled_dot_product_attention(
            q, k, v, mask, dropout, is_causal=mask is None, scale=scale
        )
        results.append(_tokens_first(result))
    return torch.cat(results)
