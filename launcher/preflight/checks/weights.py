"""Checks of the weights: that the files are whole, and hold what config.json describes."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from launcher.errors import LaunchError
from launcher.hub import Location
from launcher.model import adapter as adapters
from launcher.model import mismatch
from launcher.model.config import CONFIG
from launcher.model.headers import ENTRIES, DamagedWeights, TensorInfo, list_tensors, read_index
from launcher.model.pickled import is_legacy
from launcher.model.reading import FETCH_AGAIN, Json
from launcher.preflight.findings import Check, Findings, Refused, one_line

OWN_CONFIG = "Use the config.json that belongs to these weights."


def files_to_download(location: Location) -> list[str]:
    """The files of one weight format that are not in the cache yet."""
    entry = next((name for name in (*ENTRIES, *adapters.ENTRIES) if name in location.listing), None)
    if entry is None:
        return []
    names = set(read_index(location.folder / entry).values()) if ".json" in entry else {entry}
    if absent := sorted(names - set(location.listing)):
        message = f"{entry} names it, and {location.repository} does not hold it."
        raise Refused(Check.DAMAGED_WEIGHTS, absent[0], message)
    return sorted(name for name in names if not (location.folder / name).exists())


def check_weight_files(
    folder: Path, findings: Findings, entries: tuple[str, ...] = ENTRIES, *, required: bool = True
) -> tuple[str, dict[str, TensorInfo]]:
    """The first sound weight file or index among `entries`, and its tensors."""
    damage: list[DamagedWeights] = []
    for entry in [name for name in entries if (folder / name).exists()] or entries[:1]:
        try:
            tensors = list_tensors(folder, entry)
        except DamagedWeights as error:
            damage.append(error)
            continue
        for found in damage:
            outcome = f"{entry} is used"
            findings.repair(Check.DAMAGED_WEIGHTS, found.file, found.reason, "damaged", outcome)
        if old := next(filter(is_legacy, sorted({t.file for t in tensors.values()})), None):
            message = "It was saved in the format of PyTorch before 1.6."
            findings.repair(Check.OLD_WEIGHTS_FORMAT, old.name, message, ".bin", ".safetensors")
        return entry, tensors
    if required or (folder / damage[0].file).exists():
        raise damage[0]
    message = "The weights are not here, so they are unchecked."
    findings.note(Check.DAMAGED_WEIGHTS, entries[0], message)
    return entries[0], {}


def unquantized_shapes(values: Json, folder: Path, entry: str) -> dict[str, mismatch.Shape]:
    """The tensors of a quantized folder, as its unquantized checkpoint would list them."""
    from launcher.model.quantized import dequantized
    from launcher.model.weights import open_tensors

    try:
        return {
            name: t.shape for name, t in dequantized(values, open_tensors(folder, entry)).items()
        }
    except LaunchError as error:
        raise Refused(Check.WEIGHTS_MISMATCH, entry, str(error)) from error
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        message = f"Its tensors are not in the format that config.json names. {FETCH_AGAIN}"
        raise Refused(Check.WEIGHTS_MISMATCH, entry, message) from error


def can_check_tensors(values: Json) -> bool:
    """False in `launch preview`, which hides torch because it only needs the tokenizer."""
    from transformers import is_torch_available

    return not mismatch.needs_torch(values) or is_torch_available()


def check_tensors(
    values: Json, config: Any, shapes: Mapping[str, mismatch.Shape], entry: str, findings: Findings
) -> None:
    """The model must build, and find each of its tensors in `shapes` unless that is empty."""
    try:
        if mismatch.needs_torch(values):
            found = mismatch.compare_by_loading(config, shapes)
        else:
            found = mismatch.compare_with_list(config, shapes) if shapes else mismatch.Mismatch()
    except Exception as error:  # model classes raise all kinds of errors on a wrong value
        message = f"transformers cannot build the model: {one_line(error)} Correct that setting."
        raise Refused(Check.DAMAGED_SETTINGS, CONFIG, message) from error

    if count := mismatch.layers_beyond(config, found.unused):
        described = config.get_text_config().num_hidden_layers
        message = f"It describes {described} layers, and {entry} holds {count}. {OWN_CONFIG}"
        raise Refused(Check.WEIGHTS_MISMATCH, CONFIG, message)
    for name, (stored, described) in found.misshapen.items():
        message = f"{name} is {list(stored)}, and config.json describes {list(described)}."
        raise Refused(Check.WEIGHTS_MISMATCH, entry, f"{message} {OWN_CONFIG}")
    if found.missing:
        remedy = f"{FETCH_AGAIN} If it is whole, config.json belongs to another model."
        if all(name.endswith("lm_head.weight") for name in found.missing):
            remedy = "Use the full checkpoint, or set tie_word_embeddings if the head was tied."
        message = f"It lacks {_some(found.missing)}, which would start from random values."
        raise Refused(Check.WEIGHTS_MISMATCH, entry, f"{message} {remedy}")
    if found.unused:
        message = f"The model has no place for {_some(found.unused)}, which training ignores."
        findings.note(Check.WEIGHTS_MISMATCH, entry, message)


def _some(names: list[str]) -> str:
    return names[0] + (f" and {len(names) - 1:,} more" if names[1:] else "")
