"""The model families that can be written as GGUF, and what llama.cpp wants for each.

Tensor names come from the gguf package. Importing this file needs neither that nor torch.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from launcher.export.gguf import Unconvertible

Settings = dict[str, Any]  # the keys that start with the architecture's name, without it
GELU, SILU = ("gelu_pytorch_tanh",), ("silu", "swish")
SLIDING = "sliding_attention"


def _no_settings(config: Any, layers: list[Any]) -> Settings:
    return {}


def _unchanged(config: Any, name: str, tensor: Any) -> Any:
    return tensor


@dataclass(frozen=True)
class Family:
    architecture: str  # llama.cpp's name
    settings: Callable[[Any, list[Any]], Settings] = _no_settings  # from the config and the layers
    convert: Callable[[Any, str, Any], Any] = _unchanged  # a tensor, by its name in the GGUF file
    activations: tuple[str, ...] = SILU
    rope_types: tuple[str, ...] = ("default", "dynamic", "linear", "yarn")
    has_biases: bool = False
    has_partial_rope: bool = False


def _require(holds: Any, reason: str) -> None:
    if not holds:
        raise Unconvertible(reason)


def _period(flags: list[bool], what: str) -> int:
    """llama.cpp takes one number N for a pattern of layers: every Nth is flagged."""
    period = [*flags, True].index(True) + 1
    regular = [number % period == 0 for number in range(1, len(flags) + 1)]
    _require(flags == regular, f"its layers {what} do not come at regular intervals")
    return period


def _llama_tensor(config: Any, name: str, tensor: Any) -> Any:
    """transformers rotates a head's first half against its second; llama.cpp, neighbours."""
    if match := re.search(r"\.attn_([qk])\.", name):
        heads = config.num_attention_heads if match[1] == "q" else config.num_key_value_heads
        return tensor.unflatten(0, (heads, 2, -1)).transpose(1, 2).reshape(tensor.shape)
    return tensor


def _mistral3(config: Any, layers: list[Any]) -> Settings:
    rope = config.rope_parameters
    return {
        "attention.temperature_scale": float(rope["llama_4_scaling_beta"]),
        "rope.scaling.original_context_length": rope["original_max_position_embeddings"],
    }


def _smollm3(config: Any, layers: list[Any]) -> Settings:
    has_rope = [number % 4 > 0 for number in range(1, len(layers) + 1)]
    is_usual = list(map(bool, config.no_rope_layers[: len(layers)])) == has_rope
    _require(is_usual, "llama.cpp's SmolLM3 leaves rope out of every fourth layer, and no other")
    return {}


def _qwen2(config: Any, layers: list[Any]) -> Settings:
    width = layers[0].self_attn.head_dim * config.num_attention_heads
    _require(width == config.hidden_size, "llama.cpp's Qwen2 has no `head_dim` of its own")
    return {}


def _qwen3_moe(config: Any, layers: list[Any]) -> Settings:
    _require(config.norm_topk_prob, "llama.cpp always normalizes the weights of the chosen experts")
    return _experts(config, config.num_experts_per_tok)


def _experts(config: Any, chosen: int) -> Settings:
    return {
        "expert_count": config.num_experts,
        "expert_used_count": chosen,
        "expert_feed_forward_length": config.moe_intermediate_size,
    }


def _qwen35(config: Any, layers: list[Any]) -> Settings:
    width = config.linear_key_head_dim
    _require(width == config.linear_value_head_dim, "its linear keys and values differ in width")
    is_full = [kind == "full_attention" for kind in config.layer_types]
    return {
        "full_attention_interval": _period(is_full, "of full attention"),
        "rope.dimension_sections": [*config.rope_parameters.get("mrope_section", (11, 11, 10)), 0],
        "ssm.conv_kernel": config.linear_conv_kernel_dim,
        "ssm.state_size": width,
        "ssm.group_count": config.linear_num_key_heads,
        "ssm.time_step_rank": config.linear_num_value_heads,
        "ssm.inner_size": width * config.linear_num_value_heads,
    }


def _qwen35_moe(config: Any, layers: list[Any]) -> Settings:
    shared = {"expert_shared_feed_forward_length": config.shared_expert_intermediate_size}
    return _qwen35(config, layers) | _experts(config, config.num_experts_per_tok) | shared


