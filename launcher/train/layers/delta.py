"""Qwen3.5's linear attention, the gated delta rule, on a prefix tree.

Sequences are cut into chunks at fixed positions, and a chunk that lies wholly in a shared prefix
exists once. Work within chunks is one batch. The recurrent state then passes from each chunk to
those that follow it, one depth at a time.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from launcher.train.layers import kernels
from launcher.train.layers.chain import run
from launcher.train.layers.compiler import fused
from launcher.train.layers.packing import Current, Layout, send
from launcher.train.layers.projection import Projection

CHUNK = 64


@dataclass(frozen=True)
class Chunks:
    """Ordered by depth, and within a depth those that pass a state on come first."""

    slots: Tensor  # (chunks, CHUNK). Padding repeats the last token, and nothing reads its result
    places: Tensor  # where each slot first occurs in the flattened `slots`
    counts: list[int]  # chunks at each depth
    parents: list[Tensor]  # for each depth but the first, each chunk's index in the depth before
    passing: list[int]  # at each depth, how many chunks have a successor


def _chunks(layout: Layout) -> Chunks:
    # A chunk is named by its last slot.
    levels: list[dict[int, tuple[int, np.ndarray]]] = [{} for _ in range(0, layout.longest, CHUNK)]
    for path in layout.paths:
        for depth, first in enumerate(range(0, len(path), CHUNK)):
            own = path[first : first + CHUNK]
            levels[depth][int(own[-1])] = (int(path[first - 1]), own)
    slots, parents, passing = [], [], []
    before: dict[int, int] = {}
    for level, following in zip(levels, [*levels[1:], {}], strict=True):
        continued = {parent for parent, _ in following.values()}
        names = sorted(level, key=lambda name: name not in continued)
        slots += [np.pad(level[x][1], (0, CHUNK - len(level[x][1])), "edge") for x in names]
        if before:
            parents.append(send(np.array([before[level[x][0]] for x in names]), layout.device))
        passing.append(len(continued))
        before = {name: number for number, name in enumerate(names)}
    stacked = np.stack(slots)
    places = send(np.unique(stacked, return_index=True)[1], layout.device)
    return Chunks(send(stacked, layout.device), places, list(map(len, levels)), parents, passing)


def _earlier_slots(layout: Layout, count: int) -> Tensor:
    """(tokens, count): each token's last `count` slots, oldest first. -1 is before the start."""
    table = np.empty((layout.tokens, count), np.int64)
    for path in layout.paths:
        padded = np.pad(path, (count - 1, 0), constant_values=-1)
        table[path] = np.lib.stride_tricks.sliding_window_view(padded, count)
    return send(table, layout.device)


@fused
def _convolved(x: Tensor, earlier: Tensor, taps: Tensor) -> Tensor:
    """A causal depthwise convolution along the tree, then SiLU. `taps` is (1, count, channels)."""
    total = x * taps[0, -1]
    for tap in range(earlier.shape[1] - 1):
        slots = earlier[:, tap]
        rows = x.index_select(0, slots.clamp(min=0)) * (slots >= 0)[:, None]
        total = torch.addcmul(total, rows, taps[0, tap])
    return F.silu(total)


@fused
def _unit(x: Tensor, scale: float) -> Tensor:
    wide = x.float()
    return (wide * (scale * torch.rsqrt(wide.square().sum(-1, keepdim=True) + 1e-6))).to(x.dtype)


@fused
def _gated_norm(x: Tensor, gates: Tensor, scale: Tensor, eps: float, sigmoid: bool) -> Tensor:
    wide = x.float()
    unit = wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + eps)
    return unit.to(x.dtype) * scale * (torch.sigmoid(gates) if sigmoid else F.silu(gates))


@fused
def _within_chunks(keys: Tensor, queries: Tensor, decay: Tensor, beta: Tensor) -> Any:
    """From key-key and query-key products: the system to solve, and the attention weights."""
    causal = torch.ones(CHUNK, CHUNK, dtype=torch.bool, device=keys.device).tril()
    fading = torch.where(causal, decay - decay.mT, -torch.inf).exp()
    return keys * fading * beta, (queries * fading).to(queries.dtype)


