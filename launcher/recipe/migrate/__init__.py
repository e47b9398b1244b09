"""Another tool's SFT config, as a recipe."""

from pathlib import Path

from launcher.errors import LaunchError
from launcher.recipe.document import read_document
from launcher.recipe.migrate.conversion import Conversion
from launcher.recipe.migrate.tools import from_axolotl, from_llama_factory, from_trl

ONLY_IN_LLAMA_FACTORY = {"stage", "finetuning_type", "template", "cutoff_len", "dataset"}


def convert(path: Path) -> Conversion:
    values = read_document(path).value
    values = values if isinstance(values, dict) else {}
    if "base_model" in values:
        tool, carry = "Axolotl", from_axolotl
    elif "model_name_or_path" not in values:
        raise LaunchError(
            f"{path}: names no model, so it is not a config of Axolotl (`base_model`), "
            "LLaMA-Factory or TRL (`model_name_or_path`). Add that line."
        )
    elif values.keys() & ONLY_IN_LLAMA_FACTORY:
        tool, carry = "LLaMA-Factory", from_llama_factory
    else:
        tool, carry = "TRL", from_trl
    conversion = Conversion(
        path, tool, {k: v for k, v in values.items() if v not in (None, [], {})}
    )
    carry(conversion)
    conversion.finish()
    return conversion
