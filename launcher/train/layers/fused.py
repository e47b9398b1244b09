"""Attention and MLP blocks with the stock modules' weights, and less work and memory.

Each stands in for one module's forward. The family's own layer still connects them, so residual
scales, extra norms and experts need nothing here.
"""

from typing import Any

import torch
from torch import Tensor

from launcher.model.traits import Blocks
from launcher.train.layers import kernels
from launcher.train.layers.attention import attend
from launcher.train.layers.packing import Current
from launcher.train.layers.projection import Gate, Norm, Projection
from launcher.train.layers.tiles import Rule


class Linear:
    """One linear layer with its adapter, on an input of any shape."""

    def __init__(self, module: Any) -> None:
        self.projections = (Projection(module),)

    def __call__(self, x: Tensor) -> Tensor:
        return self.projections[0](x.reshape(-1, x.shape[-1])).unflatten(0, x.shape[:-1])


class Mlp:
    """A gated MLP, after `norm`. In the last layer it skips the tokens that predict no target."""

    def __init__(
        self, linears: list[Any], gelu: bool, norm: Norm | None, last: Current | None
    ) -> None:
        self.up = Projection(*linears[:-1], prelude=norm)
        self.down = Projection(linears[-1], prelude=Gate(gelu))
        self.projections, self.last = (self.up, self.down), last

    def __call__(self, hidden_states: Tensor) -> Tensor:
        x = hidden_states.flatten(0, -2)
        slots = self.last.layout.predicting if self.last else None
        if slots is None:
            return self.down(self.up(x)).view_as(hidden_states)
        result = self.down(self.up(x.index_select(0, slots)))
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
        self.norms = [x and Norm(x, blocks.norm_offset) for x in norms]
        window = getattr(config, "sliding_window", None) if blocks.window_in_config else None
        self.rule = Rule(
            module.scaling,
            getattr(module, "sliding_window", window),
            getattr(module, "attn_logit_softcapping", None),
        )
        self.rotates = getattr(module, "use_rope", True)
        self.sinks = getattr(module, "sinks", None)

    def __call__(
        self,
        hidden_states: Tensor,
        position_embeddings: tuple[Tensor, Tensor],
        shared_kv_states: Any = None,
        **_: Any,
    ) -> tuple[Tensor, None]:
        module, layout = self.module, self.current.layout
        heads = self.inputs(hidden_states.squeeze(0)).unflatten(1, (-1, self.size))
        angles = self._angles(*position_embeddings) if self.rotates else None
        gates = None
        if angles and not any(self.norms) and not self.blocks.gated_query:
            query, key, value = _SplitAndRotate.apply(heads, self.heads, *angles)
        else:
            query, *others = heads.split(self.heads, 1)
            if self.blocks.gated_query:
                query, gates = query.unflatten(1, (-1, 2)).unbind(2)
            query = self._prepared(query, self.norms[0], angles)
            if others:  # without a projection of their own, the values are the keys
                key = self._prepared(others[0], self.norms[1], angles)
                value = self._prepared(others[-1], self.norms[2], None)
            else:
                key, value = shared_kv_states[module.layer_type]
        if shared_kv_states is not None and module.store_full_length_kv:
            shared_kv_states[module.layer_type] = key, value
        mixed = attend(query, key, value, layout, self.rule, self.sinks)
        if gates is not None:
            mixed = mixed * gates.sigmoid()
        return self.output(mixed.flatten(1)).unsqueeze(0), None

    @staticmethod
    def _prepared(x: Tensor, norm: Norm | None, angles: tuple[Tensor, Tensor] | None) -> Tensor:
        x = norm(x) if norm else x
        return _Rotate.apply(x, *angles) if angles else x

    def _angles(self, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
        """In the form that `kernels.rotate` takes, made once for all layers of a kind."""

        def make() -> tuple[Tensor, Tensor]:
            count = cos.shape[-1] // (2 if self.blocks.angles_listed_twice else 1)
            c, s = (x[0, :, None, :count] for x in (cos, sin))
            return torch.stack([c, c], 2), torch.stack([-s, s], 2)

        kind = getattr(self.module, "layer_type", None)
        return self.current.layout.once(("angles", kind), make)


class _Rotate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        ctx.angles = cos, sin
        return kernels.rotate(x, cos, sin, 1)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        cos, sin = ctx.angles
        return kernels.rotate(grad, cos, sin, -1), None, None


class _SplitAndRotate(torch.autograd.Function):
    """Queries and keys turn together, in one pass each way."""

    @staticmethod
    def forward(ctx: Any, heads: Tensor, counts: list[int], cos: Tensor, sin: Tensor) -> Any:
        ctx.angles = cos, sin
        return kernels.rotate_and_split(heads, cos, sin, counts[0], counts[1])

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> Any:
        return kernels.rotate_back_and_join(*grads, *ctx.angles), None, None, None
