"""Causal attention over a packed prefix tree, in which no example sees another."""

from dataclasses import replace
from functools import cache
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from launcher.plan.path import LARGEST_FLASH_HEAD
from launcher.train.layers import kernels
from launcher.train.layers.compiler import if_it_compiles
from launcher.train.layers.flash_cpu import FlashOnCpu, heads_first, tokens_first
from launcher.train.layers.packing import Current, DoesNotPack, Layout, Spans, sees, send
from launcher.train.layers.tiles import Rule, attend_by_tiles

NAME = "launch_packed"
SHORT = 128  # tokens
# Multiplications for all scores. Up to here, skipping the masked ones costs more than it saves.
SMALL_BATCH = 2**22
# Models hand these to every attention function, and only caches and padding-free kernels read them.
IGNORED_TENSORS = ("position_ids", "cache_position")
# These operators return the log-sum-exp and take it back, which the public calls do not.
aten = torch.ops.aten


def attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    layout: Layout,
    rule: Rule,
    sinks: Tensor | None = None,
) -> Tensor:
    """All tensors are (tokens, heads, size). `sinks` holds one more score for each head."""
    if kernels.widens(query):
        return attend(query.float(), key.float(), value.float(), layout, rule, sinks).to(
            query.dtype
        )
    if rule.window is not None and rule.window >= layout.longest:
        rule = replace(rule, window=None)
    size, value_size = query.shape[-1], value.shape[-1]
    if not rule.dropout and value_size <= size and flash_serves(query.device, query.dtype, size):
        if not rule.cap and value_size < size:
            padded = F.pad(value, (0, size - value_size))
            return _Flash.apply(query, key, padded, sinks, layout.spans, rule)[..., :value_size]
        if not rule.cap:
            return _Flash.apply(query, key, value, sinks, layout.spans, rule)
        if sinks is None and size >= 16:
            result = if_it_compiles(_capped_on_gpu, query, key, value, layout, rule)
            if result is not None:
                return result
    plain = rule == Rule(rule.scale) and sinks is None and value_size == size
    if plain and query.is_cpu and len(query) * query.numel() <= SMALL_BATCH:
        return _masked(query, key, value, layout, rule.scale)
    # Tiles are faster in bf16, and on short sequences, where they take far fewer calls.
    if plain and query.is_cpu and query.dtype == torch.float32 and layout.longest > SHORT:
        return FlashOnCpu.apply(query, key, value, layout, rule.scale)
    return attend_by_tiles(query, key, value, sinks, layout, rule)


