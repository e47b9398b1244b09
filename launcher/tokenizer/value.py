"""A tokenizer as a value: the bytes of every file that it was read from."""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import tokenizers

TEMPLATE, PROCESSOR_TEMPLATE = "chat_template.jinja", "chat_template.json"
FILE_NAMES = (
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    TEMPLATE,
    PROCESSOR_TEMPLATE,
    "tokenizer.model",
    "vocab.json",
    "merges.txt",
)
NAMED_TEMPLATES = "additional_chat_templates"


@dataclass(frozen=True)
class Tokenizer:
    files: Mapping[str, bytes]

    @classmethod
    def load(cls, folder: Path) -> "Tokenizer":
        """Read a folder that has passed the preflight."""
        named = [f"{NAMED_TEMPLATES}/{p.name}" for p in folder.glob(f"{NAMED_TEMPLATES}/*.jinja")]
        names = [name for name in (*FILE_NAMES, *named) if (folder / name).exists()]
        return cls({name: (folder / name).read_bytes() for name in names})

    def write(self, folder: Path) -> None:
        """The save hook. `save_pretrained` would drop files, and can change ids."""
        for name in FILE_NAMES:  # a stale file would contradict ours, and may be a link
            (folder / name).unlink(missing_ok=True)
        for name, content in self.files.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).unlink(missing_ok=True)
            (folder / name).write_bytes(content)

    @cached_property
    def backend(self) -> tokenizers.Tokenizer:
        return tokenizers.Tokenizer.from_buffer(self.files["tokenizer.json"])

    @cached_property
    def settings(self) -> dict[str, Any]:
        return json.loads(self.files["tokenizer_config.json"])

    @property
    def named_tokens(self) -> dict[str, str]:
        """`bos_token`, `eos_token` and the like, as a chat template sees them."""
        named = self.settings.items()
        return {
            key: text for key, text in named if key.endswith("_token") and isinstance(text, str)
        }

    def id_of(self, role: str) -> int | None:
        """The id of a named token, such as `eos_token`."""
        text = self.named_tokens.get(role)
        return self.backend.token_to_id(text) if text else None

    @property
    def adds_bos(self) -> bool:
        return self.backend.encode("").ids[:1] == [self.id_of("bos_token")]

    @property
    def chat_template(self) -> str | None:
        return self.chat_templates.get("default")

    @property
    def chat_templates(self) -> dict[str, str]:
        """Every template by name: `default`, and for some models `tool_use` or `rag`."""
        return chat_templates(self.files, self.settings)

    @property
    def fingerprint(self) -> str:
        parts = (name.encode() + content for name, content in sorted(self.files.items()))
        return hashlib.sha256(b"\0".join(parts)).hexdigest()


def template_file(name: str) -> str:
    return TEMPLATE if name == "default" else f"{NAMED_TEMPLATES}/{name}.jinja"


def chat_templates(files: Mapping[str, bytes], settings: Mapping[str, Any]) -> dict[str, str]:
    """As in transformers, template files hide the templates in the settings."""
    in_files = {
        "default" if name == TEMPLATE else Path(name).stem: content
        for name, content in files.items()
        if name.endswith(".jinja")
    }
    if in_files:
        return {name: content.decode() for name, content in in_files.items()}
    stored = settings.get("chat_template") or {}
    if isinstance(stored, list):
        return {entry["name"]: entry["template"] for entry in stored}
    return stored if isinstance(stored, dict) else {"default": stored}
