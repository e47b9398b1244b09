"""Loading a result as a transformers model, with its adapter on.

A QLoRA adapter learned to correct a 4-bit copy of the base, rounding errors and all. So it is
always put on that copy, never on the original weights.
"""

import re
from typing import Any

import psutil
import torch
import transformers

from launcher.errors import LaunchError
from launcher.inference.result import Result
from launcher.model import adapter as adapters
from launcher.model import loader, quantized, skeleton
from launcher.model.headers import list_tensors
from launcher.model.published import format_of, why_untrainable

USABLE_MEMORY = 0.8  # the share of the free memory that weights may take


def load_for_inference(result: Result) -> Any:
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    room, parameters = USABLE_MEMORY * free_memory(device), result.shape.parameters
    if device.type == "cuda":
        has_bf16 = torch.cuda.is_bf16_supported(including_emulation=False)
        dtype = result.trained_dtype or (torch.bfloat16 if has_bf16 else torch.float16)
    else:  # most CPUs are slower in bf16, so it is only for a model that does not fit otherwise
        dtype = torch.float32 if 4 * parameters < room else torch.bfloat16
    has_4bit = result.is_qlora or format_of(result.config) in ("mxfp4", "bnb4")
    in_4bit = has_4bit and (device.type == "cuda" or dtype != torch.float32)
    needs_more_gpus = device.type == "cuda" and not has_4bit and dtype.itemsize * parameters > room
    if why_untrainable(result.config) or needs_more_gpus:
        model = load_whole(result, dtype, "auto")
    else:
        model = _load_text_model(result, dtype, device, in_4bit)
    inner = getattr(model, "get_base_model", lambda: model)()
    size = result.tokenizer.backend.get_vocab_size()
    if len(inner.get_input_embeddings().weight) < size:  # the base of an adapter with new tokens
        inner.resize_token_embeddings(size)
    # The folder's penalties and sampling would fill in for whatever is not passed to generate().
    inner.generation_config = transformers.GenerationConfig()
    return model.eval()


def load_whole(result: Result, dtype: torch.dtype, device_map: str) -> Any:
    """Through `from_pretrained`, which keeps the towers, and can spread a model over devices."""
    transformers.logging.disable_progress_bar()
    config, trust = result.shape.model.config, result.trust_remote_code
    options = {"dtype": dtype, "device_map": device_map, **loader.attention_options(config)}
    if format_of(result.config):
        config, stored = loader.open_folder(result.base, trust)
        tensors = {name: tensor.load().to(dtype) for name, tensor in stored.items()}
        model_class = type(result.shape.model)
        model = model_class.from_pretrained(None, config=config, state_dict=tensors, **options)
    else:
        auto_class = skeleton.auto_class(config)
        model = auto_class.from_pretrained(result.base, trust_remote_code=trust, **options)
    _round_in_place(model, result)
    return _with_adapter(model, result, dropped=[])


def _load_text_model(
    result: Result, dtype: torch.dtype, device: torch.device, in_4bit: bool
) -> Any:
    model = loader.load_model(
        result.base,
        dtype,
        device,
        trust_remote_code=result.trust_remote_code,
        keep_4bit=in_4bit,
        nf4=result.nf4_weights if in_4bit else None,
    )
    if not in_4bit:
        _round_in_place(model, result)
    model = _with_adapter(model, result, dropped=skeleton.towers_of(result.shape.model))
    # Merging saves every step the adapter's products, but 16 bits would round small updates away.
    if result.adapter and result.provenance.method and dtype == torch.float32 and not in_4bit:
        return merge_adapter(model, result)
    if result.shape.experts:
        from launcher.train.layers.experts import use_grouped_experts

        use_grouped_experts(model)
    return model


def _round_in_place(model: Any, result: Result) -> None:
    for name, transposed in result.nf4_weights.items():
        weight = model.get_parameter(name).data
        weight.copy_(quantized.through_nf4(result.trained_dtype, transposed, weight))


def free_memory(device: torch.device) -> int:
    if device.type != "cuda":
        return psutil.virtual_memory().available
    cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return torch.cuda.mem_get_info(device)[0] + cached


def _with_adapter(model: Any, result: Result, dropped: list[str]) -> Any:
    """`dropped` are the towers that `model` lacks."""
    if (folder := result.adapter) is None:
        return model
    from peft import PeftModel

    # An adapter from elsewhere may carry a whole embedding, grown for its new tokens.
    embedding = model.get_input_embeddings()
    name = next(name for name, module in model.named_modules() if module is embedding)
    for key, tensor in list_tensors(folder, adapters.weights_entry(folder)).items():
        if re.search(rf"{name}(\.base_layer)?\.weight$", key):
            model.resize_token_embeddings(tensor.shape[0], mean_resizing=False)
    mapping = skeleton.text_only_names(model)
    try:
        adapted = PeftModel.from_pretrained(model, folder, key_mapping=mapping)
        # Only this call reports the tensors that found no place, which PEFT would go on without.
        for key in adapted.load_adapter(folder, "default", key_mapping=mapping).unexpected_keys:
            if not any(f".{tower}." in key for tower in dropped):
                raise ValueError(f"the model has no place for {key}")
    except (ValueError, RuntimeError, KeyError, TypeError, IndexError) as error:
        raise LaunchError(
            f"{folder}: PEFT cannot put this adapter on its base model: "
            f"{' '.join(str(error).split())[:400]}\n"
            f"If it was trained on another model, correct `{adapters.BASE_KEY}`."
        ) from error
    return adapted


def merge_adapter(model: Any, result: Result) -> Any:
    """The plain model, with the adapter merged into its weights by PEFT."""
    ends = model.get_output_embeddings(), model.get_input_embeddings()
    head, embedding = map(_innermost, ends)
    # Merging into one of two tied tables must not change the other.
    untie = head.weight is embedding.weight and (head, embedding) != ends
    if untie:
        head.weight = torch.nn.Parameter(head.weight.clone())
        model.config.tie_word_embeddings = False
    try:
        merged = model.merge_and_unload()
    except (AttributeError, NotImplementedError, ValueError, TypeError) as error:
        raise LaunchError(f"{result.adapter}: PEFT cannot merge it: {error}") from error
    head, embedding = merged.get_output_embeddings(), merged.get_input_embeddings()
    if untie and head.weight.equal(embedding.weight):
        head.weight, merged.config.tie_word_embeddings = embedding.weight, True
    return merged


def _innermost(module: Any) -> Any:
    """The plain layer under PEFT's wrappers."""
    for name in ("token_adapter", "base_layer", "original_module"):
        module = getattr(module, name, module)
    return module
