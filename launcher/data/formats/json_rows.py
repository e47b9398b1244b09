"""JSON and JSONL as one format: a stream of values, read without holding the file in memory.

The standard library decodes each row. A streaming parser such as ijson would not give its line
number, rejects the NaN that Python and pandas write, and turns half a character into "?".
"""

import json
import re
from collections.abc import Iterator
from typing import Any, TextIO

from launcher.data.columns import Columns, known_columns, plain
from launcher.data.formats.rows import DataFile, Row, open_text
from launcher.data.limits import MAX_ROW, nested_too_deeply, row_too_long
from launcher.errors import LaunchError

BLOCK = 2**20
_BLANK = re.compile(r"[\s\ufeff]*")  # joining files leaves their BOMs between rows


class TypedNumber(float):
    """A number that prints as it was typed, so that an answer of 1.10 does not become 1.1."""

    def __init__(self, text: str):
        self.text = text

    def __str__(self) -> str:
        return self.text


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    value = dict(pairs)
    if len(value) < len(pairs):
        for key, item in pairs:
            if value[key] != item:
                raise ValueError(f'the key "{key}" is given twice')
    return value


# pandas writes a missing cell as NaN.
DECODER = json.JSONDecoder(
    parse_float=TypedNumber,
    parse_constant=lambda name: None if name == "NaN" else name,
    object_pairs_hook=_object,
)


def read_json(source: DataFile, mapping: Columns, *, lists_are_rows: bool) -> Iterator[Row]:
    with open_text(source) as file:
        previous = 0
        values = _values(_Stream(file, source.name), mapping, lists_are_rows)
        for number, (line, value) in enumerate(values, start=1):
            origin = f"{source.name}:{line}" + (f" (row {number})" if line == previous else "")
            previous = line
            if isinstance(value, list):
                value = {"messages": value}
            if not isinstance(value, dict | None):
                raise LaunchError(
                    f'{origin}: a row must be an object, such as {{"text": "..."}}, '
                    f"but this is {json.dumps(value)[:40]}."
                )
            yield Row(origin, value or {})


def _values(stream: "_Stream", mapping: Columns, lists_are_rows: bool) -> Iterator[tuple[int, Any]]:
    is_first = True
    while opening := stream.peek():
        line = stream.line
        if opening != "[" or lists_are_rows:
            value = stream.value()
            if stream.peek() == ",":
                stream.advance()
            is_whole_file, is_first = is_first and not stream.peek(), False
            yield from (
                (line, row) for row in (_unwrapped(value, mapping) if is_whole_file else [value])
            )
            continue
        items = _items(stream)
        for first in items:
            if _is_message(first[1]):  # a bare conversation, not a list of rows
                yield line, [first[1], *(value for _, value in items)]
            else:
                yield first
                yield from items


def _items(stream: "_Stream") -> Iterator[tuple[int, Any]]:
    stream.advance()
    while stream.peek() != "]":
        yield stream.line, stream.value()
        following = stream.peek()
        if following == ",":
            stream.advance()
        elif following != "]":
            problem = "a comma is missing" if following else "the file ends before its closing ]"
            raise LaunchError(f"{stream.origin}: not valid JSON: {problem}.")
    stream.advance()


def _is_message(value: Any) -> bool:
    names = set(map(plain, value)) if isinstance(value, dict) else set()
    return {"role", "content"} <= names or {"from", "value"} <= names


def _unwrapped(value: Any, mapping: Columns) -> list[Any]:
    """The rows of `{"data": [...]}`; or else the value, which is a row itself."""
    # Axolotl's `segments` are the pieces of one example.
    if not isinstance(value, dict) or known_columns(value, mapping) or "segments" in value:
        return [value]
    lists = [item for item in value.values() if isinstance(item, list) and item]
    tables = [rows for rows in lists if all(isinstance(row, dict) for row in rows)]
    if len(tables) != 1 or _is_message(tables[0][0]):
        return [value]
    wraps = len(value) == 1 or known_columns(tables[0][0], mapping)
    return tables[0] if wraps else [value]


class _Stream:
    def __init__(self, file: TextIO, name: str):
        self._file, self._name = file, name
        self._text, self._position, self.line = "", 0, 1

    @property
    def origin(self) -> str:
        return f"{self._name}:{self.line}"

    def advance(self, end: int | None = None) -> None:
        end = self._position + 1 if end is None else end
        self.line += self._text.count("\n", self._position, end)
        self._position = end

    def peek(self) -> str:
        """The next character that is not blank, or nothing at the end of the file."""
        while True:
            blank = _BLANK.match(self._text, self._position)
            assert blank
            self.advance(blank.end())
            if self._position < len(self._text) or not self._read_more():
                return self._text[self._position : self._position + 1]

    def value(self) -> Any:
        while True:
            try:
                value, end = DECODER.raw_decode(self._text, self._position)
            except json.JSONDecodeError as error:
                cut_off = error.pos > len(self._text) - 16 or error.msg.startswith("Unterminated")
                if cut_off and len(self._text) - self._position > MAX_ROW:
                    raise row_too_long(self.origin) from None
                if not (cut_off and self._read_more()):
                    raise self._malformed(error) from None
            except RecursionError:
                raise nested_too_deeply(self.origin) from None
            except ValueError as error:
                raise LaunchError(f"{self.origin}: not valid JSON: {error}.") from None
            else:
                if end - self._position > MAX_ROW:
                    raise row_too_long(self.origin)
                self.advance(end)
                return value

    def _read_more(self) -> bool:
        more = self._file.read(max(BLOCK, len(self._text) - self._position))
        if more:
            self._text, self._position = self._text[self._position :] + more, 0
        return bool(more)

    def _malformed(self, error: json.JSONDecodeError) -> LaunchError:
        line = self.line + self._text.count("\n", self._position, error.pos)
        where = f"line {line}, " if line != self.line else ""
        before = self._text[max(self._position, error.pos - 30) : error.pos + 10]
        problem = error.msg.removesuffix(" at").removesuffix(" starting")
        return LaunchError(
            f"{self.origin}: this row is not valid JSON: {problem} ({where}near {before!r}). "
            "Correct or remove it."
        )
