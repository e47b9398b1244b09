"""Layers, attention and MLP blocks with the stock modules' weights, and less work and memory.

Each stands in for one module's forward. Where a layer does more than add up its two blocks, the
family's own layer connects them, so residual scales, extra norms and experts need nothing here.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from launcher.model.traits import Blocks
from launcher.train.layers.attention import Attend, attend
from launcher.train.layers.chain import Chain, Residual, Saved, Step, Tensors, Unbatched, run
from launcher.train.layers.packing import Current
from launcher.train.layers.projection import Gate, Norm, Normalise, Projection
from launcher.train.layers.rotary import Rotate, Split, SplitAndRotate
from launcher.train.layers.tiles import Rule

Angles = tuple[Tensor, Tensor]


def _on_tokens(hidden_states: Tensor, *steps: Step) -> Tensor:
    """Steps that act on each token alone, with or without a batch dimension."""
    batched = hidden_states.dim() == 3 and len(hidden_states) == 1
    return run((Unbatched if batched else Chain)(*steps), hidden_states)


@dataclass
class RmsNorm:
    norm: Norm

    def __call__(self, hidden_states: Tensor) -> Tensor:
        return _on_tokens(hidden_states, Normalise(self.norm))


class Linear:
    """One linear layer with its adapter, on an input of any shape."""

    def __init__(self, module: Any) -> None:
        self.projections = (Projection(module),)

    def __call__(self, x: Tensor) -> Tensor:
        return run(self.projections[0], x.reshape(-1, x.shape[-1])).unflatten(0, x.shape[:-1])


class Mlp:
    """A gated MLP, after `norm`. In the last layer it skips the tokens that predict no target."""

    def __init__(
        self, linears: list[Any], gelu: bool, norm: Norm | None, last: Current | None
    ) -> None:
        up = Projection(*linears[:-1], prelude=norm)
        self.projections, self.last = (up, Projection(linears[-1], prelude=Gate(gelu))), last

    def __call__(self, hidden_states: Tensor) -> Tensor:
        slots = self.last.layout.predicting if self.last else None
        if slots is None:
            return _on_tokens(hidden_states, *self.projections)
        x = hidden_states.flatten(0, -2)
        result = _on_tokens(x.index_select(0, slots), *self.projections)
        return torch.zeros_like(x).index_copy_(0, slots, result).view_as(hidden_states)


class Attention:
    """Grouped-query attention with rotary positions, after `norm`."""

    def __init__(self, module: Any, blocks: Blocks, norm: Norm | None, current: Current) -> None:
        self.module, self.blocks, self.current = module, blocks, current
        config, self.size = module.config, module.head_dim
        names = ("qkv_proj", "q_proj", "k_proj", "v_proj")
        linears = [x for name in names if (x := getattr(module, name, None)) is not None]
        self.inputs, self.output = Projection(*linears, prelude=norm), Projection(module.o_proj)
        self.projections = self.inputs, self.output
        self.heads = [width // self.size for width in self.inputs.widths]
        if hasattr(module, "qkv_proj"):
            self.heads = [config.num_attention_heads, *2 * [config.num_key_value_heads]]
        norms = (getattr(module, name, None) for name in ("q_norm", "k_norm", "v_norm"))
        self.norms = [[Normalise(Norm(x, blocks.norm_offset))] if x else [] for x in norms]
        window = getattr(config, "sliding_window", None) if blocks.window_in_config else None
        self.rule = Rule(
            module.scaling,
            getattr(module, "sliding_window", window),
            getattr(module, "attn_logit_softcapping", None),
        )
        self.rotates = getattr(module, "use_rope", True)
        self.sinks = getattr(module, "sinks", None)
        shares_keys = len(self.heads) < 3 or hasattr(module, "store_full_length_kv")
        self.is_chain = not (shares_keys or blocks.gated_query or self.rule.cap)

    def steps(self, angles: Angles) -> tuple[Step, ...]:
        """The whole block, if it `is_chain`."""
        rotate = self._rotate(*angles)
        heads: Step
        if rotate and not any(self.norms):
            heads = SplitAndRotate(self.heads, rotate[0])
        else:
            heads = Split(self.heads, self._head_steps(rotate))
        return self.inputs, heads, Attend(self.current.layout, self.rule, self.sinks), self.output

    def __call__(
        self,
        hidden_states: Tensor,
        position_embeddings: Angles,
        shared_kv_states: Any = None,
        **_: Any,
    ) -> tuple[Tensor, None]:
        if self.is_chain:
            return run(Unbatched(*self.steps(position_embeddings)), hidden_states), None
        module, steps = self.module, self._head_steps(self._rotate(*position_embeddings))
        heads = run(self.inputs, hidden_states.squeeze(0)).unflatten(1, (-1, self.size))
        query, *others = heads.split(self.heads, 1)
        gates = None
        if self.blocks.gated_query:
            query, gates = query.unflatten(1, (-1, 2)).unbind(2)
        query = run(steps[0], query)
        if others:  # without a projection of their own, the values are the keys
            key, value = run(steps[1], others[0]), run(steps[2], others[-1])
        else:
            key, value = shared_kv_states[module.layer_type]
        if shared_kv_states is not None and module.store_full_length_kv:
            shared_kv_states[module.layer_type] = key, value
        mixed = attend(query, key, value, self.current.layout, self.rule, self.sinks)
        if gates is not None:
            mixed = mixed * gates.sigmoid()
        return run(self.output, mixed.flatten(1)).unsqueeze(0), None

    def _head_steps(self, rotate: list[Rotate]) -> list[Step]:
        query, key, value = self.norms
        return [Chain(*query, *rotate), Chain(*key, *rotate), Chain(*value)]

    def _rotate(self, cos: Tensor, sin: Tensor) -> list[Rotate]:
        """The step, unless the layer has no positions. It is made once for all layers of a kind."""

        def make() -> list[Rotate]:
            count = cos.shape[-1] // (2 if self.blocks.angles_listed_twice else 1)
            c, s = (x[0, :, None, :count] for x in (cos, sin))
            return [Rotate(torch.cat([c, c], 2), torch.cat([-s, s], 2))]

        kind = getattr(self.module, "layer_type", None)
        return self.current.layout.once((Rotate, kind), make) if self.rotates else []


@dataclass
class Layer:
    """Attention and then an MLP, each added to its input, as one autograd node."""

    attention: Attention
    mlp: Mlp

    def __call__(self, hidden_states: Tensor, position_embeddings: Angles, **_: Any) -> Tensor:
        return self._run(hidden_states, position_embeddings, *self.mlp.projections)

    def recompute(self, hidden_states: Tensor, position_embeddings: Angles, **_: Any) -> Tensor:
        """Only for what it saves. That leaves out the last product, about a fifth of the work."""
        up, down = self.mlp.projections
        return self._run(hidden_states, position_embeddings, up, _SaveOnly(down))

    def _run(self, hidden_states: Tensor, angles: Angles, *mlp: Any) -> Tensor:
        blocks = Residual(*self.attention.steps(angles)), Residual(*mlp)
        return run(Unbatched(*blocks), hidden_states)


@dataclass
class _SaveOnly:
    projection: Projection

    @property
    def trained(self) -> Tensors:
        return self.projection.trained

    def forward(self, x: Tensor, saved: Saved) -> Tensor:
        self.projection.save(x, saved)
        return x.new_empty(len(x), sum(self.projection.widths))
