"""A model as tensors that are read, and have the adapter merged in, only when asked for."""

import math
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from rich.progress import track

from launcher.errors import LaunchError
from launcher.export.lora import TOKEN_ROWS, Edit, Lora, Mismatch, read_lora
from launcher.inference.result import Result, read_json
from launcher.model.published import without_quantization
from launcher.model.quantized import dequantized, through_nf4
from launcher.model.traits import traits_of
from launcher.model.weights import LazyTensor, open_tensors
from launcher.report.terminal import console

HEAD = "lm_head.weight"
Tensors = dict[str, LazyTensor]


@dataclass(frozen=True)
class Model:
    config: dict[str, Any]
    tensors: Tensors  # under the names that they have in the base's files
    notes: list[str]


def base_tensors(result: Result) -> Tensors:
    return dequantized(result.config, open_tensors(result.base))


def open_model(result: Result) -> Model:
    config, stored = without_quantization(result.config), base_tensors(result)
    if result.adapter is None:
        return Model(config, stored, [])
    lora = read_lora(result.adapter)
    if lora.is_plain:
        with suppress(Mismatch):  # PEFT may know the names, as it does those of older libraries
            merged = _merge_by_name(result, lora, stored) or _merge_converted(result, lora, stored)
            if merged:
                return Model(config, merged, [])
    folder = _merge_with_peft(result)
    note = "PEFT merged this adapter with the whole model in memory: it is not a plain LoRA."
    return Model(read_json(folder / "config.json"), open_tensors(folder), [note])


def each_tensor(tensors: Mapping[str, LazyTensor]) -> Iterable[tuple[str, LazyTensor]]:
    quiet = not console.is_interactive
    return track(list(tensors.items()), "Writing", console=console, transient=True, disable=quiet)


def finite_as(name: str, tensor: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """A contiguous cast. It refuses NaN, and values that the narrower type cannot hold."""
    cast = tensor.to(dtype).contiguous()
    if not cast.is_floating_point() or not cast.numel():
        return cast
    if all(map(math.isfinite, cast.aminmax())):
        return cast
    if tensor.isnan().any():
        raise LaunchError(f"{name} holds NaN, so the model is broken. Use an earlier checkpoint.")
    if not torch.equal(cast.isinf(), tensor.isinf()):  # old attention masks store -inf
        raise LaunchError(f"{name} has values too large for {dtype}. Use --dtype bf16.")
    return cast


def _merge_by_name(result: Result, lora: Lora, stored: Tensors) -> Tensors | None:
    """The usual case, in which the adapter names stored tensors. It needs no model class."""
    if (
        result.is_qlora
        or lora.options.get("fan_in_fan_out")
        or traits_of(result.config.get("model_type", "")).transposed_weights
        or (HEAD in stored and result.config.get("tie_word_embeddings", True))
    ):
        return None
    try:
        edits = lora.edits(stored)
    except Mismatch:
        return None
    return stored | {name: _edited(stored[name], [edit]) for name, edit in edits.items()}


def _merge_converted(result: Result, lora: Lora, stored: Tensors) -> Tensors | None:
    """Merge into the parameters that transformers would load, and convert those back."""
    from launcher.model.conversion import Conversion
    from launcher.model.skeleton import name_in_wrapper

    model = result.shape.model
    conversion = Conversion(model, stored)
    parameters = conversion.parameters
    lora = replace(lora, tensors={name_in_wrapper(model, k): t for k, t in lora.tensors.items()})
    edits = lora.edits(parameters, model)

    # Old checkpoints store a tied head a second time.
    embedding = model.get_input_embeddings().weight
    copies = [n for n, p in model.named_parameters(remove_duplicate=False) if p is embedding]
    first, *others = [name for name in copies if name in parameters] or [""]
    for name in others:
        if parameters[name].load().equal(parameters[first].load()):
            if name in edits and name.removesuffix(".weight") + TOKEN_ROWS not in lora.tensors:
                return None  # LoRA on a tied head unties it
            edits |= {name: edits[first]} if first in edits else {}

    steps: dict[str, list[Edit]] = {}
    for name, transposed in result.nf4_weights.items():
        steps[name] = [partial(through_nf4, result.trained_dtype, transposed)]
    for name, edit in edits.items():
        steps.setdefault(name, []).append(edit)
    if not steps.keys() <= parameters.keys():
        return None
    return conversion.stored_with({name: _edited(parameters[name], steps[name]) for name in steps})


def _edited(base: LazyTensor, edits: list[Edit]) -> LazyTensor:
    def load() -> torch.Tensor:
        weight = base.load().float()
        for edit in edits:
            weight = edit(weight)
        return weight

    return replace(base, load=load)


def _merge_with_peft(result: Result) -> Path:
    """Have PEFT merge the adapter in fp32, compare the logits, and save into the scratch folder."""
    from launcher.inference.loading import load_whole, merge_adapter

    model = load_whole(result, torch.float32, "cpu").eval()
    ids = torch.tensor([result.tokenizer.backend.encode("A short text, 123.").ids])
    with torch.no_grad():
        expected = model(input_ids=ids).logits
        merged = merge_adapter(model, result)
        error_size = (merged(input_ids=ids).logits - expected).abs().max()
    if not error_size <= 1e-3 * max(1, expected.abs().max()):
        raise LaunchError(
            f"{result.adapter}: merging changes the model's logits by {error_size:.2g}, so this "
            "kind of adapter cannot be merged. Load it with PEFT instead."
        )
    merged.save_pretrained(result.scratch / "merged")
    return result.scratch / "merged"
