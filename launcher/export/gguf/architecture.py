"""A model's settings and tensors, under llama.cpp's names and in its layout."""

import math
import re
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from transformers import AutoConfig
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from launcher.export.gguf import Unconvertible
from launcher.export.weights import Model
from launcher.model.weights import LazyTensor

FAMILIES = {"llama": "llama", "mistral": "llama", "qwen2": "qwen2", "qwen3": "qwen3"}
OUTER = {"embed_tokens": "token_embd", "norm": "output_norm", "lm_head": "output"}
PER_LAYER = {
    "input_layernorm": "attn_norm",
    "self_attn.q_proj": "attn_q",
    "self_attn.k_proj": "attn_k",
    "self_attn.v_proj": "attn_v",
    "self_attn.o_proj": "attn_output",
    "self_attn.q_norm": "attn_q_norm",
    "self_attn.k_norm": "attn_k_norm",
    "post_attention_layernorm": "ffn_norm",
    "mlp.gate_proj": "ffn_gate",
    "mlp.up_proj": "ffn_up",
    "mlp.down_proj": "ffn_down",
}


@dataclass(frozen=True)
class Architecture:
    name: str
    settings: dict[str, Any]  # the keys that start with its name, without it
    tensors: dict[str, LazyTensor]
    notes: list[str]


def family_of(config: dict[str, Any]) -> str:
    if (kind := config.get("model_type")) not in FAMILIES:
        raise Unconvertible(f"its architecture is {kind}, not one of {', '.join(FAMILIES)}")
    if "AutoModelForCausalLM" in (config.get("auto_map") or {}):
        raise Unconvertible("it runs on code of its own (`auto_map` in config.json)")
    return FAMILIES[kind]


def gguf_architecture(model: Model) -> Architecture:
    family = family_of(model.config)
    config = AutoConfig.for_model(**model.config)  # fills in defaults, and reads old rope keys
    heads = config.num_attention_heads
    head_size = getattr(config, "head_dim", None) or config.hidden_size // heads
    if config.hidden_act not in ("silu", "swish"):
        raise Unconvertible(f"its activation is {config.hidden_act}, and llama.cpp assumes silu")
    if family == "qwen2" and head_size * heads != config.hidden_size:
        raise Unconvertible("llama.cpp's Qwen2 has no `head_dim` of its own")
    if family == "qwen3" and config.attention_bias:
        raise Unconvertible("llama.cpp's Qwen3 has no attention bias")

    context, notes = config.max_position_embeddings, []
    window = getattr(config, "sliding_window", None)
    slides = "sliding_attention" in (getattr(config, "layer_types", None) or ["sliding_attention"])
    if window and slides and window < context:
        context = window
        notes.append(f"llama.cpp has no sliding window here, so the context is set to {window:,}.")
    settings = {
        "vocab_size": config.vocab_size,
        "context_length": context,
        "embedding_length": config.hidden_size,
        "feed_forward_length": config.intermediate_size,
        "block_count": config.num_hidden_layers,
        "attention.head_count": heads,
        "attention.head_count_kv": config.num_key_value_heads,
        "attention.key_length": head_size,
        "attention.value_length": head_size,
        "attention.layer_norm_rms_epsilon": float(config.rms_norm_eps),
        "rope.dimension_count": head_size,
    }
    tensors = _renamed(model.tensors, config.num_hidden_layers)
    if family == "llama":
        for name, tensor in tensors.items():
            if re.search(r"\.attn_[qk]\.", name):
                tensors[name] = replace(tensor, load=partial(_interleaved, tensor, head_size))
    rope_settings, rope_tensors = _rope(config, family, head_size)
    return Architecture(family, settings | rope_settings, tensors | rope_tensors, notes)


def _renamed(tensors: dict[str, LazyTensor], layers: int) -> dict[str, LazyTensor]:
    renamed = {}
    for name, tensor in tensors.items():
        module, _, kind = name.removeprefix("model.").rpartition(".")
        layer = re.fullmatch(r"layers\.(\d+)\.(.+)", module)
        if kind == "inv_freq" or (layer and int(layer[1]) >= layers):
            continue  # transformers does not load these either
        if module in OUTER:
            renamed[f"{OUTER[module]}.{kind}"] = tensor
        elif layer and layer[2] in PER_LAYER:
            renamed[f"blk.{layer[1]}.{PER_LAYER[layer[2]]}.{kind}"] = tensor
        else:
            raise Unconvertible(f"llama.cpp has no place for its tensor {name}")
    return renamed


def _interleaved(tensor: LazyTensor, head_size: int) -> torch.Tensor:
    """transformers rotates a head's first half against its second; llama.cpp, neighbours."""
    halves = tensor.load().unflatten(0, (-1, 2, head_size // 2))
    return halves.transpose(1, 2).reshape(tensor.shape)


def _rope(config: Any, family: str, head_size: int) -> tuple[dict[str, Any], dict[str, LazyTensor]]:
    rope = config.rope_parameters
    kind, base = rope["rope_type"], float(rope["rope_theta"])
    settings: dict[str, Any] = {"rope.freq_base": base}
    if rope.get("partial_rotary_factor", 1) != 1:
        raise Unconvertible("it rotates only part of each head (`partial_rotary_factor`)")
    if kind in ("default", "dynamic"):  # dynamic scaling starts only past the context's end
        return settings, {}
    if kind == "linear":
        scaling = {"rope.scaling.type": kind, "rope.scaling.factor": float(rope["factor"])}
        return settings | scaling, {}
    if kind == "llama3" and family == "llama":
        scaled, _ = ROPE_INIT_FUNCTIONS[kind](config, "cpu")
        divisors = base ** -(torch.arange(0, head_size, 2) / head_size) / scaled
        tensor = LazyTensor(tuple(divisors.shape), divisors.dtype, lambda: divisors)
        return settings, {"rope_freqs.weight": tensor}
    if kind == "yarn":
        ramp = rope.get("beta_fast") or 32, rope.get("beta_slow") or 1, rope.get("truncate", True)
        if ramp != (32, 1, True):
            raise Unconvertible("its YaRN scaling sets `beta_fast`, `beta_slow` or `truncate`")
        original = rope["original_max_position_embeddings"]
        factor = float(rope["factor"] or config.max_position_embeddings / original)
        _, magnitude = ROPE_INIT_FUNCTIONS[kind](config, "cpu")
        return settings | {
            "rope.scaling.type": kind,
            "rope.scaling.factor": factor,
            "rope.scaling.original_context_length": original,
            # llama.cpp multiplies this by the paper's magnitude.
            "rope.scaling.attn_factor": magnitude / (1 + 0.1 * math.log(max(factor, 1))),
        }, {}
    raise Unconvertible(f"its rope scaling, {kind}, has no exact match in llama.cpp's {family}")
