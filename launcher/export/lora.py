"""What a LoRA adapter adds to each parameter, worked out without loading the model."""

import math
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from torch import Tensor

from launcher.model import adapter as adapters
from launcher.model.weights import LazyTensor, open_tensors

# An adapter that sets any other option is left to PEFT, so a new option cannot be merged wrongly.
PLAIN_OPTIONS = {
    *("alpha_pattern", "auto_mapping", "base_model_name_or_path", "bias", "exclude_modules"),
    *("fan_in_fan_out", "inference_mode", "init_lora_weights", "layers_pattern"),
    *("layers_to_transform", "lora_alpha", "lora_dropout", "megatron_core", "peft_type"),
    *("peft_version", "qalora_group_size", "r", "rank_pattern", "revision", "target_modules"),
    *("target_parameters", "task_type", "trainable_token_indices", "use_rslora"),
}
PREFIX = "base_model.model."
LORA_A, LORA_B = ".lora_A.weight", ".lora_B.weight"
TOKEN_ROWS = ".token_adapter.trainable_tokens_delta"  # despite the name, the rows themselves
NESTED = ".base_layer"

Edit = Callable[[Tensor], Tensor]  # changes an fp32 weight, perhaps in place


class Mismatch(Exception):
    """The adapter's tensors do not match the model's by name or by shape."""


@dataclass(frozen=True)
class Lora:
    options: dict[str, Any]  # adapter_config.json
    tensors: Mapping[str, LazyTensor]  # by their names in the model, without PREFIX

    @property
    def is_plain(self) -> bool:
        """Whether this is LoRA on linear layers and experts, plus token rows, and nothing else."""
        options = self.options
        return (
            options.get("peft_type") == "LORA"
            and isinstance(options.get("lora_alpha"), int | float)
            and options.get("init_lora_weights", True) in (True, False, "gaussian")
            and not any(value for key, value in options.items() if key not in PLAIN_OPTIONS)
            and all(key.endswith((LORA_A, LORA_B, TOKEN_ROWS)) for key in self.tensors)
            and bool(self.tensors)
        )

    def edits(self, parameters: Mapping[str, LazyTensor], model: Any = None) -> dict[str, Edit]:
        """An edit for each adapted parameter. Without `model`, all modules must be nn.Linear."""
        edits: dict[str, Edit] = {}
        for key, tensor in self.tensors.items():
            if key.endswith(LORA_B):
                continue
            module = key.removesuffix(LORA_A).removesuffix(TOKEN_ROWS)
            name, transposed = self._target(module, model)
            if name not in parameters:
                raise Mismatch(f"the model has no {name}")
            shape = parameters[name].shape
            if key.endswith(TOKEN_ROWS):
                rows = self.token_rows(module)
                fits = tensor.shape == (len(rows), shape[-1]) and max(rows) < shape[0]
                edits[name] = partial(_set_rows, rows, tensor)
            else:
                up = self.tensors.get(module + LORA_B, tensor)
                matrix = shape[-2:][::-1] if transposed else shape[-2:]
                fits = up is not tensor and (up.shape[0], tensor.shape[1]) == matrix
                rank = tensor.shape[0] // math.prod(shape[:-2])
                edits[name] = partial(_add, tensor, up, self.scale(name, rank), transposed)
            if not fits:
                raise Mismatch(f"{key} does not fit {name}, of shape {shape}")
        return edits

    def token_rows(self, module: str) -> list[int]:
        indices = self.options.get("trainable_token_indices") or []
        if isinstance(indices, list):
            return indices
        # The last part is enough, and is all that matches if the adapter's keys were renamed.
        last = module.rpartition(".")[2]
        return next((rows for name, rows in indices.items() if name.rpartition(".")[2] == last), [])

    def _target(self, module: str, model: Any) -> tuple[str, bool]:
        """The parameter that a LoRA layer adapts, and whether that is (inputs, outputs)."""
        if model is None:
            return f"{module}.weight", False
        from transformers import Conv1D

        path = module.replace(NESTED, "")
        try:
            layer = model.get_submodule(path)
        except AttributeError:
            raise Mismatch(f"the model has no {path}") from None
        # PEFT wraps a module once for each of its `target_parameters`, the first one innermost.
        suffixes = tuple(f".{name}" for name in self.options.get("target_parameters") or ())
        own = (name for name, _ in layer.named_parameters(path, recurse=False))
        wrapped = [name for name in own if f".{name}".endswith(suffixes)][::-1]
        if (depth := module.count(NESTED)) >= len(wrapped):
            return f"{module}.weight", isinstance(layer, Conv1D)
        is_stack = model.get_parameter(wrapped[depth]).ndim == 3
        return wrapped[depth], is_stack and getattr(layer, "is_transposed", False)

    def scale(self, name: str, rank: int) -> float:
        key = name.removesuffix(".weight")
        patterns = (self.options.get("alpha_pattern") or {}).items()
        matches = (alpha for pattern, alpha in patterns if re.match(rf"(.*\.)?({pattern})$", key))
        alpha = next(matches, self.options["lora_alpha"])
        return alpha / (math.sqrt(rank) if self.options.get("use_rslora") else rank)


def read_lora(folder: Path) -> Lora:
    tensors = open_tensors(folder, adapters.weights_entry(folder))
    named = {key.removeprefix(PREFIX): tensor for key, tensor in tensors.items()}
    return Lora(adapters.read_options(folder), named)


def _set_rows(rows: list[int], values: LazyTensor, weight: Tensor) -> Tensor:
    weight[rows] = values.load().float()
    return weight


def _add(a: LazyTensor, b: LazyTensor, scale: float, transposed: bool, weight: Tensor) -> Tensor:
    """A linear layer is a stack of one expert. A is grouped by expert, and B interleaved."""
    stack = weight if weight.ndim == 3 else weight[None]
    down = a.load().float().unflatten(0, (len(stack), -1))
    up = b.load().float().unflatten(1, (-1, len(stack))).permute(2, 0, 1)
    stack.baddbmm_(*((down.mT, up.mT) if transposed else (up, down)), alpha=scale)
    return weight
