"""A model as tensors that are read, and have the adapter folded in, only when asked for."""

import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from rich.progress import track

from launcher.errors import LaunchError
from launcher.inference.loading import merge_in_memory, quantized_weights, through_nf4
from launcher.inference.result import Result, read_json
from launcher.model import adapter as adapters
from launcher.model.weights import DTYPES, LazyTensor, open_tensors
from launcher.report.terminal import console

# An adapter that sets any other option is left to PEFT, so a new option cannot be merged wrongly.
PLAIN_LORA_OPTIONS = {
    *("auto_mapping", "base_model_name_or_path", "bias", "exclude_modules", "fan_in_fan_out"),
    *("inference_mode", "init_lora_weights", "layers_pattern", "layers_to_transform"),
    *("lora_alpha", "lora_dropout", "megatron_core", "peft_type", "peft_version"),
    *("qalora_group_size", "r", "revision", "target_modules", "task_type"),
    *("trainable_token_indices", "use_rslora"),
}
TOKEN_ROWS = ".token_adapter.trainable_tokens_delta"  # despite the name, the rows themselves
HEAD = "lm_head.weight"


@dataclass(frozen=True)
class Model:
    config: dict[str, Any]
    tensors: dict[str, LazyTensor]
    notes: list[str]


Edit = Callable[[torch.Tensor], torch.Tensor]


def open_model(result: Result) -> Model:
    if result.config.get("quantization_config"):
        raise LaunchError(
            "config.json: the model is stored quantized (`quantization_config`), so it can be "
            "neither merged nor converted. Export from its unquantized weights."
        )
    tensors = open_tensors(result.base)
    if result.adapter is None:
        return Model(result.config, tensors, [])
    quantized = quantized_weights(result) if result.is_quantized else {}
    edits = _plain_lora_edits(result.adapter, tensors, result.config)
    for name in quantized:
        if edits is None or (stored := _stored_name(name, tensors)) is None:
            edits = None
            break
        rounding = partial(through_nf4, DTYPES[result.provenance.precision], quantized[name])
        edits.setdefault(stored, []).insert(0, rounding)
    if edits is None:
        folder = merge_in_memory(result)
        note = "PEFT merged this adapter with the whole model in memory: it is not a plain LoRA."
        return Model(read_json(folder / "config.json"), open_tensors(folder), [note])
    for name, steps in edits.items():
        base = tensors[name]
        tensors[name] = LazyTensor(base.shape, base.dtype, partial(_edited, base, steps))
    return Model(result.config, tensors, [])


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


def _edited(base: LazyTensor, edits: list[Edit]) -> torch.Tensor:
    weight = base.load().float()
    for edit in edits:
        weight = edit(weight)
    return weight


def _plain_lora_edits(
    adapter: Path, tensors: dict[str, LazyTensor], config: dict[str, Any]
) -> dict[str, list[Edit]] | None:
    """What to do to each stored tensor, or None if the adapter is more than LoRA and token rows."""
    options = read_json(adapter / adapters.CONFIG)
    # GPT-2 stores its layers transposed. `fan_in_fan_out` does not say so reliably under QLoRA.
    is_gpt2 = config.get("model_type") == "gpt2"
    if (
        options.get("peft_type") != "LORA"
        or not all(isinstance(options.get(key), int | float) for key in ("r", "lora_alpha"))
        or (options.get("fan_in_fan_out") and not is_gpt2)
        or options.get("init_lora_weights", True) not in (True, False, "gaussian")
        or any(value for key, value in options.items() if key not in PLAIN_LORA_OPTIONS)
    ):
        return None
    rank = options["r"]
    scale = options["lora_alpha"] / (math.sqrt(rank) if options.get("use_rslora") else rank)
    may_be_tied = config.get("tie_word_embeddings", True)
    parts = open_tensors(adapter, adapters.weights_entry(adapter))

    edits: dict[str, list[Edit]] = {}
    for key, part in parts.items():
        if key.endswith(".lora_B.weight"):
            continue
        module = key.removesuffix(TOKEN_ROWS).removesuffix(".lora_A.weight")
        name = _stored_name(f"{module.removeprefix('base_model.model.')}.weight", tensors)
        if module == key or name is None or (name == HEAD and may_be_tied):
            return None
        shape = tensors[name].shape
        if key.endswith(TOKEN_ROWS):
            rows = _token_indices(options.get("trainable_token_indices") or [], module)
            fits = part.shape == (len(rows), shape[1]) and max(rows) < shape[0]
            edits[name] = [partial(_with_rows, rows, part)]
            # Old checkpoints store a tied head a second time.
            if may_be_tied and HEAD in tensors and tensors[HEAD].load().equal(tensors[name].load()):
                edits[HEAD] = edits[name]
        else:
            up = parts.get(f"{module}.lora_B.weight")
            if up is None or len(shape) != 2:
                return None
            transposed = is_gpt2 and name != HEAD
            fits = (up.shape[0], part.shape[1]) == (shape[::-1] if transposed else shape)
            edits[name] = [partial(_with_lora, part, up, scale, transposed)]
        if not fits:
            raise LaunchError(
                f"{adapter}: {key} does not fit {name}, of shape {shape}. "
                f"The adapter was trained on another model; mend `{adapters.BASE_KEY}`."
            )
    return edits or None


def _stored_name(name: str, tensors: Mapping[str, LazyTensor]) -> str | None:
    """Some checkpoints, such as GPT-2's, leave out the first part of every name."""
    return next((known for known in (name, name.partition(".")[2]) if known in tensors), None)


def _token_indices(indices: list[int] | dict[str, list[int]], module: str) -> list[int]:
    if isinstance(indices, list):
        return indices
    return next((rows for suffix, rows in indices.items() if module.endswith(suffix)), [])


def _with_rows(rows: list[int], values: LazyTensor, weight: torch.Tensor) -> torch.Tensor:
    weight[rows] = values.load().float()
    return weight


def _with_lora(
    down: LazyTensor, up: LazyTensor, scale: float, transposed: bool, weight: torch.Tensor
) -> torch.Tensor:
    left, right = up.load().float(), down.load().float()
    return weight.addmm_(*((right.T, left.T) if transposed else (left, right)), alpha=scale)
