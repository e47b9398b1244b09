"""A row of a data file, and the file as text."""

import gzip
import io
import json
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TextIO

from launcher.errors import LaunchError

GZIP = b"\x1f\x8b"
_SURROGATE = re.compile("[\ud800-\udfff]")


@dataclass(frozen=True)
class Source:
    name: str  # as the user knows it
    path: Path


@dataclass(frozen=True, slots=True)
class Row:
    origin: str  # "file:line"
    cells: dict[str, Any]


def first_bytes(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(4)


def open_text(path: Path) -> TextIO:
    """Bytes that do not decode become surrogates, so that `check_text` can name their line."""
    file = gzip.GzipFile(path) if first_bytes(path).startswith(GZIP) else path.open("rb")
    encoding = json.detect_encoding(file.peek(4)[:4])
    return io.TextIOWrapper(file, encoding, errors="surrogateescape")


def check_text(text: str, origin: str) -> None:
    if not text.isascii() and (broken := _SURROGATE.search(text)):
        before = text[max(0, broken.start() - 20) : broken.start()]
        raise LaunchError(
            f"{origin}: what follows {before!r} is not UTF-8, or is half of a character. "
            'Save the file as UTF-8 (in Excel, "CSV UTF-8" or .xlsx), or mend that character.'
        )
