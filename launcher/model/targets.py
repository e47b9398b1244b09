"""Which weights get adapters, and which are quantized. The plan, training and exports ask here."""

__lazy_modules__ = ["torch", "transformers"]

from dataclasses import dataclass
from functools import lru_cache
from itertools import cycle
from typing import Any

import torch
import transformers

from launcher.errors import LaunchError
from launcher.model import skeleton
from launcher.model.shape import ModelShape, linear_size
from launcher.recipe.schema import LoraSettings

# What users call the two matrices of a stack of experts, from when each was a linear layer.
EXPERT_NAMES = ({"gate_up_proj", "gate_proj", "up_proj", "w1", "w3"}, {"down_proj", "w2"})
# A sparse attention's indexer only selects keys, nothing reads a pooler's output, and ERNIE's
# vision experts get only image tokens.
IDLE_PARTS = {"indexer", "pooler", "vision_moe"}
DROPPED = "PEFT would drop it on loading"


@dataclass(frozen=True)
class Targets:
    modules: list[str]  # PEFT's `target_modules`
    experts: list[str]  # PEFT's `target_parameters`
    expert_rank: int
    parameters: int  # in all of the adapters


def adapter_targets(shape: ModelShape, settings: LoraSettings) -> Targets:
    model, dropped = shape.model, _dropped_by_peft(shape)
    barred = dict.fromkeys(dropped, DROPPED) | _without_adapters(model)
    linears = {name: m for name, m in model.named_modules() if skeleton.is_linear(m)}
    stacked_names = zip(shape.expert_matrices, cycle(EXPERT_NAMES))
    matrices = {name: each for name, each in stacked_names if name.rpartition(".")[0] not in barred}
    if settings.targets == "all-linear":
        modules = {name: m for name, m in _text_linears(model).items() if name not in barred}
        experts = list(matrices)
    else:
        tables = {n: m for n, m in model.named_modules() if isinstance(m, torch.nn.Embedding)}
        allowed = {name: m for name, m in (linears | tables).items() if name not in barred}
        for target in settings.targets:
            if not any(_matches(name, [target], matrices) for name in [*allowed, *matrices]):
                raise _no_such_target(target, barred, [*(linears.keys() - barred), *matrices])
        modules = {name: m for name, m in allowed.items() if _matches(name, settings.targets, {})}
        experts = [name for name in matrices if _matches(name, settings.targets, matrices)]
    if not modules and not experts:
        cause = "this model has no layer that takes an adapter" + (
            f": {DROPPED}" if dropped else ""
        )
        raise LaunchError(f"method: {cause}. Use `full`.")

    # A token then passes through the same rank in all, however many experts it visits.
    expert_rank = max(1, settings.rank // max(1, shape.experts_per_token))
    count = settings.rank * sum(sum(module.weight.shape) for module in modules.values())
    for name in experts:
        stacked, rows, columns = shape.tensors[name]
        count += expert_rank * stacked * (rows + columns)
    return Targets(_for_peft(shape, list(modules)), experts, expert_rank, count)


def _matches(name: str, targets: list[str], aliases: dict[str, set[str]]) -> bool:
    parent = name.rpartition(".")[0]
    spellings = [name, *(f"{parent}.{alias}" for alias in aliases.get(name, ()))]
    spellings += [parent] if name in aliases else []
    return any(f".{each}".endswith(f".{target}") for each in spellings for target in targets)


def _leaves(names: list[str]) -> list[str]:
    return sorted({name.rpartition(".")[2] for name in names})


def _no_such_target(target: str, barred: dict[str, str], known: list[str]) -> LaunchError:
    reason = next((why for name, why in barred.items() if _matches(name, [target], {})), None)
    cause = f"`{target}` takes no adapter: {reason}" if reason else f"the model has no `{target}`"
    return LaunchError(f"lora.targets: {cause}. Choose from {', '.join(_leaves(known))}.")


def _for_peft(shape: ModelShape, names: list[str]) -> list[str]:
    """Last names such as `q_proj`, unless PEFT would find those elsewhere in the whole model."""
    leaves = _leaves(names)
    found = [name for name, _ in shape.model.named_modules() if name.rpartition(".")[2] in leaves]
    is_exact = len(found) == len(names) and not shape.tower_parameters and not shape.experts
    return leaves if is_exact else names


def _text_linears(model: Any) -> dict[str, Any]:
    """Every linear layer that text passes through, but the head."""
    if model.config.get_text_config() is not model.config:
        parts = [skeleton.decoder_of(model)]
    else:  # some flat configs have a tower inside the decoder
        parts = skeleton.layers_of(model) if model.config.sub_configs else [model]
    inside = {module for part in parts for module in part.modules()}
    inside.discard(model.get_output_embeddings())
    return {name: m for name, m in model.named_modules() if m in inside and skeleton.is_linear(m)}


def _used_directly(model: Any) -> dict[str, str]:
    """Layers that stay as they are published, each with the reason."""
    found = dict.fromkeys(skeleton.routers_of(model), "routers stay frozen")
    for name, module in model.named_modules():
        if hasattr(module, "A_log") and hasattr(module, "D"):
            reason = "a state-space mixer reads its weight directly"
            found |= dict.fromkeys([f"{name}.out_proj", f"{name}.dt_proj"], reason)
        elif "altup" in name.split("."):
            found[name] = "AltUp reads its weight directly"
    return found


def _without_adapters(model: Any) -> dict[str, str]:
    idle = [name for name, _ in model.named_modules() if IDLE_PARTS & {*name.split(".")}]
    for name, module in model.named_modules():
        # Cross-attention is skipped where there is no image.
        if "CrossAttention" in type(module).__name__ or name.endswith(".encoder_attn"):
            idle += [inner for inner, _ in module.named_modules(prefix=name)]
    odd = [name for name, module in model.named_modules() if _is_odd_linear(module)]
    barred = dict.fromkeys(idle, "no gradient reaches it")
    return barred | dict.fromkeys(odd, "it is not one plain product") | _used_directly(model)


@lru_cache(maxsize=8)  # the planner asks again for each job that it considers
def _dropped_by_peft(shape: ModelShape) -> list[str]:
    """The modules whose adapters PEFT would not load back.

    It applies transformers' renamings of checkpoints to an adapter's tensors too, and a few of
    those also match a name that is already right.
    """
    from transformers.conversion_mapping import get_checkpoint_conversion_mapping

    if get_checkpoint_conversion_mapping(shape.model.config.model_type) is None:
        return []  # PEFT's own test, which here saves importing it
    from peft import LoraConfig
    from peft.utils import transformers_weight_conversion as conversion

    linears = [name for name, m in shape.model.named_modules() if skeleton.is_linear(m)]
    keys = {f"base_model.model.{n}.lora_B.weight": n for n in [*linears, *shape.expert_stacks]}
    saved = dict.fromkeys(keys, torch.empty(1, 1, device="meta"))
    convert = conversion.convert_peft_adapter_state_dict_for_transformers
    loaded = convert(shape.model, LoraConfig(), saved, "default")
    return [name for key, name in keys.items() if key not in loaded]


def _is_odd_linear(module: Any) -> bool:
    """A subclass whose output has another shape, as DeepSeek-V4's grouped projection has."""
    if not isinstance(module, torch.nn.Linear) or type(module).forward is torch.nn.Linear.forward:
        return False
    try:
        output = module(module.weight.new_empty(1, 1, module.in_features))
        return output.shape != (1, 1, module.out_features)
    except (RuntimeError, TypeError, AttributeError):
        return True


def quantizable_linears(model: Any) -> dict[str, Any]:
    """The linear layers that QLoRA holds in 4 bits and `int8` in 8, by module name."""
    direct = _used_directly(model)
    in_fp32 = set(model._keep_in_fp32_modules or ())  # transformers has no public name for it
    return {
        name: module
        for name, module in _text_linears(model).items()
        if type(module) in (torch.nn.Linear, transformers.Conv1D)
        and name not in direct
        and in_fp32.isdisjoint(name.split("."))
        and min(linear_size(module)) > 1
    }


def nf4_weights(shape: ModelShape, with_experts: bool = True) -> dict[str, bool]:
    """The parameters that QLoRA rounds to NF4, and whether each is stored transposed.

    Weights that are published in 4 bits stay as they are.
    """
    linears = {} if shape.quantization == "bnb4" else quantizable_linears(shape.model)
    weights = {f"{name}.weight": type(m) is transformers.Conv1D for name, m in linears.items()}
    experts = shape.expert_matrices if with_experts and shape.quantization != "mxfp4" else []
    return weights | dict.fromkeys(experts, False)