def packed_attention(
    current: Current,
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None = None,
    dropout: float = 0.0,
    scaling: float | None = None,
    sliding_window: int | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    """`attend`, in the form that transformers' `AttentionInterface` calls."""
    unknown = (x for name, x in others.items() if name not in IGNORED_TENSORS)
    plain = len(query) == 1 and query.shape[2] == key.shape[2] == current.layout.tokens
    if not plain or any(isinstance(x, Tensor) for x in (attention_mask, *unknown)):
        raise DoesNotPack("its attention needs more than a causal mask")
    if current.windows is not None:
        current.windows.append(sliding_window)
    query, key, value = map(tokens_first, (query, key, value))
    rule = Rule(scaling or query.shape[-1] ** -0.5, sliding_window, softcap, dropout)
    return attend(query, key, value, current.layout, rule, s_aux).unsqueeze(0), None


def _masked(query: Tensor, key: Tensor, value: Tensor, layout: Layout, scale: float) -> Tensor:
    """The whole batch in one call of torch's attention."""

    def tree_mask() -> Tensor:
        slots = torch.arange(len(query))
        ends, positions = map(torch.from_numpy, (layout.ends, layout.positions))
        seen = sees(slots[:, None], slots, ends, positions, None)
        return torch.where(seen, 0.0, -torch.inf).to(query.dtype)

    mask = layout.once((_masked, query.dtype), tree_mask)
    query, key, value = map(heads_first, (query, key, value))
    mixed = F.scaled_dot_product_attention(query, key, value, mask, scale=scale, enable_gqa=True)
    return tokens_first(mixed)


@cache
def flash_serves(device: torch.device, dtype: torch.dtype, head_size: int) -> bool:
    if device.type != "cuda" or torch.cuda.get_device_capability(device)[0] < 8:
        return False
    return dtype.itemsize == 2 and head_size <= LARGEST_FLASH_HEAD and head_size % 8 == 0


def _gathered(x: Tensor, spans: Spans) -> Tensor:
    return x if spans.key_slots is None else x.index_select(0, spans.key_slots)


class _Flash(torch.autograd.Function):
    """One variable-length kernel. Shared keys are gathered for it twice, and never kept."""

    @staticmethod
    def forward(
        ctx: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        sinks: Tensor | None,
        spans: Spans,
        rule: Rule,
    ) -> Tensor:
        ctx.spans = spans
        ctx.sizes = (spans.query_starts, spans.key_starts, spans.most_queries, spans.most_keys)
        ctx.sizes += (0.0, True)
        ctx.options = {"scale": rule.scale}
        if rule.window is not None:
            ctx.options |= {"window_size_left": rule.window - 1, "window_size_right": 0}
        # Where keys outnumber queries, this kernel aligns the causal mask at their ends.
        keys, values = _gathered(key, spans), _gathered(value, spans)
        result, totals, *ctx.random, _ = aten._flash_attention_forward(
            query, keys, values, *ctx.sizes, False, **ctx.options
        )
        if sinks is not None:  # with these two changed, the stock backward kernel is exact
            result *= torch.sigmoid(totals - sinks[:, None]).t().unsqueeze(-1)
            totals = torch.logaddexp(totals, sinks[:, None].float())
        ctx.save_for_backward(query, key, value, sinks, result, totals)
        return result

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value, sinks, result, totals = ctx.saved_tensors
        spans = ctx.spans
        inputs = (query, _gathered(key, spans), _gathered(value, spans))
        grad_query, *grads = aten._flash_attention_backward(
            grad.contiguous(), *inputs, result, totals, *ctx.sizes, *ctx.random, **ctx.options
        )
        del inputs
        if spans.key_slots is not None:
            slots, used = spans.key_slots.unsqueeze(1), spans.key_starts[-1]
            grads = [kernels.sum_by_slot(rows, slots, used, key) for rows in grads]
        grad_sinks = None
        if ctx.needs_input_grad[3]:
            along = (grad.float() * result).sum(-1).t()
            grad_sinks = -(along * (sinks[:, None] - totals).exp()).sum(1).to(sinks.dtype)
        return grad_query, *grads, grad_sinks, None, None


def _capped_on_gpu(query: Tensor, key: Tensor, value: Tensor, layout: Layout, rule: Rule) -> Tensor:
    """torch's build of flash attention takes no soft cap, and FlexAttention does."""
    from torch.nn.attention.flex_attention import create_block_mask

    padding = -len(query) % 128

    def tree_mask() -> Any:
        ends, positions = (
            send(np.pad(x, (0, padding)), query.device) for x in (layout.ends, layout.positions)
        )
        window = torch.full((), rule.window or layout.longest, device=query.device)

        def mask(_: Tensor, __: Tensor, at: Tensor, to: Tensor) -> Tensor:
            return sees(at, to, ends, positions, window)

        return create_block_mask(mask, None, None, len(ends), len(ends), query.device)

    mask = layout.once(("flex", rule.window), tree_mask)
    padded = (F.pad(x, (0, 0, 0, 0, 0, padding)).transpose(0, 1)[None] for x in (query, key, value))
    return _flex(rule.scale, rule.cap)(*padded, mask)[0].transpose(0, 1)[: len(query)]


@cache
def _flex(scale: float, cap: float) -> Any:
    from torch.nn.attention.flex_attention import flex_attention

    def capped(score: Tensor, *_: Tensor) -> Tensor:
        return cap * torch.tanh(score / cap)

    def run(query: Tensor, key: Tensor, value: Tensor, mask: Any) -> Any:
        return flex_attention(query, key, value, capped, mask, scale, enable_gqa=True)

    return torch.compile(run, fullgraph=True)
