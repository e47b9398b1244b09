"""A data file, its text, and a row of it."""

import io
import json
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import Any, TextIO

from launcher.data.limits import MAX_ROW, row_too_long
from launcher.errors import LaunchError

COMPRESSION = {
    b"\x1f\x8b": "gzip",
    b"\xfd7zXZ": "lzma",
    b"\x28\xb5\x2f\xfd": "compression.zstd",
    **{b"BZh%d1AY&SY" % level: "bz2" for level in range(1, 10)},
}
_SURROGATE = re.compile("[\ud800-\udfff]")


@dataclass
class DataFile:
    name: str  # as the user knows it
    path: Path
    row_per_line: bool = False  # plain text, as `datasets` reads a .txt file
    _file: io.BufferedReader | None = None

    def open(self) -> io.BufferedReader:
        self._file = self.path.open("rb")
        return self._file

    @property
    def bytes_read(self) -> int:
        """How far reading has come, for the progress bar."""
        if self._file is None:
            return 0
        return self.path.stat().st_size if self._file.closed else self._file.tell()


@dataclass(frozen=True, slots=True)
class Row:
    origin: str  # "file:line"
    cells: dict[str, Any]


def unpacked(raw: io.BufferedReader) -> Any:
    """The file itself or, if it is compressed, its content."""
    for signature, module in COMPRESSION.items():
        if raw.peek(16).startswith(signature):
            return import_module(module).open(raw)
    return raw


@contextmanager
def open_text(source: DataFile) -> Iterator[TextIO]:
    """Bytes that do not decode become surrogates, so that `check_text` can name their line."""
    with source.open() as raw:
        file = unpacked(raw)
        encoding = json.detect_encoding(file.peek(4)[:4])
        with io.TextIOWrapper(file, encoding, errors="surrogateescape") as text:
            yield text


def text_lines(source: DataFile) -> Iterator[str]:
    with open_text(source) as file:
        for number, line in enumerate(iter(lambda: file.readline(MAX_ROW + 1), ""), start=1):
            if len(line) > MAX_ROW:
                raise row_too_long(f"{source.name}:{number}")
            yield line


def distinct_names(columns: Iterable[str]) -> list[str]:
    """A repeated column name gains a space, so that using it is refused as ambiguous."""
    names: dict[str, None] = {}
    for name in columns:
        names[name + " " * len(names) * (name in names)] = None
    return list(names)


def check_text(text: str, origin: str) -> None:
    if not text.isascii() and (broken := _SURROGATE.search(text)):
        before = text[max(0, broken.start() - 20) : broken.start()]
        raise LaunchError(
            f"{origin}: what follows {before!r} is not UTF-8, or is half of a character. "
            'Save the file as UTF-8 (in Excel, "CSV UTF-8" or .xlsx), or correct that character.'
        )
