"""The rows of a data set's files, each with what its columns hold."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain, islice
from typing import Any

from launcher.data.columns import (
    Columns,
    UnknownColumns,
    find_columns,
    ignored_names,
    mapped_names,
    plain,
)
from launcher.data.formats import read_rows
from launcher.data.formats.rows import DataFile, Row, check_text
from launcher.errors import LaunchError

LOOKAHEAD = 20  # rows whose columns stand for the file's
ESSENTIAL = {"messages", "prompt", "response", "text"}


@dataclass(frozen=True)
class Reading:
    """How to read a file: a recipe's `columns` and `system`."""

    mapping: Columns
    system: str | None = None


@dataclass(frozen=True, slots=True)
class MappedRow:
    origin: str
    cells: dict[str, Any]
    columns: Columns
    unused: tuple[str, ...]  # the other columns that have a value, less those to be ignored
    system: str | None  # for a row that has none of its own
    identity: tuple[str, int]  # its file and number, however often and under what name it is read


class Reader:
    def __init__(self, left_out: list[str], *, needs_answer: bool = True):
        self._left_out, self._needs_answer = left_out, needs_answer
        self.files: list[dict[str, Any]] = []  # what was read from each, for the summary
        self.used_readings: list[Reading] = []

    def rows(
        self, file: DataFile, readings: list[Reading], limit: int | None
    ) -> Iterator[MappedRow]:
        """Read a file in the first of `readings` that names one of its columns, else the last."""
        # Until the file's columns are known, a name from any of the readings may be its header.
        names = {p: c for reading in reversed(readings) for p, c in reading.mapping.items()}
        rows = islice(read_rows(file, names, self._left_out), limit)
        first = list(islice(rows, LOOKAHEAD))
        header = list({column: None for row in first for column in row.cells})
        present = set(map(plain, header))
        reading = next((r for r in readings if mapped_names(r.mapping) & present), readings[-1])
        self.used_readings.append(reading)
        report: dict[str, Any] = {"name": file.name, "rows": 0, "columns": {}, "ignored": []}
        self.files.append(report)

        path, ignored = str(file.path.resolve()), ignored_names(reading.mapping)
        known: dict[tuple[str, ...], tuple[Columns, tuple[str, ...]]] = {}
        for row in chain(first, rows):
            # A table that mixes shapes has every column in every row, and leaves some null.
            filled = tuple(name for name, cell in row.cells.items() if cell is not None)
            if filled not in known:
                check_text(" ".join(filled), row.origin)
                if len(known) > 1000:
                    known.clear()
                columns = self._columns(row, filled, header, reading.mapping)
                unused = [name for name in filled if name not in columns.values()]
                # A label may be a verdict on the answer, but not where no answer is read.
                has_answer = self._needs_answer and "text" not in columns
                skipped = ignored if has_answer else ignored | {"label"}
                known[filled] = columns, tuple(n for n in unused if plain(n) not in skipped)
                used = report["columns"] = columns | report["columns"]
                others = dict.fromkeys([*report["ignored"], *filter(str.strip, unused)])
                report["ignored"] = [name for name in others if name not in used.values()][:20]
            report["rows"] += 1
            yield MappedRow(
                row.origin, row.cells, *known[filled], reading.system, (path, report["rows"])
            )

    def _columns(
        self, row: Row, filled: tuple[str, ...], header: list[str], mapping: Columns
    ) -> Columns:
        """Map a row as the file's header is mapped or, if it has another shape, by its own keys."""
        usual = self._columns_or_error(list(dict.fromkeys([*header, *filled])), mapping)
        needed = {usual[p] for p in usual.keys() & ESSENTIAL} if isinstance(usual, dict) else set()
        if isinstance(usual, dict) and needed.intersection(filled):
            return usual
        own = self._columns_or_error(list(filled), mapping)
        if isinstance(own, dict):
            return own
        if isinstance(usual, dict) and (not filled or needed.intersection(row.cells)):
            return usual
        raise LaunchError(f"{row.origin}: {own if isinstance(usual, dict) else usual}")

    def _columns_or_error(self, names: list[str], mapping: Columns) -> Columns | UnknownColumns:
        try:
            return find_columns(names, mapping, needs_answer=self._needs_answer)
        except UnknownColumns as error:
            return error
