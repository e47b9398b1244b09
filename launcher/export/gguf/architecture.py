"""A model's settings and tensors, under llama.cpp's names and in its layout."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import gguf
import torch

from launcher.export.gguf import Unconvertible
from launcher.export.gguf.families import FAMILIES, Family, Settings
from launcher.export.gguf.rope import gguf_rope
from launcher.export.weights import Model
from launcher.model.config import parse_config
from launcher.model.conversion import Conversion
from launcher.model.shape import ModelShape, model_shape
from launcher.model.skeleton import decoder_of
from launcher.model.weights import LazyTensor

SUFFIXES = (".weight", ".bias", ".scale")
# Parameters that the gguf package knows as parts of a neighbouring layer.
RESPELT = {
    "linear_attn.dt_bias": "linear_attn.dt_proj.bias",
    "router.scale": "router.proj.scale",
    "router.per_expert_scale": "experts.down_proj.scale",
}


@dataclass(frozen=True)
class Architecture:
    name: str
    settings: Settings
    tensors: dict[str, LazyTensor]
    notes: list[str]


def family_of(config: dict[str, Any]) -> Family:
    if (kind := parse_config(config).get_text_config().model_type) not in FAMILIES:
        known = ", ".join(name.removesuffix("_text") for name in FAMILIES)
        raise Unconvertible(f"its architecture is {config.get('model_type')}, not one of {known}")
    # Phi-3 names code in its folder, which transformers has since taken over.
    if "AutoModelForCausalLM" in (config.get("auto_map") or {}) and kind != "phi3":
        raise Unconvertible("it runs on code of its own (`auto_map` in config.json)")
    return FAMILIES[kind]


def gguf_architecture(model: Model) -> Architecture:
    family, shape = family_of(model.config), model_shape(model.config)
    config, layers = shape.text_config, shape.layer_modules
    activation = getattr(config, "hidden_activation", None) or config.hidden_act
    if activation not in family.activations:
        assumed = family.activations[0]
        raise Unconvertible(f"its activation is {activation}, and llama.cpp assumes {assumed}")
    attention = [layer.self_attn for layer in layers if hasattr(layer, "self_attn")][-1]
    rope_settings, rope_tensors = gguf_rope(config, family, attention.head_dim)
    settings = {
        "vocab_size": config.vocab_size,
        "context_length": config.max_position_embeddings,
        "embedding_length": config.hidden_size,
        "feed_forward_length": shape.setting("intermediate_size", "moe_intermediate_size"),
        "block_count": len(layers),
        "attention.head_count": config.num_attention_heads,
        "attention.head_count_kv": config.num_attention_heads // attention.num_key_value_groups,
        "attention.key_length": attention.head_dim,
        "attention.value_length": attention.head_dim,
        "attention.layer_norm_rms_epsilon": float(config.rms_norm_eps),
        **rope_settings,
        **family.settings(config, layers),
    }

    notes = ["The vision and audio parts are left out."] if shape.tower_parameters else []
    window = shape.window
    if "attention.sliding_window" not in settings and 0 < window < settings["context_length"]:
        settings["context_length"] = window
        notes.append(f"llama.cpp has no sliding window here, so the context is set to {window:,}.")
    if "rope_factors_long.weight" in rope_tensors:
        notes.append(
            "llama.cpp picks LongRoPE's factors by --ctx-size, and training by the text's length. "
            f"For short texts, keep it within {settings['rope.scaling.original_context_length']:,}."
        )
    tensors = dict(_tensors(model, shape, family))
    for name, values in rope_tensors.items():
        tensors[name] = LazyTensor(tuple(values.shape), values.dtype, values.clone)
    return Architecture(family.architecture, settings, tensors, notes)


def _tensors(model: Model, shape: ModelShape, family: Family) -> Iterator[tuple[str, LazyTensor]]:
    [known] = [key for key, name in gguf.MODEL_ARCH_NAMES.items() if name == family.architecture]
    names = gguf.get_tensor_name_map(known, len(shape.layer_modules))
    for name, tensor in _text_parameters(model, shape.model):
        parts = {name: tensor}
        if name.endswith("experts.gate_up_proj") and name not in names:
            experts, rows, columns = tensor.shape
            half = (experts, rows // 2, columns)
            parts = {
                name.replace("gate_up", part): LazyTensor(
                    half, tensor.dtype, partial(_half, tensor, index)
                )
                for index, part in enumerate(("gate", "up"))
            }
        for key, part in parts.items():
            for old, new in RESPELT.items():
                key = key.replace(old, new)
            target = names.get_name(key, SUFFIXES)
            is_stray_bias = name.endswith(".bias") and not family.has_biases
            if target is None or is_stray_bias:
                raise Unconvertible(f"llama.cpp has no place for its tensor {name}")
            if not target.endswith((*SUFFIXES, ".ssm_a")):
                target += ".weight"
            # A depthwise convolution is stored as a matrix.
            size = part.shape[::2] if "conv1d" in target else part.shape
            load = partial(_converted, family, shape.text_config, target, part, size)
            yield target, LazyTensor(size, part.dtype, load)


def _text_parameters(model: Model, skeleton: Any) -> Iterator[tuple[str, LazyTensor]]:
    """The language model's parameters, named as if there were no wrapper around it."""
    paths = {module: f"{name}." for name, module in skeleton.named_modules()}
    decoder, head = paths[decoder_of(skeleton)], paths[skeleton.get_output_embeddings()]
    for name, tensor in Conversion(skeleton, model.tensors).parameters.items():
        if name.startswith(decoder):
            yield f"model.{name.removeprefix(decoder)}", tensor
        elif name.startswith(head):
            yield f"lm_head.{name.removeprefix(head)}", tensor


def _half(tensor: LazyTensor, index: int) -> torch.Tensor:
    return tensor.load().chunk(2, dim=1)[index]


def _converted(
    family: Family, config: Any, name: str, tensor: LazyTensor, size: tuple[int, ...]
) -> torch.Tensor:
    return family.convert(config, name, tensor.load().reshape(size))
