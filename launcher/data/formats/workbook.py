"""Excel workbooks, with each cell as the text that Excel shows."""

import datetime
import re
import warnings
import zipfile
from collections.abc import Iterator
from contextlib import closing
from decimal import ROUND_HALF_UP, Decimal
from itertools import chain, islice
from typing import Any, BinaryIO

import openpyxl
from openpyxl.cell.read_only import EMPTY_CELL
from openpyxl.utils.escape import unescape

from launcher.data.columns import Columns, known_columns
from launcher.data.formats.rows import DataFile, Row
from launcher.data.formats.tables import HEADER_SEARCH, Record, find_header, table_rows
from launcher.data.limits import check_expansion
from launcher.errors import LaunchError

MAX_SHEET_ROWS = 2**20  # as in Excel
_NUMBER_FORMAT = re.compile(r"([^0#?]*)([#,]*0[0,]*)(?:\.(0+))?([^0#?/]*)")
_DATE_FIELD = re.compile(r'"[^"]*"|\\.|\[[^\]]*\]|am/pm|y+|m+|d+|h+|s+', re.IGNORECASE)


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
        records = _records(source, sheet, name)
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


def _records(source: DataFile, sheet: Any, name: str) -> Iterator[Record]:
    sheet.reset_dimensions()  # some writers state a size that leaves rows out
    formulas = _formula_rows(source, sheet.title)
    for line, cells in enumerate(sheet.iter_rows(), start=1):
        if line > MAX_SHEET_ROWS:
            raise LaunchError(f"{name}: it has more rows than a sheet can hold. Save it as CSV.")
        texts = [_shown(cell.value, cell) for cell in cells]
        if not any(map(str.strip, texts)):
            continue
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


def _shown(value: Any, cell: Any) -> str:
    if value is None:
        return ""
    if isinstance(value, str):
        return unescape(value).replace("\r\n", "\n")
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, int | float):
        return _number(value, cell.number_format)
    if isinstance(value, datetime.date | datetime.time):
        return _moment(value, cell.number_format)
    return str(value)


def _number(value: float, formats: str) -> str:
    """Excel stores a typed 1.10, 007 or 15% as a number and a format."""
    exact = str(value) if isinstance(value, int) else f"{value:.15g}"
    form = re.sub(r'\[\$([^\]-]*)[^\]]*\]|\[[^\]]*\]|[_*].|["\\]', r"\1", formats.split(";")[0])
    parts = _NUMBER_FORMAT.fullmatch(form)
    if not parts or abs(value) >= 1e15:
        return exact
    before, whole, decimals, after = parts.groups("")
    number = abs(Decimal(exact)) * (100 if "%" in form else 1)
    number = number.quantize(Decimal(1).scaleb(-min(len(decimals), 10)), ROUND_HALF_UP)
    digits = f"{number:,f}" if "," in whole else f"{number:f}"
    digits = digits.zfill(whole.count("0") + len(decimals) + bool(decimals))
    return "-" * (value < 0) + before + digits + after


def _moment(value: datetime.date | datetime.time, formats: str) -> str:
    """A date or time in its cell's format; in ISO form where that follows the locale."""
    form = {"mm-dd-yy": "yyyy-mm-dd", "m/d/yy h:mm": "yyyy-mm-dd hh:mm"}.get(formats, formats)
    form = form.split(";")[0]
    hour = "%I" if "am/pm" in form.lower() else "%H"
    codes = {"yy": "%y", "yyyy": "%Y", "mmm": "%b", "mmmm": "%B", "ddd": "%a", "dddd": "%A"}

    def field(match: re.Match[str]) -> str:
        code = match[0].lower()
        if code[0] in '"\\[':
            return "" if code[0] == "[" else match[0].strip('"\\')
        if code in codes or code == "am/pm":
            return value.strftime(codes.get(code, "%p"))
        is_minutes = ":" in form[max(0, match.start() - 1) : match.end() + 1]
        short = {"m": "%M" if is_minutes else "%m", "d": "%d", "h": hour, "s": "%S", "y": "%Y"}
        text = value.strftime(short[code[0]])
        return text if len(code) > 1 else str(int(text))

    return _DATE_FIELD.sub(field, form)
