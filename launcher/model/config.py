"""A model's config, read by transformers' own classes. Nothing here needs torch."""

import json
import os
import sys
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from launcher.model.reading import Json, is_id
from launcher.model.traits import traits_of

CONFIG = "config.json"
# Most classes map their own spelling to the first of these.
CONTEXT_KEYS: tuple[str, ...] = (
    "max_position_embeddings",
    "max_seq_len",
    "max_sequence_length",
    "seq_length",
)


def import_without_torch() -> None:
    """Import transformers for configs and tokenizers only, in a quarter of the usual time.

    For commands that load no model: transformers believes that torch is absent from then on.
    """
    if "torch" in sys.modules or "transformers" in sys.modules:
        return
    os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")  # "PyTorch was not found"
    sys.modules["torch"] = None  # type: ignore[assignment]
    try:
        import transformers  # noqa: F401
    finally:
        del sys.modules["torch"]


def read_config(folder: Path, trust_remote_code: bool = False) -> Any:
    """The config of a folder that has passed the preflight.

    Dimensions are in its `get_text_config()`, which is the config itself unless that is nested.
    """
    from transformers import AutoConfig

    return AutoConfig.from_pretrained(folder, trust_remote_code=trust_remote_code)


def parse_config(values: Json, *, own_code: bool = False) -> Any:
    """The contents of a config.json, with its class's defaults. No folder's code is run.

    So a model that has its `own_code`, or that transformers lacks, gets the stated values only.
    """
    from transformers import PreTrainedConfig

    if own_code or not is_built_in(values):
        config = PreTrainedConfig()
        vars(config).update(values)
        for key in {"decoder", "generator", "text_encoder", "text_config"} & values.keys():
            del vars(config)[key]  # `get_text_config` would return these as they are
        if (text := text_values(values)) is not values:
            config.text_config = parse_config(text, own_code=True)
        return config
    # Through a file, because only that path decodes floats such as {"__float__": "Infinity"}.
    with TemporaryDirectory() as folder, quietly():
        Path(folder, CONFIG).write_text(json.dumps(values))
        return read_config(Path(folder))


def text_values(values: Json) -> Json:
    """The language model's part of a config.json, which multimodal models nest."""
    nested = values.get("text_config")
    return nested if isinstance(nested, dict) else values


def context_length(config: Any) -> int | None:
    """The longest sequence that the model takes. None if it has no limit, as Mamba and BLOOM."""
    text = config.get_text_config()
    kind, keys = type(text), CONTEXT_KEYS
    if kind.model_type:  # a built-in class ignores the keys that it does not declare
        keys = tuple(key for key in keys if hasattr(kind, key) or key in kind.attribute_map)
    stated = (getattr(text, key, None) for key in keys)
    limit = next((limit for limit in stated if is_id(limit) and limit), None)
    if limit and traits_of(kind.model_type).positions_follow_pad_id:
        return limit - (text.pad_token_id or 0) - 1
    return limit


def is_built_in(values: Json) -> bool:
    from transformers import CONFIG_MAPPING

    return str(values.get("model_type")) in CONFIG_MAPPING


def intended_type(values: Json) -> str | None:
    """The built-in type that a config means, if it writes that in capitals or leaves it out."""
    from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES as causal

    if declared := values.get("model_type"):
        return str(declared).lower() if is_built_in({"model_type": str(declared).lower()}) else None
    named = declared_class(values).lower()
    return next((kind for kind, name in causal.items() if name.lower() == named), None)


def declared_class(values: Json) -> str:
    names = values.get("architectures")
    return str(names[0]) if names and isinstance(names, list) else ""


def is_causal(class_name: str) -> bool:
    from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES as causal

    return class_name in causal.values()


def generating_class(config: Any) -> str | None:
    """The name of the built-in class that generates text from this config, if there is one."""
    from transformers.models.auto.modeling_auto import (
        MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
        MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
    )

    if config.is_encoder_decoder:  # first, since `get_text_config` raises for some of these
        return None
    names = dict(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)
    if config.get_text_config() is not config:
        names |= MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES
    return names.get(config.model_type)


def registered_tokenizer(values: Json) -> tuple[str | None, bool]:
    """The model type's tokenizer class, and whether AutoTokenizer forces it on every folder."""
    from transformers.models.auto import tokenization_auto as auto

    kind = str(values.get("model_type"))
    forced = kind in auto.MODELS_WITH_INCORRECT_HUB_TOKENIZER_CLASS
    return auto.TOKENIZER_MAPPING_NAMES.get(kind), forced


@contextmanager
def quietly() -> Iterator[None]:
    """Hide transformers' warnings and progress bars while it is being asked a question."""
    from transformers import logging

    with warnings.catch_warnings(action="ignore"), ExitStack() as restore:
        restore.callback(logging.set_verbosity, logging.get_verbosity())
        logging.set_verbosity(logging.CRITICAL)
        if logging.is_progress_bar_enabled():
            restore.callback(logging.enable_progress_bar)
            logging.disable_progress_bar()
        yield
