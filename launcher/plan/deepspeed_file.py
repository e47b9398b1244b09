"""`configs/deepspeed.json`, and the user's own file laid over it, as dotted keys."""

import json
from collections.abc import Iterator
from difflib import get_close_matches
from importlib.resources import files
from pathlib import Path
from typing import Any

from launcher.errors import LaunchError
from launcher.recipe import Recipe

LARGEST_FILE = 2**20  # bytes
ZERO = "zero_optimization."

# Keys and whole sections that follow from the recipe, each with the setting to use in its place.
OWNED = {
    "train_batch_size": "train.global_batch_size",
    "train_micro_batch_size_per_gpu": "train.gradient_accumulation",
    "gradient_accumulation_steps": "train.gradient_accumulation",
    "gradient_clipping": "train.max_grad_norm",
    "optimizer": "train.optimizer, train.learning_rate and train.weight_decay",
    "scheduler": "train.schedule and train.warmup",
    "seed": "train.seed",
    "bf16.enabled": "train.precision",
    "bfloat16": "train.precision",
    "fp16.enabled": "train.precision",
    "amp": "train.precision",
    "torch_autocast": "train.precision",
    "activation_checkpointing": "run.recompute",
    "checkpoint": "checkpoint.every and checkpoint.keep",
    "tensorboard": "report.tensorboard",
    "wandb": "report.wandb",
    ZERO + "stage": "run.zero",
    ZERO + "cpu_offload": "run.offload",
    ZERO + "offload_optimizer.device": "run.offload",
}
# What a user's file may set, with its type. These change speed, memory and logging only.
SWITCHES = {
    "wall_clock_breakdown",
    "memory_breakdown",
    "dump_state",
    "timers.throughput.enabled",
    "comms_logger.enabled",
    "comms_logger.verbose",
    "comms_logger.prof_all",
    "comms_logger.debug",
    ZERO + "allgather_partitions",
    ZERO + "contiguous_gradients",
    ZERO + "overlap_comm",
    ZERO + "reduce_scatter",
    ZERO + "round_robin_gradients",
    ZERO + "use_multi_rank_bucket_allreduce",
    ZERO + "offload_optimizer.pin_memory",
    ZERO + "stage3_gather_16bit_weights_on_model_save",
}
COUNTS = {  # and the range of each
    "steps_per_print": (1, 2**63),
    "fp16.initial_scale_power": (1, 32),
    "fp16.loss_scale_window": (1, 2**63),
    "fp16.hysteresis": (1, 100),
    ZERO + "reduce_bucket_size": (2, 2**63),
    ZERO + "allgather_bucket_size": (2, 2**63),
    ZERO + "sub_group_size": (1, 2**63),
    ZERO + "stage3_max_live_parameters": (0, 2**63),
    ZERO + "stage3_max_reuse_distance": (0, 2**63),
    ZERO + "stage3_prefetch_bucket_size": (0, 2**63),
    ZERO + "stage3_param_persistence_threshold": (0, 2**63),
}


def deepspeed_settings(recipe: Recipe) -> dict[str, Any]:
    """Raises LaunchError, naming each key, if the user's file cannot be used."""
    shipped = json.loads(files("launcher").joinpath("configs/deepspeed.json").read_bytes())
    settings = dict(_dotted(shipped))
    if not (name := recipe.run.deepspeed):
        return settings
    # Files written for transformers' Trainer say "auto" for what the trainer is to decide.
    stated = {key: value for key, value in _read(Path(name)).items() if value != "auto"}
    if faults := [f"\n  {key}: {why}" for key in stated if (why := _fault(key, stated, settings))]:
        raise LaunchError(f"run.deepspeed: {name} has keys that cannot be used:{''.join(faults)}")
    return settings | {key: int(v) if key in COUNTS else v for key, v in stated.items()}


def _read(path: Path) -> dict[str, Any]:
    try:
        with path.open("rb") as file:
            content = file.read(LARGEST_FILE + 1)
        if len(content) > LARGEST_FILE:
            raise ValueError("it is over 1 MiB")
        document = json.loads(content, object_pairs_hook=_without_repeats)
        if not isinstance(document, dict):
            raise ValueError("it must hold one JSON object")
        return dict(_dotted(document))
    except OSError as error:
        raise LaunchError(
            f"run.deepspeed: {path}: {error.strerror}. Give its path, or set run.deepspeed=null."
        ) from error
    except json.JSONDecodeError as error:
        raise LaunchError(
            f"run.deepspeed: {path} is not JSON ({error}). It must hold one object, with no "
            "comments or code fences."
        ) from error
    except (ValueError, RecursionError) as error:
        raise LaunchError(f"run.deepspeed: {path} is not a DeepSpeed file: {error}.") from error


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    section: dict[str, Any] = {}
    for key, value in pairs:
        if key in section:
            raise ValueError(f"`{key}` is given twice")
        section[key] = value
    return section


def _dotted(section: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in section.items():
        if isinstance(value, dict):
            yield from _dotted(value, f"{prefix}{key}.")
        else:
            yield prefix + key, value


def _fault(key: str, stated: dict[str, Any], shipped: dict[str, Any]) -> str | None:
    value = stated[key]
    if key in SWITCHES:
        return None if isinstance(value, bool) else "must be true or false."
    if key in COUNTS:
        least, most = COUNTS[key]
        if type(value) in (int, float) and least <= value <= most and value % 1 == 0:
            return None
        return f"must be a whole number from {least}" + (f" to {most}." if most < 2**63 else " up.")
    if key in shipped and value == shipped[key]:  # as in an edited copy of the shipped file
        return None
    if setting := next((OWNED[name] for name in OWNED if f"{key}.".startswith(f"{name}.")), None):
        return f"the recipe decides this. Remove it, and set {setting}."
    if near := get_close_matches(key, [*SWITCHES, *COUNTS], 1, cutoff=0.92):
        return f"no such key. Did you mean {near[0]}?"
    return "it could change the result, or what a checkpoint holds. Remove it."
