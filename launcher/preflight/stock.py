"""Questions for transformers' tokenizer classes.

transformers 5 rebuilds a tokenizer from its class, and keeps only the vocabulary and the merges.
"""

import inspect
import json
from collections.abc import Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from launcher.model.config import quietly, registered_tokenizer
from launcher.model.reading import Json
from launcher.tokenizer.spec import is_byte_level, library_errors, steps

GENERIC = "PreTrainedTokenizerFast"
AS_STORED = ("TokenizersBackend", "PythonBackend", "PreTrainedTokenizer", "MistralCommonBackend")
ROLES = ("bos_token", "eos_token", "unk_token", "pad_token")


def find_class(name: str) -> Any:
    """transformers' tokenizer class of this name, or None."""
    from transformers.models.auto.tokenization_auto import tokenizer_class_from_name

    is_tokenizer = name.isidentifier() and name.endswith(("Tokenizer", "TokenizerFast", "Backend"))
    with quietly():
        return tokenizer_class_from_name(name) if is_tokenizer else None


def respelled(name: str) -> str:
    """The class that `name` means, if it differs only by case, as LLaMATokenizer does."""
    from transformers.models.auto.tokenization_auto import TOKENIZER_MAPPING_NAMES

    known = {
        found.lower(): found
        for found in (*TOKENIZER_MAPPING_NAMES.values(), "LlamaTokenizer")
        if found
    }
    return known.get(name.lower().removesuffix("fast"), name)


def class_used(declared: str | None, config: Json, spec: Json | None = None) -> str:
    """The class that AutoTokenizer picks; GENERIC for any that reads tokenizer.json as stored."""
    registered, forced = registered_tokenizer(config)
    name = ((registered if forced else declared or registered) or GENERIC).removesuffix("Fast")
    misnamed = name == "LlamaTokenizer" and declared and spec and is_byte_level(spec)
    if not forced and (registered in AS_STORED or misnamed):
        return GENERIC
    found = None if name in AS_STORED else find_class(name)
    return name if found and found.__name__ not in AS_STORED else GENERIC


def default_tokens(name: str) -> dict[str, str]:
    """The special tokens that a class assumes where the settings name none."""
    parameters = inspect.signature(find_class(name).__init__).parameters
    defaults = {role: parameters[role].default for role in ROLES if role in parameters}
    return {role: text for role, text in defaults.items() if isinstance(text, str)}


def _flags(settings: Json) -> Json:
    """The settings that can change a class's rules, such as add_prefix_space and legacy."""
    return {key: value for key, value in settings.items() if isinstance(value, bool)}


def _empty_spec(name: str, settings: Json) -> Json | None:
    """The tokenizer.json of a class without a vocabulary, which shows the class's own rules."""
    try:
        with quietly():
            return json.loads(find_class(name)(**_flags(settings)).backend_tokenizer.to_str())
    except Exception:  # noqa: BLE001  It is unknown, or cannot be built without its files.
        return None


def byte_level_rules(name: str, settings: Json) -> Json | None:
    """The normalizer and pre-tokenizer that a class gives a vocab.json, if it is byte-level."""
    spec = _empty_spec(name, settings)
    if spec is None or not is_byte_level(spec):
        return None
    return {part: spec[part] for part in ("normalizer", "pre_tokenizer")}


def keeps_rules(name: str, spec: Json, settings: Json) -> bool:
    """Whether a class has just the rules of `spec`. This is far quicker than `class_ids`."""

    def rules(spec: Json) -> object:
        parts = steps(spec.get("normalizer")) + steps(spec.get("pre_tokenizer"))
        options = {k: v for k, v in spec["model"].items() if v and k not in ("vocab", "merges")}
        return options, [part | {"trim_offsets": None} for part in parts]

    own = _empty_spec(name, settings)
    return own is not None and rules(own) == rules(spec)


def class_ids(
    name: str, content: bytes, settings: Json, texts: Sequence[str]
) -> list[list[int]] | None:
    """The ids that a class gives with `content` as its tokenizer.json. None if it fails."""
    try:
        with TemporaryDirectory() as folder, quietly(), library_errors():
            Path(folder, "tokenizer.json").write_bytes(content)
            Path(folder, "tokenizer_config.json").write_text(json.dumps(_flags(settings)))
            return encode(find_class(name).from_pretrained(folder), texts)
    except Exception:  # noqa: BLE001  Any failure is the answer.
        return None


def encode(tokenizer: Any, texts: Sequence[str]) -> list[list[int]]:
    return [tokenizer.encode(text, add_special_tokens=False, verbose=False) for text in texts]
