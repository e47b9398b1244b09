"""Another tool's SFT config, as a recipe."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from launcher.errors import LaunchError
from launcher.recipe.document import read_document
from launcher.recipe.migrate.axolotl import from_axolotl
from launcher.recipe.migrate.conversion import Conversion
from launcher.recipe.migrate.llama_factory import from_llama_factory, from_llama_factory_v1
from launcher.recipe.migrate.trl import from_trl

ONLY_IN_LLAMA_FACTORY = {"stage", "finetuning_type", "template", "cutoff_len", "dataset"}


def convert(path: Path, out: Path) -> Conversion:
    """`out` is where the recipe will be. Files that it needs are named after it."""
    values = read_document(path).value
    values = values if isinstance(values, dict) else {}
    tool, carry = _tool_of(path, values)
    stated = {key: value for key, value in values.items() if value not in (None, [], {})}
    conversion = Conversion(path, out, tool, stated)
    carry(conversion)
    conversion.finish()
    return conversion


def _tool_of(path: Path, values: dict[str, Any]) -> tuple[str, Callable[[Conversion], None]]:
    if "base_model" in values:
        return "Axolotl", from_axolotl
    if "model_name_or_path" in values:
        if values.keys() & ONLY_IN_LLAMA_FACTORY:
            return "LLaMA-Factory", from_llama_factory
        return "TRL", from_trl
    if "model" in values and values.keys() & {"train_dataset", "peft_config"}:
        return "LLaMA-Factory v1", from_llama_factory_v1
    if "model" in values and "data" in values:
        raise LaunchError(f"{path}: looks like a recipe already. Try `launch plan {path}`.")
    raise LaunchError(
        f"{path}: is not a training config of Axolotl (which has `base_model`), of LLaMA-Factory "
        "or TRL (`model_name_or_path`), or of LLaMA-Factory v1 (`model` and `train_dataset`)."
    )
