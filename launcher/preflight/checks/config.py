"""Checks of config.json: the model's names, and its dimensions against the tensors' shapes."""

import re
from collections.abc import Mapping

from launcher.model.headers import TensorInfo
from launcher.model.reading import FETCH_AGAIN, is_id
from launcher.preflight import installed
from launcher.preflight.findings import Check, Findings, Json, Refused
from launcher.preflight.folder import FolderFiles

CONFIG = "config.json"
SPELLINGS = {
    "rows": ("vocab_size",),
    "hidden": ("hidden_size", "n_embd", "n_embed", "d_model"),
    "layers": ("num_hidden_layers", "n_layer", "n_layers", "num_layers"),
    "heads": ("num_attention_heads", "n_head", "n_heads"),
    "kv_heads": ("num_key_value_heads",),
    "head": ("head_dim",),
    "inner": ("intermediate_size", "n_inner", "ffn_dim"),
    "context": (
        "max_position_embeddings",
        "n_positions",
        "max_sequence_length",
        "max_seq_len",
        "seq_length",
    ),
}
LLAMA_LIKE = {"llama", "mistral", "qwen2", "qwen3", "gemma", "gemma2", "gemma3_text", "granite"}
LAYER = re.compile(r"(?:^|\.)(?:layers|h)\.(\d+)\.(.+)\.weight$")


def text_config(config: Json) -> Json:
    """The language model's part of a config, which multimodal models nest."""
    nested = config.get("text_config")
    return nested if isinstance(nested, dict) and "hidden_size" not in config else config


def with_defaults(config: Json) -> Json:
    text = text_config(config)
    return installed.config_defaults(str(text.get("model_type"))) | text


def dimension(config: Json, name: str) -> int | None:
    """A dimension under any of its spellings: the stated value, else the model type's default."""
    for values in (text_config(config), with_defaults(config)):
        for key in SPELLINGS[name]:
            if is_id(values.get(key)) and values[key]:
                return values[key]
    return None


def read_config(source: FolderFiles, findings: Findings) -> Json:
    if CONFIG not in source:
        raise Refused(Check.DAMAGED_SETTINGS, CONFIG, f"It is missing. {FETCH_AGAIN}")
    config = source.settings(CONFIG, findings)
    for key in ("vocab_size", "hidden_size", "num_hidden_layers"):
        value = text_config(config).get(key, 1)
        if value is not None and not (is_id(value) and 0 < value < 2**24):
            message = f"{key} is {value!r}. Set it to the model's true size."
            raise Refused(Check.DAMAGED_SETTINGS, CONFIG, message)
    return config


def check_names(config: Json, findings: Findings, *, training: bool, trust_code: bool) -> None:
    declared, names = config.get("model_type"), config.get("architectures")
    first = str(names[0]) if names and isinstance(names, list) else ""
    causal, own_code = installed.causal_classes(), bool(config.get("auto_map"))
    if str(declared) not in installed.config_classes() and not own_code:
        by_class = {name.lower(): kind for kind, name in reversed(causal.items())}
        lowered = str(declared).lower()
        kind = lowered if lowered in causal else None if declared else by_class.get(first.lower())
        if kind is None:
            message = (
                f"The installed transformers does not know the model_type {declared!r}. "
                "Correct it, or upgrade transformers."
            )
            raise Refused(Check.ARCHITECTURE, CONFIG, message)
        message = "model_type is not a name that transformers knows."
        findings.repair(Check.ARCHITECTURE, CONFIG, message, declared, kind)
        config["model_type"] = kind

    if "text_config" in config and str(config.get("model_type")) in installed.wrapper_classes():
        return
    expected = causal.get(str(config.get("model_type")))
    if expected is None:
        if own_code and trust_code:
            return
        message = (
            "The model needs its folder's own code. Read it, then set `trust_remote_code: true`."
            if own_code
            else f"A {declared} model is not a causal language model, so it cannot be trained here."
        )
        if training:
            raise Refused(Check.ARCHITECTURE, CONFIG, message)
        findings.note(Check.ARCHITECTURE, CONFIG, message)
    elif first not in causal.values() and not own_code and first.lower().endswith("forcausallm"):
        message = "architectures names a class that transformers does not have."
        findings.repair(Check.ARCHITECTURE, CONFIG, message, names, [expected])
        config["architectures"] = [expected]


