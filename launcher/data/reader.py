"""The rows of several files, each with the layout of its columns."""

from collections.abc import Iterator
from itertools import chain, islice
from typing import Any

from launcher.data.columns import Columns, UnknownColumns, find_columns, plain
from launcher.data.formats import read_rows
from launcher.data.formats.rows import DataFile, Row, check_text
from launcher.errors import LaunchError

LOOKAHEAD = 20  # rows whose columns stand for the file's
ESSENTIAL = {"messages", "prompt", "response", "text"}


class Reader:
    def __init__(self, mapping: Columns, left_out: list[str]):
        self._mapping, self._left_out = mapping, left_out
        self._mapping_applied = False
        self.files: list[dict[str, Any]] = []  # what was read from each, for the summary

    def rows(
        self, sources: list[DataFile], limit: int | None, *, alone: bool
    ) -> Iterator[tuple[Row, Columns]]:
        """Unless a file is `alone`, `data.columns` may be meant for another."""
        for source in sources:
            if limit == 0:
                return
            rows = islice(read_rows(source, self._mapping, self._left_out), limit)
            first = list(islice(rows, LOOKAHEAD))
            columns = list({column: None for row in first for column in row.cells})
            mapped = {plain(column) for column in self._mapping.values() if column}
            applies = alone or not mapped or not mapped.isdisjoint(map(plain, columns))
            self._mapping_applied |= applies
            yield from self._laid_out(source, chain(first, rows), columns, applies)
            limit = limit and limit - self.files[-1]["rows"]

    def check_mapping_was_used(self) -> None:
        if not self._mapping_applied:
            names = ", ".join(filter(None, self._mapping.values()))
            raise LaunchError(f"data.columns: no file that was read has a column named {names}.")

    def _laid_out(
        self, source: DataFile, rows: Iterator[Row], columns: list[str], mapped: bool
    ) -> Iterator[tuple[Row, Columns]]:
        mapping = self._mapping if mapped else {}
        report: dict[str, Any] = {"name": source.name, "rows": 0, "columns": {}, "ignored": []}
        self.files.append(report)
        layouts: dict[tuple[Any, ...], Columns] = {}
        for row in rows:
            # A table that mixes shapes has every column in every row, and leaves some null.
            names = tuple(name for name, cell in row.cells.items() if cell is not None)
            if names not in layouts:
                check_text(" ".join(names), row.origin)
                if len(layouts) > 1000:
                    layouts.clear()
                layouts[names] = layout = _layout(row, names, columns, mapping)
                used = report["columns"] = layout | report["columns"]
                ignored = [*report["ignored"], *filter(str.strip, names)]
                report["ignored"] = [n for n in dict.fromkeys(ignored) if n not in used.values()][
                    :20
                ]
            report["rows"] += 1
            yield row, layouts[names]


def _layout(row: Row, names: tuple[str, ...], columns: list[str], mapping: Columns) -> Columns:
    """By the columns of the file, so that a missing cell is empty; or else by the row's own."""
    usual = _layout_or_error(list(dict.fromkeys([*columns, *names])), mapping)
    if isinstance(usual, dict):
        needed = {usual[part] for part in usual.keys() & ESSENTIAL}
        if needed.intersection(names):
            return usual
    own = _layout_or_error(list(names), mapping)
    if isinstance(own, dict):
        return own
    if isinstance(usual, dict) and (not names or needed.intersection(row.cells)):
        return usual
    raise LaunchError(f"{row.origin}: {own if isinstance(usual, dict) else usual}")


def _layout_or_error(columns: list[str], mapping: Columns) -> Columns | UnknownColumns:
    try:
        return find_columns(columns, mapping)
    except UnknownColumns as error:
        return error
