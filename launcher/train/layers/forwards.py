"""Which of a model's modules get another forward on the packed and the fused path."""

import copy
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers.masking_utils import create_masks_for_generate

from launcher.model.skeleton import layers_of
from launcher.model.traits import Blocks, delta_net_of, mixers_of, traits_for
from launcher.train.layers.delta import DeltaNet
from launcher.train.layers.fused import Attention, Layer, Linear, Mlp, RmsNorm
from launcher.train.layers.joined import JoinedAdapters
from launcher.train.layers.mixers import per_sequence
from launcher.train.layers.packing import Current
from launcher.train.layers.projection import Norm, base_of, can_project

Forwards = dict[nn.Module, Callable[..., Any]]
IS_GELU = {"SiLU": False, "SiLUActivation": False, "GELUTanh": True, "NewGELUActivation": True}


def mixer_forwards(model: Any, current: Current) -> Forwards:
    """Made while the config still names the model's own attention."""
    config, traits = model.config.get_text_config(), traits_for(model)
    forwards: Forwards = {}
    for layer in layers_of(model):
        for mixer in mixers_of(layer, traits):
            forward = mixer.forward
            if mixer == getattr(layer, traits.own_mask or "", None):
                mixer.config = copy.copy(config)
                forward = partial(_with_own_mask, forward, mixer.config, layer.layer_type)
            forwards[mixer] = partial(per_sequence, forward, current)
    return forwards


def _with_own_mask(
    forward: Callable[..., Any], config: Any, kind: str, hidden: Tensor, *others: Any, **named: Any
) -> Any:
    mask = create_masks_for_generate(config, hidden, None, None)[kind]
    return forward(hidden, *others, **named | {"attention_mask": mask})


def linear_forwards(model: Any, dtype: torch.dtype, taken: Forwards) -> Forwards:
    """Each linear layer with its adapter as one function, outside the blocks in `taken`."""
    inside = {inner for block in taken for inner in block.modules()}
    forwards: Forwards = {}
    for module in (inner for layer in layers_of(model) for inner in layer.modules()):
        base = base_of(module)
        if module not in inside and can_project(module):
            weight = base.weight
            if weight.dtype == dtype or not weight.is_floating_point():
                forwards[module] = Linear(module)
        if base is not module:  # an adapter's own matrices, and the layer under it
            inside.update(module.children(), module.lora_A.values(), module.lora_B.values())
    return forwards


def joined_adapters(forwards: Forwards) -> list[JoinedAdapters]:
    projections = (x for forward in forwards.values() for x in getattr(forward, "projections", ()))
    return [projection.adapters for projection in projections if projection.adapters]


def block_forwards(model: Any, current: Current) -> Forwards:
    """The fused blocks that the family's traits allow."""
    blocks = traits_for(model).blocks
    assert blocks
    layers = layers_of(model)
    forwards: Forwards = {}
    for layer in layers:
        for module in layer.modules():
            if blocks.plain_norms and type(module).__name__.endswith("RMSNorm"):
                forwards[module] = RmsNorm(Norm(module, blocks.norm_offset))
        forwards |= _mlps(layer, blocks, forwards, current if layer is layers[-1] else None)
        attention = getattr(layer, "self_attn", None)
        if blocks.attention and attention is not None:
            norm = _absorbed(layer, blocks.attention_norm, forwards)
            forwards[attention] = own = Attention(attention, blocks, norm, current)
            mlp = forwards.get(getattr(layer, blocks.mlp))
            if blocks.only_adds and own.is_chain and isinstance(mlp, Mlp) and not mlp.last:
                forwards[layer] = Layer(own, mlp)
        if (delta := delta_net_of(layer)) is not None:
            forwards[delta] = DeltaNet(delta, current)
    return forwards


def _mlps(layer: Any, blocks: Blocks, forwards: Forwards, last: Current | None) -> Forwards:
    """The layer's own MLP, or the shared expert of a mixture."""
    found: Forwards = {}
    for name, module in layer.named_modules():
        linears = [getattr(module, linear, None) for linear in blocks.mlp_linears]
        if not all(map(can_project, linears)):
            continue
        others = [type(child).__name__ for child in module.children() if child not in linears]
        activation = others[0] if others else "SiLU"  # LFM2 calls it as a function
        if activation in IS_GELU:
            is_own = name == blocks.mlp
            norm = _absorbed(layer, blocks.mlp_norm, forwards) if is_own else None
            found[module] = Mlp(linears, IS_GELU[activation], norm, last if is_own else None)
    return found


def _absorbed(layer: Any, name: str | None, forwards: Forwards) -> Norm | None:
    """The block applies this norm itself and never keeps its result, so the module does nothing."""
    if name is None:
        return None
    module = getattr(layer, name)
    alone, forwards[module] = forwards[module], _unchanged
    assert isinstance(alone, RmsNorm)
    return alone.norm


def _unchanged(x: Tensor) -> Tensor:
    return x
