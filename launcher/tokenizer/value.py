"""A tokenizer as a value: the bytes of every file that it was read from."""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import tokenizers

FILE_NAMES = (
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "tokenizer.model",
    "vocab.json",
    "merges.txt",
)


@dataclass(frozen=True)
class Tokenizer:
    files: Mapping[str, bytes]

    @classmethod
    def load(cls, folder: Path) -> "Tokenizer":
        """Read a folder that has passed the preflight."""
        paths = [folder / name for name in FILE_NAMES]
        return cls({path.name: path.read_bytes() for path in paths if path.exists()})

    def write(self, folder: Path) -> None:
        for name, content in self.files.items():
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
        return {key: text for key, text in named if key.endswith("_token") and isinstance(text, str)}

    def id_of(self, role: str) -> int | None:
        """The id of a named token, such as `eos_token`."""
        text = self.named_tokens.get(role)
        return self.backend.token_to_id(text) if text else None

    @property
    def adds_bos(self) -> bool:
        return self.backend.encode("").ids[:1] == [self.id_of("bos_token")]

    @property
    def chat_template(self) -> str | None:
        content = self.files.get("chat_template.jinja")
        return content.decode() if content else self.settings.get("chat_template")

    @property
    def fingerprint(self) -> str:
        parts = (name.encode() + content for name, content in sorted(self.files.items()))
        return hashlib.sha256(b"\0".join(parts)).hexdigest()
