"""Rows from any data file. What is in the file decides how it is read, not its name."""

import gzip
import re
import zlib
from collections.abc import Iterator
from typing import Any

from launcher.data.columns import Columns
from launcher.data.formats.json_rows import read_json
from launcher.data.formats.rows import GZIP, DataFile, Row, open_text
from launcher.data.formats.tables import delimited_rows
from launcher.data.limits import check_expansion
from launcher.errors import LaunchError

UNREADABLE = {
    b"\xd0\xcf\x11\xe0": "an old .xls or a password-protected workbook. Save it as plain .xlsx",
    b"\x28\xb5\x2f\xfd": "compressed with zstd. Unpack it first",
    b"\xfd7zX": "compressed with xz. Unpack it first",
    b"BZh9": "compressed with bzip2. Unpack it first",
    b"\xff\xff\xff\xff": "an Arrow stream. Save it with `to_parquet` or `to_json`",
    b"%PDF": "a PDF. Put its text into JSONL or CSV",
}


def read_rows(source: DataFile, mapping: Columns, left_out: list[str]) -> Iterator[Row]:
    try:
        with source.open() as file:
            signature = file.read(4)
        if signature in UNREADABLE:
            raise LaunchError(f"{source.name}: this file is {UNREADABLE[signature]}.")
        if signature == b"PAR1":
            yield from _parquet_rows(source)
        elif signature == b"PK\x03\x04":
            from launcher.data.formats.workbook import workbook_rows

            yield from workbook_rows(source, mapping, left_out)
        else:
            if signature.startswith(GZIP):
                _check_gzip(source)
            yield from _text_rows(source, mapping, left_out)
    except (OSError, EOFError, zlib.error, UnicodeError) as error:
        raise LaunchError(f"{source.name}: cannot read it: {error}. Copy it again.") from None


def _check_gzip(source: DataFile) -> None:
    with source.path.open("rb") as raw, gzip.open(raw) as file:
        while file.read(2**20):
            check_expansion(source.name, raw.tell(), file.tell())


def _text_rows(source: DataFile, mapping: Columns, left_out: list[str]) -> Iterator[Row]:
    with open_text(source) as file:
        start = file.read(2**16).lstrip()
    if start.startswith("version https://git-lfs"):
        raise LaunchError(f"{source.name}: this is a Git LFS pointer. Run `git lfs pull`.")
    named_json = re.search(r"\.(jsonl?|ndjson)(\.gz)?$", source.name, re.IGNORECASE)
    if named_json or re.match(r'\{\s*"|\[\s*[{\[]', start):
        return read_json(source)
    return delimited_rows(source, mapping, left_out)


def _parquet_rows(source: DataFile) -> Iterator[Row]:
    import pyarrow as pa
    from pyarrow import parquet

    try:
        with (
            source.open() as raw,
            parquet.ParquetFile(raw, buffer_size=2**20, pre_buffer=False) as file,
        ):
            groups = [file.metadata.row_group(index) for index in range(file.num_row_groups)]
            sizes = [group.total_byte_size for group in groups]
            size, number, expanded = source.path.stat().st_size, 0, 0
            check_expansion(source.name, size, max(sum(sizes), 64 * file.metadata.num_rows))
            # A value stored once may stand in every row, so a row can be as large as its group.
            batch_size = min(max(2**27 // max([1, *sizes]), 4), 1024)
            for batch in file.iter_batches(batch_size, use_threads=False):
                expanded += batch.nbytes
                check_expansion(source.name, size, expanded)
                for row in batch.to_pylist():
                    number += 1
                    cells = {column: _without_nulls(cell) for column, cell in row.items()}
                    yield Row(f"{source.name}:{number}", cells)
    except pa.ArrowException as error:
        raise LaunchError(f"{source.name}: damaged Parquet: {error} Copy it again.") from None


def _without_nulls(value: Any) -> Any:
    """Parquet gives every record the fields of all the others, such as each tool's arguments."""
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    if isinstance(value, list):
        return [_without_nulls(item) for item in value]
    return None if value != value else value  # NaN is how pandas leaves a cell empty
