"""A model's config, read by transformers' own classes. Nothing here needs torch."""

import json
import os
import sys
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from launcher.model.reading import Json, is_id

CONFIG = "config.json"
# Most classes map their own spelling to the first of these.
CONTEXT_KEYS = ("max_position_embeddings", "max_seq_len", "max_sequence_length", "seq_length")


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


def parse_config(values: Json) -> Any:
    """The contents of a config.json, with its class's defaults. No folder's code is run.

    A model type that transformers lacks gets the base class, which holds the stated values only.
    """
    from transformers import CONFIG_MAPPING, PreTrainedConfig

    # Through a file, because only that path decodes floats such as {"__float__": "Infinity"}.
    with TemporaryDirectory() as folder:
        Path(folder, CONFIG).write_text(json.dumps(values))
        if str(values.get("model_type")) in CONFIG_MAPPING:
            return read_config(Path(folder))
        config = PreTrainedConfig.from_json_file(Path(folder, CONFIG))
    if isinstance(values.get("text_config"), dict):
        config.text_config = parse_config(values["text_config"])
    return config


def context_length(config: Any) -> int | None:
    """The longest sequence that the model takes. None if it has no limit, as Mamba and BLOOM."""
    text = config.get_text_config()
    stated = (getattr(text, key, None) for key in CONTEXT_KEYS)
    return next((limit for limit in stated if is_id(limit) and limit), None)
