"""Excel workbooks, with each cell as the text that Excel shows."""

import warnings
import zipfile
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass, field
from itertools import chain, islice
from typing import Any, BinaryIO

import openpyxl
from openpyxl.cell.read_only import EMPTY_CELL
from openpyxl.utils import range_boundaries
from openpyxl.xml.functions import iterparse

from launcher.data.columns import Columns, known_columns
from launcher.data.formats.excel_formats import shown
from launcher.data.formats.rows import DataFile, Row
from launcher.data.formats.tables import HEADER_SEARCH, Record, find_header, table_rows
from launcher.data.limits import check_expansion
from launcher.errors import LaunchError

MAX_SHEET_ROWS = 2**20  # as in Excel


def workbook_rows(source: DataFile, mapping: Columns, left_out: list[str]) -> Iterator[Row]:
    """The rows of each visible sheet that has a header. The other sheets go into `left_out`."""
    try:
        with zipfile.ZipFile(source.path) as archive:
            expanded = sum(member.file_size for member in archive.infolist())
        check_expansion(source.name, source.path.stat().st_size, expanded)
        with source.open() as file, closing(_open(file, computed=True)) as book:
            yield from _sheet_rows(source, book.worksheets, mapping, left_out)
    except LaunchError:
        raise
    except Exception as error:  # noqa: BLE001  openpyxl lets each parser's own error through.
        raise LaunchError(
            f"{source.name}: this is not a sound .xlsx workbook ({error}). "
            "Save it again as .xlsx or CSV; if it is a zip archive, unpack it."
        ) from None


def _open(file: BinaryIO, *, computed: bool) -> Any:
    with warnings.catch_warnings(action="ignore"):  # about styles and charts
        return openpyxl.load_workbook(file, read_only=True, data_only=computed)


def _sheet_rows(
    source: DataFile, sheets: list[Any], mapping: Columns, left_out: list[str]
) -> Iterator[Row]:
    tables = []
    for sheet in sheets:
        name = source.name if len(sheets) == 1 else f"{source.name}[{sheet.title}]"
        records = _records(source, sheet, name, left_out)
        if sheet.sheet_state != "visible":
            left_out.append(f"{name}: the sheet is hidden")
        elif first := list(islice(records, HEADER_SEARCH)):
            header = find_header(first, mapping)
            if header is not first[0]:
                left_out.append(f"{name}: what is above the header in row {header[0]}")
            tables.append((name, header, chain(first, records)))
    known = [bool(known_columns(header[1], mapping)) for _, header, _ in tables]
    for (name, header, rows), is_known in zip(tables, known, strict=True):
        if is_known or not any(known):
            yield from table_rows(name, header, rows)
        else:
            left_out.append(f"{name}: the sheet has no known column")


@dataclass
class _View:
    """What a sheet hides and merges. Rows and columns count from 1."""

    hidden_rows: set[int] = field(default_factory=set)
    hidden_columns: list[range] = field(default_factory=list)
    # For the top row of each merged range: its first column and its last row.
    merges: dict[int, list[tuple[int, int]]] = field(default_factory=dict)


def _view(sheet: Any) -> _View:
    view, line = _View(), 0
    # openpyxl's streaming mode drops these, and its other mode holds every cell in memory.
    with sheet._get_source() as file:
        for _, element in iterparse(file):
            tag, hidden = element.tag.rpartition("}")[2], element.get("hidden") in ("1", "true")
            if tag == "row":
                line = int(element.get("r", line + 1))
                view.hidden_rows.update([line] * hidden)
                element.clear()
            elif tag == "col" and hidden:
                first, last = int(element.get("min")), int(element.get("max"))
                view.hidden_columns.append(range(first, last + 1))
            elif tag == "mergeCell":
                column, top, _, bottom = range_boundaries(element.get("ref"))
                view.merges.setdefault(top, []).append((column, bottom))
    return view


def _records(source: DataFile, sheet: Any, name: str, left_out: list[str]) -> Iterator[Record]:
    sheet.reset_dimensions()  # some writers state a size that leaves rows out
    formulas, view = _formula_rows(source, sheet.title), _view(sheet)
    if view.hidden_rows:
        count, first = len(view.hidden_rows), min(view.hidden_rows)
        left_out.append(f"{name}: {count:,} hidden or filtered row(s), from row {first}")
    if view.hidden_columns:
        left_out.append(f"{name}: its hidden columns")
    merged: dict[int, tuple[int, str]] = {}  # column: (last row, text)
    for line, cells in enumerate(sheet.iter_rows(), start=1):
        if line > MAX_SHEET_ROWS:
            raise LaunchError(f"{name}: it has more rows than a sheet can hold. Save it as CSV.")
        texts = list(map(shown, cells))
        is_blank = not any(map(str.strip, texts))
        for column, bottom in view.merges.get(line, ()):
            merged[column] = bottom, "".join(texts[column - 1 : column])
        if is_blank or line in view.hidden_rows:
            continue
        for column, (bottom, text) in merged.items():
            if line <= bottom:
                texts += [""] * (column - len(texts))
                texts[column - 1] = text
        for columns in view.hidden_columns:
            for column in columns[: max(0, len(texts) + 1 - columns.start)]:
                texts[column - 1] = ""
        # A formula that was never computed looks like an empty cell.
        if any(c is not EMPTY_CELL and c.value is None and c.data_type == "n" for c in cells):
            typed = next(row for number, row in formulas if number == line)
            for cell, formula in zip(cells, typed, strict=True):
                if cell.value is None and cell.data_type == "n" and formula.data_type == "f":
                    raise LaunchError(
                        f"{name}:{line}: {cell.coordinate} is a formula with no stored result. "
                        "Open the workbook in a spreadsheet and save it, or make the cell text."
                    )
        yield line, texts


def _formula_rows(source: DataFile, title: str) -> Iterator[tuple[int, Any]]:
    with source.path.open("rb") as file, closing(_open(file, computed=False)) as book:
        book[title].reset_dimensions()
        yield from enumerate(book[title].iter_rows(), start=1)
