"""Reading the small files of a model folder, any of which may be damaged."""

import json
from pathlib import Path
from typing import Any, TypeGuard

from launcher.files import json_bytes

Json = dict[str, Any]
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
