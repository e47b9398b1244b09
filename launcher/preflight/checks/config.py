"""Checks of config.json: that transformers can read it, and has a class to train."""

import copy
from typing import Any

from launcher.model import config as configs
from launcher.model import published
from launcher.model.config import CONFIG, text_values
from launcher.model.reading import FETCH_AGAIN, Json, is_id
from launcher.preflight.findings import Check, Findings, Refused, one_line
from launcher.preflight.folder import FolderFiles

ID_KEYS = ("bos_token_id", "eos_token_id", "pad_token_id")
LIMITS = {"vocab_size": 2**24, "hidden_size": 2**24, "num_hidden_layers": 2**12}


def read_config_file(source: FolderFiles, findings: Findings) -> Json:
    if CONFIG not in source:
        raise Refused(Check.DAMAGED_SETTINGS, CONFIG, f"It is missing. {FETCH_AGAIN}")
    values = source.settings(CONFIG, findings)
    for key, limit in LIMITS.items():
        value = text_values(values).get(key)
        if value is not None and not (is_id(value) and 0 < value < limit):
            message = f"{key} is {value!r}. Set it to the model's true size."
            raise Refused(Check.DAMAGED_SETTINGS, CONFIG, message)
    return values


def uses_own_code(values: Json, trusted: bool) -> bool:
    return bool(values.get("auto_map")) and (trusted or not configs.is_built_in(values))


def parse(values: Json, own_code: bool) -> Any:
    """The config as transformers' class holds it, or a refusal with the class's complaint."""
    try:
        return configs.parse_config(published.without_quantization(values), own_code=own_code)
    except Exception as error:  # config classes raise all kinds of errors on a wrong value
        message = f"transformers cannot read it: {one_line(error)} Correct that setting."
        raise Refused(Check.DAMAGED_SETTINGS, CONFIG, message) from error


def check_config(values: Json, findings: Findings, own_code: bool) -> Any:
    """Replace old names in `values`. Return the config, with the class's default token ids."""
    if not own_code and not configs.is_built_in(values):
        _repair_type(values, findings)
    without_ids = copy.deepcopy(values)  # a malformed id is repaired later
    for key in ID_KEYS:
        without_ids.pop(key, None)
        text_values(without_ids).pop(key, None)
    config = parse(without_ids, own_code)
    if not values.get("auto_map"):
        _repair_class(values, config, findings)
    return config


def _repair_type(values: Json, findings: Findings) -> None:
    declared, intended = values.get("model_type"), configs.intended_type(values)
    if intended is None:
        message = (
            f"The installed transformers does not know the model type {declared!r}. "
            "Correct it, or upgrade transformers."
        )
        raise Refused(Check.ARCHITECTURE, CONFIG, message)
    message = "model_type is not a name that transformers knows."
    findings.repair(Check.ARCHITECTURE, CONFIG, message, declared, intended)
    values["model_type"] = intended


def _repair_class(values: Json, config: Any, findings: Findings) -> None:
    declared, expected = configs.declared_class(values), configs.generating_class(config)
    if expected and declared.lower().endswith("forcausallm") and not configs.is_causal(declared):
        message = "architectures names a class that transformers does not have."
        findings.repair(Check.ARCHITECTURE, CONFIG, message, values["architectures"], [expected])
        values["architectures"] = [expected]


def why_untrainable(values: Json, config: Any, own_code: bool) -> str | None:
    """Why no recipe can train this model, or None if one can."""
    declared = configs.declared_class(values)
    if not own_code and (not configs.generating_class(config) or declared.endswith("MaskedLM")):
        name = declared or type(config).__name__.removesuffix("Config")
        return f"{name} is not a causal language model, so it cannot be trained here."
    return published.why_untrainable(values)
