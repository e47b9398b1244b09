"""CSV and TSV, and what they share with spreadsheets: a header somewhere above the rows."""

import csv
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice

from launcher.data.columns import Columns, UnknownColumns, find_columns, known_columns
from launcher.data.formats.rows import DataFile, Row, check_text, distinct_names, text_lines
from launcher.data.limits import MAX_ROW, row_too_long
from launcher.errors import LaunchError

Record = tuple[int, list[str]]  # a line number and its cells

DELIMITERS = ",;\t|"
HEADER_SEARCH = 30  # rows that are not blank
QUOTING = "Put a cell in double quotes if it holds a separator, a line break or a quote (doubled)."


def find_header(candidates: list[Record], mapping: Columns) -> Record:
    """The likeliest header among the first rows: any above it are a title."""
    candidates = [record for record in candidates if _may_be_header(record, candidates, mapping)]
    first_shaped = next((line for line, cells in candidates if _has_shape(cells, mapping)), None)
    if first_shaped is not None:  # it may be a title, but what is two lines below it is data
        lines = sorted({line for line, _ in candidates if line >= first_shaped})[:2]
        candidates = [record for record in candidates if record[0] in lines]

    def score(record: Record) -> tuple[int, int, int]:
        line, cells = record
        known = known_columns(cells, mapping)
        # One cell that says "Questions" is a title. One that says "text" is a header.
        is_header = known > 1 or _has_shape(cells, mapping)
        return min(known, 2) if is_header else 0, min(_filled(cells), 2), -line

    return max(candidates, key=score)


def _may_be_header(record: Record, records: list[Record], mapping: Columns) -> bool:
    """Below a line that could be a header itself, a cell that says "text" is likelier a value."""
    line, cells = record
    above = {_width(other) for number, other in records if number < line and _filled(other) > 1}
    if not above or _width(cells) > max(above) or (mapping and _has_shape(cells, mapping)):
        return True
    known = known_columns(cells, mapping)
    return known > 1 and (known == _filled(cells) or _width(cells) not in above)


def _filled(cells: list[str]) -> int:
    return sum(bool(cell.strip()) for cell in cells)


def _width(cells: list[str]) -> int:
    return max((number for number, cell in enumerate(cells, 1) if cell.strip()), default=0)


def _has_shape(cells: list[str], mapping: Columns) -> bool:
    """Whether these cells, as column names, say where the prompt and the answer are."""
    with suppress(UnknownColumns):
        return bool(find_columns([cell for cell in cells if len(cell) < 200], mapping))
    return False


def table_rows(name: str, header: Record, records: Iterator[Record]) -> Iterator[Row]:
    """The rows below a header, less any copies of it that joining files has left."""
    header_line, columns = header
    check_text("".join(columns), f"{name}:{header_line}")
    names = [column.strip() for column in columns]
    places = {name: at for at, name in enumerate(distinct_names(names)) if names[at]}
    for line, cells in records:
        if line > header_line and [cell.strip("\ufeff ") for cell in cells] != names:
            row = {key: cells[at] if at < len(cells) else "" for key, at in places.items()}
            yield Row(f"{name}:{line}", row)


def delimited_rows(source: DataFile, mapping: Columns, left_out: list[str]) -> Iterator[Row]:
    csv.field_size_limit(MAX_ROW)
    # Each of the first lines is read alone, since a title need not follow the rules of quoting.
    readings = [
        ((number, next(csv.reader([line], delimiter=delimiter))), delimiter)
        for number, line in _first_lines(source)
        for delimiter in DELIMITERS
    ]
    if not readings:
        return
    header = find_header([record for record, _ in readings], mapping)
    delimiter = next(delimiter for record, delimiter in readings if record is header)
    is_unknown = delimiter != "\t" and not mapping and not known_columns(header[1], mapping)
    if is_unknown and source.name.lower().endswith(".txt"):
        raise LaunchError(
            f"{source.name}: it has no header that names a prompt or a text. Save plain text as "
            'JSONL, with a line {"text": "..."} for each document. For a table, set `data.columns`.'
        )
    if len(header[1]) == 1:  # with one column, a comma in a row is only text
        delimiter = "\x1f"
    if header[0] > readings[0][0][0]:
        left_out.append(f"{source.name}: what is above the header on line {header[0]}")
    spaced = len(header[1]) > 1 and all(cell.startswith(" ") for cell in header[1][1:])
    quoted = delimiter != "\t" or _quotes_are_balanced(source)
    records = _records(source, delimiter, start=header[0], spaced=spaced, quoted=quoted)
    header = next(records)
    yield from table_rows(source.name, header, _of_width(records, header[1], source.name))


def _first_lines(source: DataFile) -> list[tuple[int, str]]:
    lines = enumerate(islice(text_lines(source), 100_000), start=1)
    filled = ((number, line[:20_000]) for number, line in lines if line.strip())
    return list(islice(filled, HEADER_SEARCH))


def _quotes_are_balanced(source: DataFile) -> bool:
    """Spreadsheets quote the cells of a TSV. Other programs leave quotes as they were typed."""
    with suppress(csv.Error):
        deque(csv.reader(text_lines(source), delimiter="\t", strict=True), maxlen=0)
        return True
    return False


def _records(
    source: DataFile, delimiter: str, *, start: int, spaced: bool, quoted: bool
) -> Iterator[Record]:
    reader = csv.reader(
        islice(text_lines(source), start - 1, None),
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
            f"{source.name}:{line}: a quote here is not closed, or not doubled. {QUOTING}"
        ) from None


def _of_width(records: Iterator[Record], header: list[str], name: str) -> Iterator[Record]:
    """A row of another width has an unquoted separator or line break: half an answer is lost."""
    width = _width(header)
    for line, cells in records:
        if len(cells) < width or any(map(str.strip, cells[len(header) :])):
            raise LaunchError(
                f"{name}:{line}: the header has {width} cells, but this row has {len(cells)} "
                f"(it starts {cells[0][:40]!r}). {QUOTING}"
            )
        yield line, cells
