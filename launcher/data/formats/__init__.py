"""Bytes to rows. What is in a file decides how it is read, not its name."""

import lzma
import re
import zlib
from collections.abc import Iterator

from launcher.data.columns import Columns
from launcher.data.formats.json_rows import read_json
from launcher.data.formats.rows import DataFile, Row, open_text, text_lines, unpacked
from launcher.data.formats.tables import delimited_rows
from launcher.data.limits import check_expansion
from launcher.errors import LaunchError

ARROW = (b"PAR1", b"ARRO", b"\xff\xff\xff\xff")
UNREADABLE = {
    b"\xd0\xcf\x11\xe0": "an old .xls or a password-protected workbook. Save it as plain .xlsx",
    b"%PDF": "a PDF. Put its text into JSONL or CSV",
}


def read_rows(source: DataFile, mapping: Columns, left_out: list[str]) -> Iterator[Row]:
    try:
        with source.path.open("rb") as file:
            signature = file.read(4)
        if signature in UNREADABLE:
            raise LaunchError(f"{source.name}: this file is {UNREADABLE[signature]}.")
        if signature in ARROW:
            from launcher.data.formats.arrow import arrow_rows

            yield from arrow_rows(source, signature)
        elif signature == b"PK\x03\x04":
            from launcher.data.formats.workbook import workbook_rows

            yield from workbook_rows(source, mapping, left_out)
        else:
            _check_unpacked_size(source)
            yield from _text_rows(source, mapping, left_out)
    except Exception as error:
        # Only Python 3.14 and later have zstd, so its error is known by name.
        is_damage = isinstance(
            error, OSError | EOFError | UnicodeError | zlib.error | lzma.LZMAError
        )
        if is_damage or type(error).__name__ == "ZstdError":
            raise LaunchError(f"{source.name}: cannot read it: {error}. Copy it again.") from None
        raise


def _check_unpacked_size(source: DataFile) -> None:
    with source.path.open("rb") as raw, unpacked(raw) as file:
        while file is not raw and file.read(2**20):
            check_expansion(source.name, raw.tell(), file.tell())


def _text_rows(source: DataFile, mapping: Columns, left_out: list[str]) -> Iterator[Row]:
    with open_text(source) as file:
        start = file.read(2**16).lstrip()
    if start.startswith("version https://git-lfs"):
        raise LaunchError(f"{source.name}: this is a Git LFS pointer. Run `git lfs pull`.")
    if source.row_per_line:
        lines = enumerate(text_lines(source), start=1)
        return (Row(f"{source.name}:{n}", {"text": line.removesuffix("\n")}) for n, line in lines)
    named_json = re.search(r"\.(jsonl?|ndjson)(\.(gz|bz2|xz|zst))?$", source.name, re.IGNORECASE)
    if named_json or re.match(r'\{\s*"|\[\s*[{\[]', start):
        # As in JSONL, `[...]` on a line of its own and followed by more is one row, not many.
        return read_json(source, mapping, lists_are_rows=bool(re.match(r"\[.*\]\s*\n\s*\S", start)))
    return delimited_rows(source, mapping, left_out)
