"""Reading one cell or field as text, a list or JSON."""

import json
from typing import Any

from launcher.data.formats.json_rows import DECODER
from launcher.errors import LaunchError

Message = dict[str, Any]


class BadRow(LaunchError):
    """What is wrong with a row. The caller adds the file and line."""


def as_text(value: Any, what: str) -> str:
    if isinstance(value, str):
        return value
    if isinstance(value, list | dict | bytes):
        raise BadRow(f"the {what} must be text, but is {str(value)[:60]}. Write it as a string.")
    return json.dumps(value) if isinstance(value, bool) else "" if value is None else str(value)


def as_list(value: Any, column: str) -> list[Any]:
    """A list, which a table holds as JSON text."""
    if isinstance(value, str):
        value = parsed(value, f"`{column}`") if value.strip() else None
    if not isinstance(value, list | dict | None):
        raise BadRow(f"`{column}` must be a list, but is {str(value)[:60]}.")
    return [value] if value and isinstance(value, dict) else list(value or [])


def parsed(text: str, what: str) -> Any:
    try:
        return DECODER.decode(text)
    except ValueError as error:
        raise BadRow(f"{what} must be JSON, but {text[:60]!r} is not: {error}.") from None


def first_of(fields: dict[str, Any], *names: str) -> Any:
    for name in names:
        if fields.get(name) is not None:
            return fields[name]
    return None


def is_empty(value: Any) -> bool:
    if isinstance(value, str):
        return value.strip() in ("", "[]", "{}", "null")
    return value is None or value == [] or value == {}
