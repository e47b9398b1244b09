"""A row of a data file, and the file as text."""

import gzip
import io
import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TextIO

from launcher.errors import LaunchError

GZIP = b"\x1f\x8b"
_SURROGATE = re.compile("[\ud800-\udfff]")


@dataclass
class DataFile:
    name: str  # as the user knows it
    path: Path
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


@contextmanager
def open_text(source: DataFile) -> Iterator[TextIO]:
    """Bytes that do not decode become surrogates, so that `check_text` can name their line."""
    with source.open() as raw:
        file = gzip.GzipFile(fileobj=raw) if raw.peek(2).startswith(GZIP) else raw
        encoding = json.detect_encoding(file.peek(4)[:4])
        with io.TextIOWrapper(file, encoding, errors="surrogateescape") as text:
            yield text


def check_text(text: str, origin: str) -> None:
    if not text.isascii() and (broken := _SURROGATE.search(text)):
        before = text[max(0, broken.start() - 20) : broken.start()]
        raise LaunchError(
            f"{origin}: what follows {before!r} is not UTF-8, or is half of a character. "
            'Save the file as UTF-8 (in Excel, "CSV UTF-8" or .xlsx), or mend that character.'
        )
