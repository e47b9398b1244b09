"""Causal attention over a packed prefix tree, in which no example sees another."""

from dataclasses import replace
from functools import cache
from typing import Any, Protocol

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from launcher.plan.path import LARGEST_FLASH_HEAD
from launcher.train.layers import kernels
from launcher.train.layers.chain import Saved, Tensors, run
from launcher.train.layers.compiler import if_it_compiles
from launcher.train.layers.flash_cpu import Rectangles, WholeMask, heads_first, tokens_first
from launcher.train.layers.packing import Current, DoesNotPack, Layout, Spans, sees, send, spans_of
from launcher.train.layers.tiles import Rule, Tiles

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
    size, value_size = query.shape[-1], value.shape[-1]
    if not rule.dropout and value_size <= size and flash_serves(query.device, query.dtype, size):
        if not rule.cap and value_size < size:
            padded = F.pad(value, (0, size - value_size))
            return attend(query, key, padded, layout, rule, sinks)[..., :value_size]
        if rule.cap and sinks is None and size >= 16:
            result = if_it_compiles(_capped_on_gpu, query, key, value, layout, rule)
            if result is not None:
                return result
    return run(Attend(layout, rule, sinks), query, key, value).unflatten(1, (-1, value_size))


class Kernel(Protocol):
    def forward(self, heads: Tensors, sinks: Any, saved: Saved) -> Tensor: ...

    def backward(self, grad: Tensor, sinks: Any, saved: Saved) -> Tensors:
        """The gradients of the three `heads`, and that of `sinks` if they are trained."""


class Attend:
    """The step from queries, keys and values to (tokens, heads * size), by the fastest kernel."""

    def __init__(self, layout: Layout, rule: Rule, sinks: Tensor | None) -> None:
        if rule.window is not None and rule.window >= layout.longest:
            rule = replace(rule, window=None)
        self.layout, self.rule, self.sinks = layout, rule, sinks
        self.trained = () if sinks is None else (sinks,)

    def forward(self, heads: Tensors, saved: Saved) -> Tensor:
        self.shape = len(heads[0]), -1, heads[2].shape[-1]
        if kernels.widens(heads[0]):
            return self.forward([x.float() for x in heads], saved).to(heads[0].dtype)
        self.kernel = self._kernel(heads[0])
        return self.kernel.forward(heads, self.sinks, saved).flatten(1)

    def backward(self, grad: Tensor, saved: Saved, needs_grad: bool) -> Tensors:
        if kernels.widens(grad):
            grads, *grad_sinks = self.backward(grad.float(), saved, needs_grad)
            return [x.to(grad.dtype) for x in grads], *grad_sinks
        grads = self.kernel.backward(grad.reshape(self.shape), self.sinks, saved)
        return grads[: 1 + len(self.trained)]

    def _kernel(self, query: Tensor) -> Kernel:
        layout, rule, size = self.layout, self.rule, query.shape[-1]
        plain = not (rule.cap or rule.dropout) and self.shape[-1] == size
        if plain and flash_serves(query.device, query.dtype, size):
            return Flash(layout.table(spans_of), rule)
        if layout.capacity:
            raise RuntimeError("this model's attention has no kernel with fixed shapes")
        if plain and query.is_cpu and rule.window is None and self.sinks is None:
            if len(query) * query.numel() <= SMALL_BATCH:
                return WholeMask(layout, rule.scale)
            # Tiles are faster in bf16, and on short sequences, where they take far fewer calls.
            if query.dtype == torch.float32 and layout.longest > SHORT:
                return Rectangles(layout, rule.scale)
        return Tiles(layout, rule)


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


@cache
def flash_serves(device: torch.device, dtype: torch.dtype, head_size: int) -> bool:
    if device.type != "cuda" or torch.cuda.get_device_capability(device)[0] < 8:
        return False
    return dtype.itemsize == 2 and head_size <= LARGEST_FLASH_HEAD and head_size % 8 == 0


def _gathered(x: Tensor, spans: Spans) -> Tensor:
    return x if spans.key_slots is None else x.index_select(0, spans.key_slots)


class Flash:
    """One variable-length kernel. Shared keys are gathered for it twice, and never kept."""

    def __init__(self, spans: Spans, rule: Rule) -> None:
        self.spans = spans
        starts = spans.query_starts, spans.key_starts
        self.sizes = (*starts, spans.most_queries, spans.most_keys, 0.0, True)
        self.options = {"scale": rule.scale}
        if rule.window is not None:
            self.options |= {"window_size_left": rule.window - 1, "window_size_right": 0}

    def forward(self, heads: Tensors, sinks: Tensor | None, saved: Saved) -> Tensor:
        query, key, value = heads
        # Where keys outnumber queries, this kernel aligns the causal mask at their ends.
        keys, values = _gathered(key, self.spans), _gathered(value, self.spans)
        result, totals, *self.random, _ = aten._flash_attention_forward(
            query, keys, values, *self.sizes, False, **self.options
        )
        if sinks is not None:  # with these two changed, the stock backward kernel is exact
            result *= torch.sigmoid(totals - sinks[:, None]).t().unsqueeze(-1)
            totals = torch.logaddexp(totals, sinks[:, None].float())
        saved.append((query, key, value, result, totals))
        return result

    def backward(self, grad: Tensor, sinks: Tensor | None, saved: Saved) -> Tensors:
        query, key, value, result, totals = saved.pop()
        spans = self.spans
        inputs = (query, _gathered(key, spans), _gathered(value, spans))
        grad_query, *grads = aten._flash_attention_backward(
            grad.contiguous(), *inputs, result, totals, *self.sizes, *self.random, **self.options
        )
        del inputs
        if spans.key_slots is not None:
            slots, used = spans.key_slots.unsqueeze(1), spans.key_starts[-1]
            grads = [kernels.sum_by_slot(rows, slots, used, key) for rows in grads]
        grad_sinks = None
        if sinks is not None and sinks.requires_grad:
            along = (grad.float() * result).sum(-1).t()
            grad_sinks = -(along * (sinks[:, None] - totals).exp()).sum(1).to(sinks.dtype)
        return (grad_query, *grads), grad_sinks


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
    padded = (heads_first(F.pad(x, (0, 0, 0, 0, 0, padding))) for x in (query, key, value))
    return tokens_first(_flex(rule.scale, rule.cap)(*padded, mask))[: len(query)]


@cache
def _flex(scale: float, cap: float) -> Any:
    from torch.nn.attention.flex_attention import flex_attention

    def capped(score: Tensor, *_: Tensor) -> Tensor:
        return cap * torch.tanh(score / cap)

    def flex(query: Tensor, key: Tensor, value: Tensor, mask: Any) -> Any:
        return flex_attention(query, key, value, capped, mask, scale, enable_gqa=True)

    return torch.compile(flex, fullgraph=True)
