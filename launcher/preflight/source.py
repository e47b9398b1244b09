"""Reading the small files of a model folder, any of which may be damaged."""

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import TypeGuard

from launcher.files import json_bytes
from launcher.preflight.findings import Check, Findings, Json, Refused

LARGEST_FILE = 256 * 2**20  # the largest published tokenizer.json is about a seventh of this
DEEPEST_NESTING = 64
LFS_STUB = b"version https://git-lfs"
FETCH_AGAIN = "Download or copy it again."


class Damaged(Exception):
    """A file cannot be read. The text says why, as a sentence about the file."""


def check_start(start: bytes) -> None:
    if not start:
        raise Damaged("It is empty.")
    if start.startswith(LFS_STUB):
        raise Damaged("It is a Git LFS stub, which `git lfs pull` replaces with the real file.")


def read_bytes(path: Path) -> bytes:
    try:
        if not path.is_file():
            raise Damaged("It is a broken link, or not a file.")
        if path.stat().st_size > LARGEST_FILE:
            raise Damaged(f"It is larger than the limit of {LARGEST_FILE >> 20} MiB.")
        content = path.read_bytes()
    except OSError as error:
        raise Damaged(f"It cannot be read: {error.strerror}.") from error
    check_start(content)
    return content


def parse_json(content: bytes) -> Json:
    try:
        value = json.loads(content)
    except (ValueError, RecursionError) as error:
        raise Damaged(f"It is not valid JSON: {error}.") from error
    if not isinstance(value, dict):
        raise Damaged("It does not hold a JSON object.")
    return value


def parse_settings(content: bytes) -> Json:
    """JSON that is small and plain enough to be edited and written out again."""
    value = parse_json(content)
    level: list = [value]
    for _ in range(DEEPEST_NESTING):
        groups = [item.values() if isinstance(item, dict) else item for item in level]
        level = [item for group in groups for item in group if isinstance(item, dict | list)]
    if level:
        raise Damaged(f"It nests deeper than the limit of {DEEPEST_NESTING}.")
    try:
        json_bytes(value)
    except UnicodeError as error:
        raise Damaged("It holds half of a surrogate pair, which is not text.") from error
    return value


def is_id(value: object) -> TypeGuard[int]:
    return type(value) is int and value >= 0


@dataclass(frozen=True)
class Source:
    """Files by their standard names, and the bytes of those that have been read."""

    paths: dict[str, Path]
    contents: dict[str, bytes] = field(default_factory=dict)

    @classmethod
    def of(cls, folder: Path) -> "Source":
        try:
            paths = [*folder.iterdir(), *folder.glob("additional_chat_templates/*.jinja")]
        except OSError as error:
            message = f"It cannot be listed: {error.strerror}."
            raise Refused(Check.MODEL_UNAVAILABLE, str(folder), message) from error
        return cls({path.relative_to(folder).as_posix(): path for path in sorted(paths)})

    def __contains__(self, name: str) -> bool:
        return name in self.paths

    def read(self, name: str) -> bytes:
        if name not in self.contents:
            self.contents[name] = read_bytes(self.paths[name])
        return self.contents[name]

    def settings(self, name: str, findings: Findings, *, replaceable: bool = False) -> Json:
        """A JSON file, or {} if it is absent, or is damaged but can be rebuilt from the others."""
        if name not in self:
            return {}
        try:
            value = parse_settings(self.read(name))
        except Damaged as error:
            if not replaceable:
                raise Refused(Check.DAMAGED_SETTINGS, name, f"{error} {FETCH_AGAIN}") from error
            self.contents.pop(name, None)
            findings.repair(Check.DAMAGED_SETTINGS, name, str(error), "damaged", "rebuilt")
            return {}
        self.check_encoding(name, findings)
        return value

    def check_encoding(self, name: str, findings: Findings) -> None:
        encoding = json.detect_encoding(self.contents[name])
        if encoding != "utf-8":
            self.contents[name] = self.contents[name].decode(encoding).encode()
            message = "transformers reads JSON only as UTF-8 without a byte-order mark."
            findings.repair(Check.DAMAGED_SETTINGS, name, message, encoding, "utf-8")

    def to_bytes(self, name: str, value: Json) -> bytes:
        """`value` as a file: the original bytes, if they say the same."""
        original = self.contents.get(name)
        return original if original and json.loads(original) == value else json_bytes(value)