def delta_rule(
    query: Tensor, key: Tensor, value: Tensor, decay: Tensor, beta: Tensor, layout: Layout
) -> Tensor:
    """Each is (tokens, heads, size). `decay`, a logarithm, and `beta` are fp32, with size 1.

    As in the field's kernels, products run in the inputs' dtype, and the triangular solve and the
    state in fp32.
    """
    if kernels.widens(value):
        wide = delta_rule(query.float(), key.float(), value.float(), decay, beta, layout)
        return wide.to(value.dtype)
    chunks = layout.once(Chunks, lambda: _chunks(layout))
    heads, dtype = value.shape[1], value.dtype

    def chunked(x: Tensor) -> Tensor:
        """(chunks, heads, CHUNK, size). Several value heads may share a key head."""
        own = torch.arange(heads, device=x.device) // (heads // x.shape[1])
        rows = chunks.slots[:, None] * x.shape[1] + own[:, None]
        return x.flatten(0, 1).index_select(0, rows.flatten()).unflatten(0, rows.shape)

    query, key, value, decay, beta = map(chunked, (query, key, value, decay, beta))
    decay = decay.cumsum(2)
    system, attention = _within_chunks(key @ key.mT, query @ key.mT, decay, beta)
    betas = torch.diag_embed(beta.squeeze(-1))
    solved = torch.linalg.solve_triangular(system, betas, upper=False, unitriangular=True).to(dtype)
    from_start, to_end = decay.exp().to(dtype), (decay[:, :, -1:] - decay).exp().to(dtype)

    tensors = (query, key, value, solved, attention, from_start, to_end, decay[:, :, -1:].exp())
    levels = zip(*(x.split(chunks.counts) for x in tensors), strict=True)
    outputs, state = [], None
    for depth, (q, k, v, solve, attend, faded, remaining, whole) in enumerate(levels):
        if state is None:
            written = solve @ v
            outputs.append(attend @ written)
        else:
            state = state.index_select(0, chunks.parents[depth - 1])
            narrow = state.to(dtype)
            written = solve @ torch.addcmul(v, k @ narrow, faded, value=-1)
            outputs.append(torch.addcmul(attend @ written, q @ narrow, faded))
        if count := chunks.passing[depth]:
            added = (k[:count] * remaining[:count]).mT @ written[:count]
            state = added.float() if state is None else added + state[:count] * whole[:count]
    rows = (chunks.places // CHUNK * heads)[:, None] + torch.arange(heads, device=value.device)
    rows = rows * CHUNK + (chunks.places % CHUNK)[:, None]
    return torch.cat(outputs).flatten(0, 2).index_select(0, rows.flatten()).unflatten(0, rows.shape)


class DeltaNet:
    """The forward of a `GatedDeltaNet` module."""

    def __init__(self, module: Any, current: Current) -> None:
        self.module, self.current = module, current
        self.wide = Projection(module.in_proj_qkv, module.in_proj_z)
        self.per_head = Projection(module.in_proj_b, module.in_proj_a)
        self.out = Projection(module.out_proj)
        self.projections = self.wide, self.per_head, self.out

    def __call__(self, hidden_states: Tensor, *_: Any, **__: Any) -> Tensor:
        module, layout, x = self.module, self.current.layout, hidden_states.squeeze(0)
        mixed, gates = run(self.wide, x).split(self.wide.widths, 1)
        beta, rate = run(self.per_head, x).float().chunk(2, 1)
        decay = -module.A_log.float().exp() * F.softplus(rate + module.dt_bias)

        taps = module.conv1d.weight.permute(1, 2, 0).contiguous()
        earlier = layout.once(
            ("earlier", taps.shape[1]), lambda: _earlier_slots(layout, len(taps[0]))
        )
        widths = [module.key_dim, module.key_dim, module.value_dim]
        query, key, value = _convolved(mixed, earlier, taps).split(widths, 1)
        query = _unit(query.unflatten(1, (-1, module.head_k_dim)), module.head_k_dim**-0.5)
        key = _unit(key.unflatten(1, (-1, module.head_k_dim)), 1.0)
        value = value.unflatten(1, (-1, module.head_v_dim))
        result = delta_rule(query, key, value, decay[..., None], beta.sigmoid()[..., None], layout)

        norm = module.norm
        sigmoid = getattr(norm, "activation", "silu") == "sigmoid"
        gates = gates.view(result.shape)
        result = _gated_norm(result, gates, norm.weight, norm.variance_epsilon, sigmoid)
        return run(self.out, result.flatten(1)).unsqueeze(0)
