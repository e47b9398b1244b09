"""Qwen3.5's linear attention, the gated delta rule, on a prefix tree.

Work within chunks is one batch. The recurrent state then passes from each chunk to its children.
As in the field's kernels, products run in the inputs' dtype, and the triangular solve and the
state in fp32.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from launcher.train.layers import kernels
from launcher.train.layers.chain import run
from launcher.train.layers.chunks import CHUNK, ByDepth, DepthFirst, by_depth, depth_first
from launcher.train.layers.compiler import fused, has_compiler
from launcher.train.layers.packing import Current
from launcher.train.layers.projection import Projection


def has_kernel(x: Tensor) -> bool:
    """Whether the recurrence runs as one Triton kernel."""
    return x.is_cuda and x.dtype.itemsize == 2 and has_compiler()


def _rows(x: Tensor, indices: Tensor) -> Tensor:
    # The compiler fuses the backward pass's scattered sum only in fp32, and casts cost it nothing.
    wide = x.float() if torch.compiler.is_compiling() else x
    return wide.index_select(0, indices.flatten()).unflatten(0, indices.shape).to(x.dtype)


def _unit(x: Tensor, scale: float) -> Tensor:
    wide = x.float()
    return (wide * (scale * torch.rsqrt(wide.square().sum(-1, keepdim=True) + 1e-6))).to(x.dtype)


@fused
def _heads(x: Tensor, slots: Tensor, taps: Tensor, key_heads: int, size: int, heads: int) -> Any:
    """A causal depthwise convolution and SiLU, then three of (chunks, heads, CHUNK, size).

    `taps` is (1, count, channels). Several value heads may share a key head.
    """
    rows = _rows(x, slots.clamp(min=0)) * (slots >= 0)[..., None]
    total = rows[:, :CHUNK] * taps[0, 0]
    for tap in range(1, taps.shape[1]):
        total = torch.addcmul(total, rows[:, tap : tap + CHUNK], taps[0, tap])
    width = key_heads * size
    query, key, value = F.silu(total).split([width, width, x.shape[1] - 2 * width], 2)
    query, key = (
        _unit(part.unflatten(2, (key_heads, 1, size)), scale)
        .expand(-1, -1, -1, heads // key_heads, -1)
        .permute(0, 2, 3, 1, 4)
        .contiguous()
        .flatten(1, 2)
        for part, scale in ((query, size**-0.5), (key, 1.0))
    )
    return query, key, value.unflatten(2, (heads, -1)).transpose(1, 2).contiguous()


@fused
def _rates(x: Tensor, slots: Tensor, log_rate: Tensor, bias: Tensor) -> tuple[Tensor, Tensor]:
    """The logarithm of the decay since a chunk's start, and beta, as (chunks, heads, CHUNK, 1)."""
    beta, rate = _rows(x.float(), slots[:, -CHUNK:]).chunk(2, 2)
    decay = (-log_rate.float().exp() * F.softplus(rate + bias)).mT.cumsum(2)
    return decay[..., None], beta.sigmoid().mT.contiguous()[..., None]


@fused
def _within_chunks(query: Tensor, key: Tensor, decay: Tensor, beta: Tensor) -> Any:
    """The solved system, the attention weights, and the decay before, after and through a token."""
    causal = torch.ones(CHUNK, CHUNK, dtype=torch.bool, device=key.device).tril()
    fading = torch.where(causal, decay - decay.mT, -torch.inf).exp()
    system, betas = (key @ key.mT) * fading * beta, torch.diag_embed(beta.squeeze(-1))
    solved = torch.linalg.solve_triangular(system, betas, upper=False, unitriangular=True)
    last = decay[:, :, -1:]
    results = solved, (query @ key.mT) * fading, decay.exp(), (last - decay).exp()
    return *(x.to(key.dtype) for x in results), last.exp()


def _recurrence(chunks: ByDepth, *tensors: Tensor) -> Tensor:
    """One depth at a time."""
    levels = zip(*(x.split(chunks.counts) for x in tensors), strict=True)
    outputs, state = [], None
    for depth, (q, k, v, solve, attend, faded, remaining, whole) in enumerate(levels):
        if state is None:
            written = solve @ v
            outputs.append(attend @ written)
        else:
            state = state.index_select(0, chunks.parents[depth - 1])
            narrow = state.to(q.dtype)
            written = solve @ torch.addcmul(v, k @ narrow, faded, value=-1)
            outputs.append(torch.addcmul(attend @ written, q @ narrow, faded))
        if count := chunks.passing[depth]:
            added = (k[:count] * remaining[:count]).mT @ written[:count]
            state = added.float() if state is None else added + state[:count] * whole[:count]
    return torch.cat(outputs)


def delta_rule(chunks: ByDepth | DepthFirst, *inputs: Tensor) -> Tensor:
    """From the queries, keys, values, decay and beta of each chunk to its result."""
    query, key, value, decay, beta = inputs
    if kernels.widens(value):
        return delta_rule(chunks, *(x.float() for x in inputs)).to(value.dtype)
    tensors = query, key, value, *_within_chunks(query, key, decay, beta)
    if isinstance(chunks, ByDepth):
        return _recurrence(chunks, *tensors)
    from launcher.train.layers.delta_gpu import recurrence

    return recurrence(chunks, *tensors)


@fused
def _gated_norm(
    chunked: Tensor, places: Tensor, gates: Tensor, scale: Tensor, eps: float, sigmoid: bool
) -> Tensor:
    """Back to (tokens, heads * size). `places` is a column."""
    heads = torch.arange(chunked.shape[1], device=chunked.device)
    x = _rows(
        chunked.flatten(0, 2), (places // CHUNK * len(heads) + heads) * CHUNK + places % CHUNK
    )
    wide, gates = x.float(), gates.view(x.shape)
    unit = wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + eps)
    return (unit.to(x.dtype) * scale * (gates.sigmoid() if sigmoid else F.silu(gates))).flatten(1)


class DeltaNet:
    """The forward of a `GatedDeltaNet` module."""

    def __init__(self, module: Any, current: Current) -> None:
        self.module, self.current = module, current
        self.wide = Projection(module.in_proj_qkv, module.in_proj_z)
        self.per_head = Projection(module.in_proj_b, module.in_proj_a)
        self.out = Projection(module.out_proj)
        self.projections = self.wide, self.per_head, self.out

    def __call__(self, hidden_states: Tensor, *_: Any, **__: Any) -> Tensor:
        module, x = self.module, hidden_states.squeeze(0)
        taps = module.conv1d.weight.permute(1, 2, 0).contiguous()
        order: Any = depth_first if has_kernel(x) else by_depth
        chunks = self.current.layout.table(order, taps.shape[1] - 1)

        mixed, gates = run(self.wide, x).split(self.wide.widths, 1)
        sizes = module.num_k_heads, module.head_k_dim, module.num_v_heads
        heads = _heads(mixed, chunks.slots, taps, *sizes)
        rates = _rates(run(self.per_head, x), chunks.slots, module.A_log, module.dt_bias)
        result = delta_rule(chunks, *heads, *rates)

        norm = module.norm
        options = norm.variance_epsilon, getattr(norm, "activation", "silu") == "sigmoid"
        result = _gated_norm(result, chunks.places[:, None], gates, norm.weight, *options)
        return run(self.out, result).unsqueeze(0)
