"""What needs transformers' own model: a chat, and adapters that only PEFT can merge.

A QLoRA adapter learned to correct a 4-bit copy of the base, rounding errors and all. So it is
always put on that copy, never on the original weights.
"""

import re
from pathlib import Path
from typing import Any

import torch

from launcher.errors import LaunchError
from launcher.imports import require
from launcher.inference.result import Result
from launcher.model import adapter as adapters
from launcher.model.headers import list_tensors
from launcher.model.weights import DTYPES, four_bit


def load_model(result: Result, dtype: torch.dtype, device: str, *, in_4bit: bool) -> Any:
    """The base with its adapter on. Without `in_4bit`, 4-bit weights are held unpacked."""
    import transformers

    transformers.logging.disable_progress_bar()
    options: dict[str, Any] = {"dtype": dtype, "device_map": device}
    rounded = quantized_weights(result) if result.is_quantized else {}
    if rounded and in_4bit:
        options["quantization_config"] = four_bit(dtype)
    _require_trust(result)
    model = transformers.AutoModelForCausalLM.from_pretrained(
        result.base, trust_remote_code=result.trust_remote_code, **options
    )
    if not in_4bit:
        for name, transposed in rounded.items():
            weight = model.get_parameter(name).data
            weight.copy_(through_nf4(DTYPES[result.provenance.precision], transposed, weight))
    if result.adapter is None:
        return model
    from peft import PeftModel

    # An adapter from elsewhere may carry a whole embedding, grown for its new tokens.
    stored = list_tensors(result.adapter, adapters.weights_entry(result.adapter))
    embedding = model.get_input_embeddings()
    name = next(name for name, module in model.named_modules() if module is embedding)
    if whole := [
        t for key, t in stored.items() if re.search(rf"{name}(\.base_layer)?\.weight$", key)
    ]:
        model.resize_token_embeddings(whole[0].shape[0], mean_resizing=False)
    try:
        return PeftModel.from_pretrained(model, result.adapter)
    except (ValueError, RuntimeError, KeyError, TypeError) as error:
        cause = " ".join(str(error).split())[:400]
        raise LaunchError(
            f"{result.adapter}: PEFT cannot put this adapter on its base model: {cause}"
        ) from error


def merge_in_memory(result: Result) -> Path:
    """Have PEFT merge the adapter in fp32, compare the logits, and save into the scratch folder."""
    model = load_model(result, torch.float32, "cpu", in_4bit=False).eval()
    ids = torch.tensor([result.tokenizer.backend.encode("A short text, 123.").ids])
    with torch.no_grad():
        expected = model(input_ids=ids).logits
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
        error_size = (merged(input_ids=ids).logits - expected).abs().max()
    if not error_size <= 1e-3 * max(1, expected.abs().max()):
        raise LaunchError(
            f"{result.adapter}: merging changes the model's logits by {error_size:.2g}, so this "
            "kind of adapter cannot be merged. Load it with PEFT instead."
        )
    merged.save_pretrained(result.scratch / "merged")
    return result.scratch / "merged"


def quantized_weights(result: Result) -> dict[str, bool]:
    """The weights that QLoRA holds in 4 bits, and whether each is stored transposed."""
    from transformers import AutoConfig, AutoModelForCausalLM
    from transformers.pytorch_utils import Conv1D

    require("bitsandbytes", "QLoRA")
    _require_trust(result)
    trust = {"trust_remote_code": result.trust_remote_code}
    with torch.device("meta"):
        config = AutoConfig.from_pretrained(result.base, **trust)
        model = AutoModelForCausalLM.from_config(config, **trust)
    kept = set(getattr(model, "_keep_in_fp32_modules", None) or ())  # no public name has this
    return {
        f"{name}.weight": type(module) is Conv1D
        for name, module in model.named_modules()
        if type(module) in (torch.nn.Linear, Conv1D)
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


def _require_trust(result: Result) -> None:
    from transformers import CONFIG_MAPPING

    if result.config.get("model_type") not in CONFIG_MAPPING and not result.trust_remote_code:
        raise LaunchError(
            f"config.json: transformers has no model type {result.config.get('model_type')!r}. "
            "If the folder has its own code and you trust it, add --trust-remote-code."
        )


def _innermost(module: Any) -> Any:
    """The plain layer under PEFT's wrappers."""
    for name in ("token_adapter", "base_layer", "original_module"):
        module = getattr(module, name, module)
    return module