def is_familiar(config: Json) -> bool:
    """Whether the model's tensors are known well enough to refuse a folder over them."""
    return bool(_layer_shapes(config)) and not config.get("quantization_config")


def check_shapes(config: Json, tensors: Mapping[str, TensorInfo], entry: str) -> None:
    """Every layer's matrices, for the model types whose spec is known. Others pass."""
    expected = _layer_shapes(config)
    layers = dimension(config, "layers")
    if not layers or not is_familiar(config):
        return
    stored = {(int(m[1]), m[2]): name for name in tensors if (m := LAYER.search(name))}
    remedy = "Use the config.json that belongs to these weights."
    count = max((layer for layer, _ in stored), default=-1) + 1
    if count != layers:
        message = f"It describes {layers} layers, and {entry} holds {count}. {remedy}"
        raise Refused(Check.WEIGHTS_MISMATCH, CONFIG, message)
    for layer in range(layers):
        for part, shape in expected.items():
            name = stored.get((layer, part))
            if name is None:
                message = f"Layer {layer} lacks {part}, which would start from noise. {FETCH_AGAIN}"
                raise Refused(Check.WEIGHTS_MISMATCH, entry, message)
            if tensors[name].shape != shape:
                found = list(tensors[name].shape)
                message = f"{name} is {found}, and config.json describes {list(shape)}. {remedy}"
                raise Refused(Check.WEIGHTS_MISMATCH, tensors[name].file.name, message)
    final_norm = any(name.removeprefix("model.") == "norm.weight" for name in tensors)
    if "mlp.down_proj" in expected and not final_norm:
        raise Refused(Check.WEIGHTS_MISMATCH, entry, f"It lacks model.norm.weight. {FETCH_AGAIN}")


def _layer_shapes(config: Json) -> dict[str, tuple[int, ...]]:
    kind, hidden = str(config.get("model_type")), dimension(config, "hidden")
    if not hidden or config.get("auto_map"):
        return {}
    inner = dimension(config, "inner") or 4 * hidden
    heads = dimension(config, "heads") or 1
    head = dimension(config, "head") or hidden // heads
    query = heads * head
    key = (dimension(config, "kv_heads") or heads) * head
    if with_defaults(config).get("num_key_value_heads") is None:
        key = query
    shared: dict[str, tuple[int, ...]] = {
        "input_layernorm": (hidden,),
        "post_attention_layernorm": (hidden,),
        "self_attn.o_proj": (hidden, query),
        "mlp.down_proj": (hidden, inner),
    }
    if kind in LLAMA_LIKE:
        widths = {"self_attn.q": query, "self_attn.k": key, "self_attn.v": key}
        widths |= {"mlp.gate": inner, "mlp.up": inner}
        return shared | {f"{part}_proj": (width, hidden) for part, width in widths.items()}
    attention = "self_attention" if kind == "bloom" else "attention"
    neox: dict[str, tuple[int, ...]] = {
        f"{attention}.query_key_value": (3 * hidden, hidden),
        f"{attention}.dense": (hidden, hidden),
        "mlp.dense_h_to_4h": (4 * hidden if kind == "bloom" else inner, hidden),
        "mlp.dense_4h_to_h": (hidden, 4 * hidden if kind == "bloom" else inner),
    }
    layouts: dict[str, dict[str, tuple[int, ...]]] = {
        "phi3": shared
        | {
            "self_attn.qkv_proj": (query + 2 * key, hidden),
            "mlp.gate_up_proj": (2 * inner, hidden),
        },
        "gpt2": {
            "attn.c_attn": (hidden, 3 * hidden),
            "attn.c_proj": (hidden, hidden),
            "mlp.c_fc": (hidden, config.get("n_inner") or 4 * hidden),
            "mlp.c_proj": (config.get("n_inner") or 4 * hidden, hidden),
        },
        "opt": {f"self_attn.{part}_proj": (hidden, hidden) for part in ("q", "k", "v", "out")}
        | {"fc1": (ffn := with_defaults(config).get("ffn_dim", 0), hidden), "fc2": (hidden, ffn)},
        "bloom": neox,
        "gpt_neox": neox,
        "mamba": {"norm": (hidden,)},
    }
    return layouts.get(kind, {})
