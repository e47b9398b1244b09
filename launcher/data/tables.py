"""CSV and TSV, and what they share with spreadsheets: a header somewhere above the rows."""

import csv
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice, zip_longest
from typing import TextIO

from launcher.data.columns import Layout, UnknownLayout, find_layout, known_columns, plain
from launcher.data.limits import MAX_ROW, row_too_long
from launcher.data.rows import Row, Source, check_text, open_text
from launcher.errors import LaunchError

Record = tuple[int, list[str]]  # a line number and its cells

DELIMITERS = ",;\t|"
HEADER_SEARCH = 30  # rows that are not blank
QUOTING = "Put a cell in double quotes if it holds a separator, a line break or a quote (doubled)."


def header_score(cells: list[str], mapping: Layout) -> tuple[int, int]:
    """Higher for a likelier header: known names count most, then having several cells."""
    filled = sum(bool(cell.strip()) for cell in cells)
    known = known_columns(cells, mapping)
    # One cell that says "Questions" is a title. One that says "text" is a header.
    if known == 1 and not any(plain(cell) in ("text", "messages") for cell in cells):
        try:
            find_layout(cells, mapping)
        except UnknownLayout:
            known = 0
    return min(known, 2), min(filled, 2)


def table_rows(name: str, header: Record, records: Iterator[Record]) -> Iterator[Row]:
    """The rows below a header."""
    header_line, columns = header
    check_text("".join(columns), f"{name}:{header_line}")
    columns = [column.strip() for column in columns]
    keys = [
        f"{column or 'column'} {number + 1}"
        if not column
        else column + " " * columns[:number].count(column)  # both stay, to be found ambiguous
        for number, column in enumerate(columns)
    ]
    for line, cells in records:
        if line > header_line and [cell.strip("\ufeff ") for cell in cells] != columns:
            yield Row(f"{name}:{line}", dict(zip_longest(keys, cells[: len(keys)], fillvalue="")))


def delimited_rows(source: Source, mapping: Layout) -> Iterator[Row]:
    csv.field_size_limit(MAX_ROW)
    candidates = [
        (delimiter, record)
        for delimiter in DELIMITERS
        for record in _first_records(source, delimiter)
    ]
    if not candidates:
        return
    delimiter, header = max(
        candidates, key=lambda found: (header_score(found[1][1], mapping), -found[1][0])
    )
    spaced = len(header[1]) > 1 and all(cell.startswith(" ") for cell in header[1][1:])
    quoted = delimiter != "\t" or _quotes_are_balanced(source)
    records = _records(source, delimiter, start=header[0], spaced=spaced, quoted=quoted)
    header = next(records)
    yield from table_rows(source.name, header, _of_width(records, header[1], source.name))


def _first_records(source: Source, delimiter: str) -> list[Record]:
    """The first lines, each read alone, since a title need not follow the rules of quoting."""
    with open_text(source.path) as file:
        lines = (pair for pair in enumerate(_lines(file, source.name), 1) if pair[1].strip())
        return [
            (number, next(csv.reader([line[:20_000]], delimiter=delimiter)))
            for number, line in islice(lines, HEADER_SEARCH)
        ]


def _quotes_are_balanced(source: Source) -> bool:
    """Spreadsheets quote the cells of a TSV. Other programs leave quotes as they were typed."""
    with open_text(source.path) as file, suppress(csv.Error):
        deque(csv.reader(_lines(file, source.name), delimiter="\t", strict=True), maxlen=0)
        return True
    return False


def _lines(file: TextIO, name: str) -> Iterator[str]:
    for number, line in enumerate(iter(lambda: file.readline(MAX_ROW + 1), ""), start=1):
        if len(line) > MAX_ROW:
            raise row_too_long(f"{name}:{number}")
        yield line


def _records(
    source: Source, delimiter: str, *, start: int, spaced: bool, quoted: bool
) -> Iterator[Record]:
    with open_text(source.path) as file:
        reader = csv.reader(
            islice(_lines(file, source.name), start - 1, None),
            delimiter=delimiter,
            skipinitialspace=spaced,
            quoting=csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE,
            strict=True,
        )
        line = start
        try:
            for cells in reader:
                if line == start or any(map(str.strip, cells)):
                    yield line, cells
                line = start + reader.line_num
        except csv.Error as error:
            if "field limit" in str(error):
                raise row_too_long(f"{source.name}:{line}") from None
            raise LaunchError(
                f"{source.name}:{line}: a quote in this row is not closed, or not doubled. {QUOTING}"
            ) from None


def _of_width(records: Iterator[Record], header: list[str], name: str) -> Iterator[Record]:
    """A row of another width has an unquoted separator or line break: half an answer is lost."""
    width = max((number for number, cell in enumerate(header, 1) if cell.strip()), default=0)
    for line, cells in records:
        if len(cells) < width or any(map(str.strip, cells[len(header) :])):
            raise LaunchError(
                f"{name}:{line}: this row has {len(cells)} cells, but the header has {width} "
                f"({', '.join(header)[:200]}). {QUOTING}"
            )
        yield line, cells
