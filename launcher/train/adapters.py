"""PEFT's LoRA adapters, held for the engine as one flat parameter.

DeepSpeed works on each parameter in every micro-batch. For the hundreds of small matrices of a 7B
model, that takes about as long as a fast GPU needs for the step itself.
"""

from collections.abc import Mapping
from typing import Any

import torch
from peft import LoraConfig, get_peft_model
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from launcher.errors import LaunchError
from launcher.recipe.schema import LoraSettings

# A state-space mixer uses the weights of its other layers directly, which would bypass an adapter.
STATE_SPACE_TARGETS = ["in_proj", "x_proj"]


def add_adapters(model: Any, settings: LoraSettings, rows: list[int]) -> Any:
    """Wrap `model`. `rows` are the token ids to train in both the embedding and the head."""
    names = {module: name for name, module in model.named_modules()}
    targets: Any = settings.targets
    if targets == "all-linear" and "mamba" in model.config.model_type:
        targets = STATE_SPACE_TARGETS
    _check_targets(targets, names)
    ends = [model.get_input_embeddings()]
    if model.get_output_embeddings().weight is not ends[0].weight:
        ends.append(model.get_output_embeddings())
    config = LoraConfig(
        task_type="CAUSAL_LM",
        r=settings.rank,
        lora_alpha=int(settings.alpha) if settings.alpha % 1 == 0 else settings.alpha,
        lora_dropout=settings.dropout,
        target_modules=targets,
        fan_in_fan_out=any(isinstance(module, Conv1D) for module in names),
        trainable_token_indices={names[end]: rows for end in ends} if rows else None,
    )
    try:
        return get_peft_model(model, config)
    except ValueError as error:
        raise LaunchError(f"lora.targets: {error} Name linear layers only.") from error


def _check_targets(targets: str | list[str], names: Mapping[nn.Module, str]) -> None:
    """PEFT accepts a misspelt name as long as another one matches."""
    for target in [] if isinstance(targets, str) else targets:
        if not any(f".{name}".endswith(f".{target}") for name in names.values()):
            linears = (
                name for module, name in names.items() if isinstance(module, nn.Linear | Conv1D)
            )
            known = ", ".join(sorted({name.rpartition(".")[2] for name in linears}))
            raise LaunchError(f"lora.targets: the model has no `{target}`. Choose from {known}.")


class AdapterBank:
    """Takes the A and B matrices out of their modules, and lends them back as views."""

    def __init__(self, model: nn.Module) -> None:
        self.homes: dict[str, Any] = {
            f"{name}.weight": module
            for name, module in model.named_modules()
            if name.endswith(("lora_A.default", "lora_B.default"))
        }
        self.shapes = [module.weight.shape for module in self.homes.values()]

    def take(self) -> nn.Parameter:
        matrices = [module.weight.detach().float().flatten() for module in self.homes.values()]
        for module in self.homes.values():
            del module.weight
        return nn.Parameter(torch.cat(matrices))

    def split(self, flat: Tensor) -> dict[str, Tensor]:
        parts = flat.split([shape.numel() for shape in self.shapes])
        named = zip(self.homes, parts, self.shapes, strict=True)
        return {name: part.view(shape) for name, part, shape in named}

    def lend(self, flat: Tensor) -> None:
        for module, matrix in zip(self.homes.values(), self.split(flat).values(), strict=True):
            vars(module)["weight"] = matrix
