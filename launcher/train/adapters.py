"""PEFT's LoRA adapters, held for the engine as one flat parameter.

DeepSpeed works on each parameter in every micro-batch. For the hundreds of small matrices of a 7B
model, that takes about as long as a fast GPU needs for the step itself.
"""

import json
from contextlib import suppress
from itertools import accumulate
from typing import Any

import torch
from peft import LoraConfig, get_peft_model
from peft.tuners.lora import LoraLayer
from torch import Tensor, nn
from transformers import Conv1D

from launcher.errors import LaunchError
from launcher.model import provenance
from launcher.model.adapter import CONFIG
from launcher.model.shape import ModelShape
from launcher.model.skeleton import name_in_wrapper
from launcher.model.targets import adapter_targets
from launcher.recipe import Recipe
from launcher.run.checkpoints import checkpoint_path, saved_steps
from launcher.run.folder import RunFolder
from launcher.train.layers.joined import JoinedAdapters, in_series, join

PLACEMENT = ("target_modules", "target_parameters", "rank_pattern", "alpha_pattern")


def add_adapters(model: Any, shape: ModelShape, recipe: Recipe, token_ids: list[int]) -> Any:
    """Wrap `model`. The vectors of `token_ids` are trained in the embedding and the head."""
    settings, placement = recipe.lora, _placement(shape, recipe)
    names = {module: name for name, module in model.named_modules()}
    ends = [model.get_input_embeddings()]
    if model.get_output_embeddings().weight is not ends[0].weight:
        ends.append(model.get_output_embeddings())
    config = LoraConfig(
        task_type="CAUSAL_LM",
        r=settings.rank,
        lora_alpha=_plain(settings.alpha),
        # PEFT refuses dropout for adapters on experts, so it is set below.
        lora_dropout=0.0,
        fan_in_fan_out=any(isinstance(module, Conv1D) for module in names),
        trainable_token_indices={names[end]: token_ids for end in ends} if token_ids else None,
        **placement,
    )
    try:
        model = get_peft_model(model, config)
    except ValueError as error:
        raise LaunchError(f"lora.targets: {error} Name linear layers only.") from error
    # PEFT shortens the list to endings, which might also match in the towers that are not here.
    config.target_modules = placement["target_modules"]
    if settings.dropout:
        config.lora_dropout = settings.dropout
        for layer in [module for module in model.modules() if isinstance(module, LoraLayer)]:
            layer.lora_dropout["default"] = nn.Dropout(settings.dropout)
    return model


def _saved_earlier(recipe: Recipe, name: str) -> dict[str, Any] | None:
    """A settings file from the run's checkpoints. A resumed run keeps what it began with."""
    run = RunFolder(recipe.output)
    for step in saved_steps(run):
        with suppress(OSError, ValueError, TypeError):  # a damaged checkpoint
            return dict(json.loads((checkpoint_path(run, step) / name).read_bytes()))
    return None


def rounds_experts(recipe: Recipe) -> bool:
    if recipe.method != "qlora":
        return False
    saved = _saved_earlier(recipe, provenance.FILE_NAME)
    return saved is None or bool(saved.get("rounds_experts"))


def _placement(shape: ModelShape, recipe: Recipe) -> dict[str, Any]:
    """Where the adapters go, as PEFT's options."""
    if (saved := _saved_earlier(recipe, CONFIG)) and saved.keys() >= set(PLACEMENT):
        if isinstance(names := saved["target_modules"], list):
            saved["target_modules"] = [name_in_wrapper(shape.model, name) for name in names]
        return {key: saved[key] for key in PLACEMENT}
    targets = adapter_targets(shape, recipe.lora)
    endings = sorted({".".join(name.split(".")[-2:]) for name in targets.experts})
    alpha = recipe.lora.alpha * targets.expert_rank / recipe.lora.rank  # the same scale
    return {
        "target_modules": targets.modules,
        "target_parameters": targets.experts or None,
        "rank_pattern": dict.fromkeys(endings, targets.expert_rank),
        "alpha_pattern": dict.fromkeys(endings, _plain(alpha)),
    }


def _plain(number: float) -> float:
    return int(number) if number % 1 == 0 else number


class AdapterBank:
    """Takes the A and B matrices out of their modules, and lends them back as views."""

    def __init__(self, model: nn.Module) -> None:
        self.homes: dict[str, Any] = {
            f"{name}.weight": module
            for name, module in model.named_modules()
            if name.endswith(("lora_A.default", "lora_B.default"))
        }
        self.shapes = {name: module.weight.shape for name, module in self.homes.items()}
        self.sizes = {name: shape.numel() for name, shape in self.shapes.items()}
        self.lend_to([])

    def take(self) -> nn.Parameter:
        matrices = [module.weight.detach().float().flatten() for module in self.homes.values()]
        for module in self.homes.values():
            del module.weight
        return nn.Parameter(torch.cat(matrices))

    def views(self, flat: Tensor) -> dict[str, Tensor]:
        named = zip(self.sizes, flat.split(list(self.sizes.values())), strict=True)
        return {name: part.view(self.shapes[name]) for name, part in named}

    def lend_to(self, joined: list[JoinedAdapters]) -> None:
        """From now on, these get their modules' matrices, and those modules have no weight."""
        starts = accumulate(self.sizes.values(), initial=0)
        self._series = in_series(joined, dict(zip(self.homes.values(), starts, strict=False)))
        taken = {module for each in joined for module in each.modules}
        for module in taken:
            vars(module).pop("weight", None)
        self._others = {name: module for name, module in self.homes.items() if module not in taken}

    def lend(self, flat: Tensor) -> None:
        join(flat, self._series)
        views = self.views(flat) if self._others else {}
        for name, module in self._others.items():
            vars(module)["weight"] = views[name]