def _qwen35_tensor(config: Any, name: str, tensor: Any) -> Any:
    """The value heads of one key head are neighbours in transformers, and strided in llama.cpp."""
    kind = re.sub(r"^blk\.\d+\.|\.(weight|bias)$", "", name)
    keys, values = config.linear_num_key_heads, config.linear_num_value_heads
    if kind.endswith("norm"):
        return tensor if kind == "ssm_norm" else tensor.float() + 1
    if not kind.startswith("ssm_") and kind not in ("attn_qkv", "attn_gate"):
        return tensor
    tensor = -tensor.float().exp() if kind == "ssm_a" else tensor.clone()
    part = tensor.T if kind == "ssm_out" else tensor
    if kind in ("attn_qkv", "ssm_conv1d"):  # queries and keys come first
        part = part[2 * keys * config.linear_key_head_dim :]
    part.copy_(part.unflatten(0, (keys, values // keys, -1)).transpose(0, 1).flatten(0, 2).clone())
    return tensor


def _gemma(config: Any) -> Settings:
    is_causal = config.use_bidirectional_attention in (None, False, "vision")
    _require(is_causal, "its attention is bidirectional")
    cap = float(config.final_logit_softcapping or 0)
    return {"attention.sliding_window": config.sliding_window, "final_logit_softcapping": cap}


def _gemma3(config: Any, layers: list[Any]) -> Settings:
    # No published Gemma 3 has a cap, and transformers' classes disagree on whether to apply one.
    is_capped = config.attn_logit_softcapping or config.final_logit_softcapping
    _require(not is_capped, "it has a soft cap, which Gemma 3 does not use")
    period = _period([kind != SLIDING for kind in config.layer_types], "of full attention")
    return _gemma(config) | {"attention.sliding_window_pattern": period}


def _gemma3_tensor(config: Any, name: str, tensor: Any) -> Any:
    if not name.endswith("norm.weight"):
        return tensor
    # llama.cpp has no key for the scale of the scores. It tells the 27B model by its 62 layers.
    is_27b = config.num_hidden_layers == 62
    assumed = config.hidden_size // config.num_attention_heads if is_27b else config.head_dim
    scale = (assumed / config.query_pre_attn_scalar) ** 0.5 if "attn_q_norm" in name else 1
    return (tensor.float() + 1) * scale


def _gemma4(config: Any, layers: list[Any]) -> Settings:
    slides = [kind == SLIDING for kind in config.layer_types]
    if shared := config.num_kv_shared_layers:
        reason = "llama.cpp shares keys only from a sliding layer that a full one follows"
        _require(slides[:-shared][-2:] == [True, False], reason)
    per_layer = config.hidden_size_per_layer_input or 0
    has_all_rows = not per_layer or config.vocab_size_per_layer_input == config.vocab_size
    _require(has_all_rows, "some tokens have no row in its per-layer embedding")
    heads, width = config.num_attention_heads, layers[0].self_attn.head_dim
    return {
        **_gemma(config),
        **(_experts(config, config.top_k_experts) if config.enable_moe_block else {}),
        "attention.sliding_window_pattern": slides,
        "attention.shared_kv_layers": shared,
        "attention.head_count_kv": [heads // it.self_attn.num_key_value_groups for it in layers],
        "attention.key_length_swa": width,
        "attention.value_length_swa": width,
        "rope.dimension_count_swa": width,
        "embedding_length_per_layer_input": per_layer,
        "feed_forward_length": [layer.mlp.down_proj.in_features for layer in layers],
    }


_LLAMA = Family(
    "llama",
    convert=_llama_tensor,
    rope_types=(*Family.rope_types, "llama3"),
    has_biases=True,
)
# By the `model_type` of the text config.
FAMILIES = {
    "llama": _LLAMA,
    "mistral": _LLAMA,
    "ministral3": Family("mistral3", _mistral3, _llama_tensor),
    "smollm3": Family("smollm3", _smollm3, _llama_tensor),
    "phi3": Family("phi3", rope_types=("default", "longrope"), has_partial_rope=True),
    "qwen2": Family("qwen2", _qwen2, has_biases=True),
    "qwen3": Family("qwen3"),
    "qwen3_moe": Family("qwen3moe", _qwen3_moe),
    "qwen3_5_text": Family("qwen35", _qwen35, _qwen35_tensor, has_partial_rope=True),
    "qwen3_5_moe_text": Family("qwen35moe", _qwen35_moe, _qwen35_tensor, has_partial_rope=True),
    "gemma3_text": Family("gemma3", _gemma3, _gemma3_tensor, GELU, ("default", "linear")),
    "gemma4_text": Family("gemma4", _gemma4, _unchanged, GELU, ("default", "proportional")),
}
