"""A decoder layer of the Llama family: the stock layer's weights, with less work and memory."""

from typing import Any

import torch
from torch import Tensor

from launcher.train.layers import kernels
from launcher.train.layers.attention import DoesNotPack, attend
from launcher.train.layers.packing import Layout
from launcher.train.layers.projection import Gate, Norm, Normalise, Unchanged, project

IS_GELU = {"silu": False, "swish": False, "gelu_pytorch_tanh": True, "gelu_new": True}


def fused_layer(
    layer: Any,
    hidden_states: Tensor,
    *,
    position_embeddings: tuple[Tensor, Tensor],
    layout: Layout,
    **_: Any,
) -> Tensor:
    attention, mlp, config = layer.self_attn, layer.mlp, layer.self_attn.config
    if config.hidden_act not in IS_GELU:
        raise DoesNotPack(f"its activation is {config.hidden_act}")
    hidden = hidden_states.squeeze(0)
    offset = int(config.model_type == "gemma")

    def norm(module: Any) -> Norm:
        return Norm(config.rms_norm_eps, offset, module.weight.requires_grad)

    def after_norm(module: Any, *linears: Any) -> Any:
        return project(norm(module), (hidden, module.weight), linears)

    size = attention.head_dim
    if hasattr(attention, "qkv_proj"):
        widths = [config.num_attention_heads * size, *2 * [config.num_key_value_heads * size]]
        parts = after_norm(layer.input_layernorm, attention.qkv_proj)[0].split(widths, 1)
    else:
        parts = after_norm(
            layer.input_layernorm, attention.q_proj, attention.k_proj, attention.v_proj
        )
    query, key, value = (part.unflatten(1, (-1, size)) for part in parts)
    if hasattr(attention, "q_norm"):
        query = Normalise.apply(norm(attention.q_norm), query, attention.q_norm.weight)
        key = Normalise.apply(norm(attention.k_norm), key, attention.k_norm.weight)
    # The model lists each angle twice, once for each half of a head.
    cos, sin = (x.transpose(0, 1)[..., : x.shape[-1] // 2] for x in position_embeddings)
    query, key = _Rotate.apply(query, key, cos, sin)
    window = getattr(attention, "sliding_window", _window_of_all_layers(config))
    mixed = attend(query, key, value, layout, attention.scaling, window).flatten(1)
    hidden = hidden + project(Unchanged(), (mixed,), (attention.o_proj,))[0]

    if hasattr(mlp, "gate_up_proj"):
        parts = after_norm(layer.post_attention_layernorm, mlp.gate_up_proj)[0].chunk(2, 1)
    else:
        parts = after_norm(layer.post_attention_layernorm, mlp.gate_proj, mlp.up_proj)
    hidden = hidden + project(Gate(IS_GELU[config.hidden_act]), parts, (mlp.down_proj,))[0]
    return hidden.unsqueeze(0)


def _window_of_all_layers(config: Any) -> int | None:
    return config.sliding_window if config.model_type in ("mistral", "phi3") else None


class _Rotate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, cos: Tensor, sin: Tensor) -> Any:
        ctx.save_for_backward(cos, sin)
        return kernels.rotate(query, key, cos, sin, 1)

    @staticmethod
    def backward(ctx: Any, grad_query: Tensor, grad_key: Tensor) -> Any:
        cos, sin = ctx.saved_tensors
        return *kernels.rotate(grad_query, grad_key, cos, sin, -1), None, None
