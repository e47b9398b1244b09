"""Whether a folder's tensors are the ones that its config describes."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from launcher.model.config import quietly
from launcher.model.reading import Json
from launcher.model.traits import traits_of

Shape = tuple[int, ...]
EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"
ACTIVATIONS = ("silu", "gelu", "gelu_pytorch_tanh")
ROPE_TYPES = ("default", "linear", "dynamic", "yarn", "llama3")
UNUSUAL = ("attention_bias", "mlp_bias", "quantization_config", "auto_map")


@dataclass(frozen=True)
class Mismatch:
    missing: list[str] = field(default_factory=list)
    misshapen: dict[str, tuple[Shape, Shape]] = field(default_factory=dict)  # stored, described
    unused: list[str] = field(default_factory=list)


def needs_torch(values: Json) -> bool:
    """False for the config.json of a plain Llama-like decoder, whose tensors are listed here.

    Building any other model imports torch, which takes four times as long as all other checks.
    """
    rope = values.get("rope_parameters") or values.get("rope_scaling") or {}
    return not (
        traits_of(str(values.get("model_type"))).extra_vectors is not None
        and not any(map(values.get, UNUSUAL))
        and all(values.get(k, "silu") in ACTIVATIONS for k in ("hidden_act", "hidden_activation"))
        and isinstance(rope, dict)
        and rope.get("rope_type", rope.get("type", "default")) in ROPE_TYPES
    )


def compare_with_list(config: Any, stored: Mapping[str, Shape]) -> Mismatch:
    """For a config that does not need torch. A test holds this to `compare_by_loading`."""
    described = _llama_like_shapes(config)
    # A model saved without its head lacks the prefix, which transformers then adds.
    names = {(f"model.{name}" if f"model.{name}" in described else name): name for name in stored}
    missing = described.keys() - names.keys()
    if config.tie_word_embeddings and not missing >= {EMBEDDING, HEAD}:
        missing -= {EMBEDDING, HEAD}
    shapes = {
        names[name]: (stored[names[name]], described[name]) for name in described.keys() & names
    }
    return Mismatch(
        sorted(missing),
        {name: pair for name, pair in sorted(shapes.items()) if pair[0] != pair[1]},
        sorted(names[name] for name in names.keys() - described if not name.endswith(".inv_freq")),
    )


def _llama_like_shapes(config: Any) -> dict[str, Shape]:
    hidden, inner, heads = config.hidden_size, config.intermediate_size, config.num_attention_heads
    head = getattr(config, "head_dim", None) or hidden // heads
    query, key = heads * head, (config.num_key_value_heads or heads) * head
    layer: dict[str, Shape] = {
        "input_layernorm.weight": (hidden,),
        "post_attention_layernorm.weight": (hidden,),
        "self_attn.o_proj.weight": (hidden, query),
        "mlp.down_proj.weight": (hidden, inner),
    }
    widths = {"self_attn.q": query, "self_attn.k": key, "self_attn.v": key}
    widths |= {"mlp.gate": inner, "mlp.up": inner}
    layer |= {f"{part}_proj.weight": (width, hidden) for part, width in widths.items()}
    lengths = {f"{part}_proj.bias": width for part, width in widths.items()}
    lengths |= {"self_attn.q_norm.weight": head, "self_attn.k_norm.weight": head}
    for name in traits_of(config.model_type).extra_vectors or ():
        layer[name] = (lengths.get(name, hidden),)
    shapes: dict[str, Shape] = dict.fromkeys((EMBEDDING, HEAD), (config.vocab_size, hidden))
    shapes["model.norm.weight"] = (hidden,)
    for number in range(config.num_hidden_layers):
        shapes |= {f"model.layers.{number}.{name}": shape for name, shape in layer.items()}
    return shapes


def compare_by_loading(config: Any, stored: Mapping[str, Shape]) -> Mismatch:
    """Have transformers load empty tensors of these shapes, with all its renaming and merging.

    Raises whatever the model's class raises for a config that it cannot build.
    """
    import torch
    from transformers.core_model_loading import revert_weight_conversion

    from launcher.model.skeleton import meta_model

    with quietly():
        skeleton = meta_model(config)
        if not stored:
            return Mismatch()
        try:
            model, report = type(skeleton).from_pretrained(
                None,
                config=config,
                state_dict={
                    name: torch.empty(size, device="meta") for name, size in stored.items()
                },
                device_map="meta",
                use_kernels=False,
                ignore_mismatched_sizes=True,
                output_loading_info=True,
            )
        except RuntimeError:  # it cannot stack experts of which some are absent or misshapen
            described = revert_weight_conversion(skeleton, skeleton.state_dict())
            experts = {name: tuple(t.shape) for name, t in described.items() if "experts" in name}
            wrong = {
                n: (stored[n], size) for n, size in experts.items() if stored.get(n, size) != size
            }
            if not (missing := sorted(experts.keys() - stored)) and not wrong:
                raise
            return Mismatch(missing, wrong)
        tensors = model.state_dict()
        absent = revert_weight_conversion(model, {n: tensors[n] for n in report["missing_keys"]})
    return Mismatch(
        sorted(absent),
        {name: (tuple(a), tuple(b)) for name, a, b in sorted(report["mismatched_keys"])},
        sorted(report["unexpected_keys"]),
    )


def layers_beyond(config: Any, unused: list[str]) -> int | None:
    """The number of stored layers, if that is more than the config describes."""
    text = config.get_text_config()
    if any(value for key, value in vars(text).items() if re.search("nextn|mtp", key)):
        return None  # layers for multi-token prediction follow the last one
    found = (re.search(r"(?:^|\.)(?:layers|h|blocks)\.(\d+)\.", name) for name in unused)
    count = max((int(match[1]) + 1 for match in found if match), default=0)
    return count if count > (getattr(text, "num_hidden_layers", None) or count) else None
