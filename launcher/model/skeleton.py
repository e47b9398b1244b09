"""A model without its weights, built by transformers on the meta device, and a model's parts.

The functions that find parts take a loaded model as well as one on the meta device.
"""

__lazy_modules__ = ["torch", "transformers"]

import re
from collections.abc import Iterator, Mapping
from copy import deepcopy
from pathlib import Path
from typing import Any

import torch
import transformers

from launcher.model.config import parse_config


def config_object(config: Mapping[str, Any], code: Path | None = None) -> Any:
    """The contents of config.json as transformers' class. `code` is a folder of trusted code."""
    if code is None:
        return parse_config(dict(config))
    if reference := (config.get("auto_map") or {}).get("AutoConfig"):
        from transformers.dynamic_module_utils import get_class_from_dynamic_module

        result = get_class_from_dynamic_module(reference, code).from_dict(deepcopy(dict(config)))
    else:
        result = parse_config(dict(config))
    result.name_or_path = str(code)  # where an auto class looks for the model's code
    return result


def auto_class(config: Any) -> Any:
    """The auto class that loads the published checkpoint whole, with its vision and audio parts."""
    is_wrapper = config.get_text_config() is not config
    if is_wrapper and type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
        return transformers.AutoModelForImageTextToText
    return transformers.AutoModelForCausalLM


def meta_model(config: Any, trust_remote_code: bool = False) -> Any:
    with torch.device("meta"):
        return auto_class(config).from_config(config, trust_remote_code=trust_remote_code)


def decoder_of(model: Any) -> Any:
    """The module that turns token ids into the hidden states that the head reads."""
    decoder = model.get_decoder()
    if decoder is model.get_output_embeddings():  # BERT and its variants call their head "decoder"
        return model.base_model
    return getattr(decoder, "base_model", decoder)  # some wrappers hold a whole causal LM


def layers_of(model: Any) -> list[Any]:
    """The decoder's layers: its largest list of modules, of those nearest the top."""
    level = [decoder_of(model)]
    while level := [child for parent in level for child in parent.children()]:
        lists = [each for each in level if isinstance(each, torch.nn.ModuleList)]
        blocks = [each for each in lists if any(map(is_linear, each.modules()))]
        if blocks:
            return list(max(blocks, key=lambda each: sum(1 for _ in each.modules())))
    return []


def text_only_names(model: Any) -> dict[str, str]:
    """Patterns for the names in a wrapper's text model loaded alone, with their replacements."""
    if model.config.get_text_config() is model.config:
        return {}
    decoder = decoder_of(model)
    path = next(name for name, module in model.named_modules() if module is decoder)
    return {r"\bmodel\.(?=(layers|embed_tokens|norm)\b)": f"{path}."}


def name_in_wrapper(model: Any, name: str) -> str:
    """Format 1 trained some wrappers' text models alone. Any other name is returned as it is."""
    for pattern, replacement in text_only_names(model).items():
        name = name if replacement in name else re.sub(pattern, replacement, name)
    return name


def towers_of(model: Any) -> list[str]:
    """The names of a wrapper's vision and audio parts, which text never passes through.

    A module without weights is no tower: it may be a cap on the logits.
    """
    if model.config.get_text_config() is model.config:
        return []
    text = {decoder_of(model), model.get_output_embeddings(), model.get_input_embeddings()}

    def search(parent: Any, prefix: str) -> Iterator[str]:
        for name, child in parent.named_children():
            if not text.isdisjoint(child.modules()):
                yield from () if child in text else search(child, f"{prefix}{name}.")
            elif any(True for _ in child.parameters()) and not _embeds_tokens(child):
                yield prefix + name

    return list(search(model, ""))


def _embeds_tokens(module: Any) -> bool:
    """Gemma 3n's projectors also embed a range of token ids, in every forward pass."""
    has_table = any(isinstance(child, torch.nn.Embedding) for child in module.children())
    return has_table and not isinstance(module, transformers.PreTrainedModel)


def drop_towers(model: Any) -> None:
    for name in towers_of(model):
        parent, _, child = name.rpartition(".")
        setattr(model.get_submodule(parent), child, None)


def is_linear(module: Any) -> bool:
    return isinstance(module, torch.nn.Linear | transformers.Conv1D)


def is_experts(module: Any) -> bool:
    """Whether this is a stack of experts behind transformers' `ExpertsInterface`."""
    return "has_gate" in vars(module) and "is_transposed" in vars(module)


def expert_matrices(experts: Any) -> tuple[str, str]:
    """The names of the stack's two parameters: the up projection, and the down projection."""
    return ("gate_up_proj" if experts.has_gate else "up_proj"), "down_proj"


def routers_of(model: Any) -> set[str]:
    """The names of the modules that choose experts, and of all modules inside them."""
    return {
        inner
        for name, block in model.named_modules()
        for child, router in block.named_children()
        if child == "router" or (child == "gate" and hasattr(block, "experts"))
        for inner, _ in router.named_modules(prefix=f"{name}.{child}")
    }
