"""Loading a result as a transformers model, with its adapter on.

A QLoRA adapter learned to correct a 4-bit copy of the base, rounding errors and all. So it is
always put on that copy, never on the original weights.
"""

import re
from pathlib import Path
from typing import Any

import torch
import transformers

from launcher.errors import LaunchError
from launcher.imports import require
from launcher.inference.result import Result
from launcher.model import adapter as adapters
from launcher.model.config import read_config
from launcher.model.headers import list_tensors
from launcher.model.skeleton import auto_class, decoder_of, meta_model
from launcher.model.weights import DTYPES, four_bit


def skeleton_of(result: Result) -> Any:
    return meta_model(_config_of(result), result.trust_remote_code)


def load_model(result: Result, dtype: torch.dtype, device: str, *, in_4bit: bool = False) -> Any:
    """The base with its adapter on. Without `in_4bit`, 4-bit weights are held dequantized."""
    transformers.logging.disable_progress_bar()
    config = _config_of(result)
    options: dict[str, Any] = {"dtype": dtype, "device_map": device}
    if getattr(config.get_text_config(), "attn_logit_softcapping", None):
        options["attn_implementation"] = "eager"  # the default, SDPA, leaves the cap out
    if result.is_qlora and in_4bit:
        options["quantization_config"] = four_bit(dtype)
    model = auto_class(config).from_pretrained(
        result.base, trust_remote_code=result.trust_remote_code, **options
    )
    if result.is_qlora and not in_4bit:
        for name, transposed in quantized_weights(model).items():
            weight = model.get_parameter(name).data
            weight.copy_(through_nf4(DTYPES[result.provenance.precision], transposed, weight))
    return _with_adapter(model, result.adapter) if result.adapter else model


def adapter_key_mapping(model: Any) -> dict[str, str]:
    """An adapter that was trained on a wrapper's text model alone names its layers otherwise."""
    decoder = decoder_of(model)
    path = next(name for name, module in model.named_modules() if module is decoder)
    is_wrapper = model.config.get_text_config() is not model.config
    return {r"^model\.(?=(layers|embed_tokens)\.)": f"{path}."} if is_wrapper else {}


def merge_adapter(model: Any, result: Result) -> Any:
    """The plain model, with the adapter merged into its weights by PEFT."""
    head = _innermost(model.get_output_embeddings())
    embedding = _innermost(model.get_input_embeddings())
    was_tied = head.weight is embedding.weight
    if was_tied:  # else merging into one would change the other
        head.weight = torch.nn.Parameter(head.weight.clone())
    try:
        merged = model.merge_and_unload()
    except (AttributeError, NotImplementedError, ValueError, TypeError) as error:
        raise LaunchError(f"{result.adapter}: PEFT cannot merge it: {error}") from error
    head, embedding = merged.get_output_embeddings(), merged.get_input_embeddings()
    merged.config.tie_word_embeddings = was_tied and head.weight.equal(embedding.weight)
    if merged.config.tie_word_embeddings:
        head.weight = embedding.weight
    return merged


def _with_adapter(model: Any, folder: Path) -> Any:
    from peft import PeftConfig, PeftModel

    # An adapter from elsewhere may carry a whole embedding, grown for its new tokens.
    stored = list_tensors(folder, adapters.weights_entry(folder))
    embedding = model.get_input_embeddings()
    name = next(name for name, module in model.named_modules() if module is embedding)
    for key, tensor in stored.items():
        if re.search(rf"{name}(\.base_layer)?\.weight$", key):
            model.resize_token_embeddings(tensor.shape[0], mean_resizing=False)
    mapping = adapter_key_mapping(model)
    try:
        config = PeftConfig.from_pretrained(str(folder))
        if config.is_prompt_learning:
            raise ValueError("it is a learned prompt, and changes no weights")
        adapted = PeftModel(model, config)
        unused = adapted.load_adapter(folder, "default", key_mapping=mapping).unexpected_keys
        if unused:  # PEFT would go on without them
            raise ValueError(f"the model has no place for {unused[0]}")
    except (ValueError, RuntimeError, KeyError, TypeError, IndexError) as error:
        raise LaunchError(
            f"{folder}: PEFT cannot put this adapter on its base model: "
            f"{' '.join(str(error).split())[:400]}\n"
            f"If it was trained on another model, correct `{adapters.BASE_KEY}`."
        ) from error
    return adapted


def quantized_weights(model: Any) -> dict[str, bool]:
    """The weights that QLoRA holds in 4 bits, and whether each is stored transposed."""
    require("bitsandbytes", "QLoRA")
    kept = set(getattr(model, "_keep_in_fp32_modules", None) or ())  # no public name has this
    return {
        f"{name}.weight": type(module) is transformers.Conv1D
        for name, module in model.named_modules()
        if type(module) in (torch.nn.Linear, transformers.Conv1D)
        and module is not model.get_output_embeddings()
        and not kept.intersection(name.split("."))
    }


def through_nf4(precision: torch.dtype, transposed: bool, weight: torch.Tensor) -> torch.Tensor:
    """The weight that training computed with: rounded to NF4 and back."""
    from bitsandbytes.functional import dequantize_4bit, quantize_4bit

    rows = (weight.T if transposed else weight).to(precision).contiguous()
    packed, state = quantize_4bit(rows, quant_type="nf4", compress_statistics=True)
    rounded = dequantize_4bit(packed, state).float().reshape(rows.shape)
    return rounded.T if transposed else rounded


def _config_of(result: Result) -> Any:
    kind = result.config.get("model_type")
    if kind not in transformers.CONFIG_MAPPING and not result.trust_remote_code:
        raise LaunchError(
            f"config.json: transformers has no model type {kind!r}. "
            "If the folder has its own code and you trust it, add --trust-remote-code."
        )
    return read_config(result.base, result.trust_remote_code)


def _innermost(module: Any) -> Any:
    """The plain layer under PEFT's wrappers."""
    for name in ("token_adapter", "base_layer", "original_module"):
        module = getattr(module, name, module)
    return module
