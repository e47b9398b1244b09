"""Which column holds what."""

import re
import unicodedata
from collections.abc import Iterable, Mapping
from functools import lru_cache

from launcher.errors import LaunchError

Columns = dict[str, str]  # a part of an example, such as "prompt", to the column that holds it

NAMES = {
    "messages": ("messages", "conversations", "conversation", "dialogue", "dialog", "chat"),
    "prompt": ("prompt", "instruction", "question", "query", "problem", "user", "human"),
    "input": ("input", "context"),
    "response": ("response", "output", "completion", "answer", "solution", "assistant", "target"),
    "system": ("system", "systemprompt", "systemmessage"),
    "history": ("history",),
    "reasoning": ("reasoning", "reasoningcontent", "thinking"),
    "tools": ("tools", "functions"),
    "text": ("text",),
}
PARTS = {name + plural: part for part in NAMES for name in NAMES[part] for plural in ("", "s")}
SHAPES = {
    "messages": ("messages", "system", "tools"),
    "response": ("system", "history", "prompt", "input", "reasoning", "response", "tools"),
    "text": ("text",),
}


class UnknownColumns(LaunchError):
    """The columns fit no shape, or fit in several ways."""


@lru_cache(maxsize=4096)
def plain(name: str) -> str:
    """A column or role name without its case, spacing and punctuation."""
    return re.sub(r"[\W_]+", "", unicodedata.normalize("NFKC", name)).casefold() or name.strip()


def read_mapping(columns: Mapping[str, str] | None) -> Columns:
    """`data.columns`, with keys such as `instruction` turned into the part that they mean."""
    mapping = {}
    for key, column in (columns or {}).items():
        part = PARTS.get(plain(key))
        if part is None or part in mapping:
            problem = "repeats another key" if part else "is not a part of an example"
            raise LaunchError(f"data.columns: `{key}` {problem}. The keys are {', '.join(NAMES)}.")
        mapping[part] = column
    return mapping


def known_columns(columns: Iterable[str], mapping: Columns) -> int:
    """How many of these names mean something: what tells a header from a title or a row."""
    mapped = {plain(column) for column in mapping.values() if column}
    names = {plain(column) for column in columns if len(column) < 200}
    return sum(name in PARTS or name in mapped for name in names)


def find_columns(columns: Iterable[str], mapping: Columns) -> Columns:
    """Detect whatever `mapping` leaves unsaid. A part mapped to "" is left out."""
    columns = [column for column in columns if column.strip()]
    found = {part: _named(column, columns) for part, column in mapping.items() if column}
    taken = {column for candidates in found.values() for column in candidates}
    for column in columns:
        part = PARTS.get(plain(column))
        if part and part not in mapping and column not in taken:
            found.setdefault(part, []).append(column)
    if "prompt" not in found and "input" in found and "input" not in mapping:
        found["prompt"] = found.pop("input")
    if {"instruction", "input", "output"} <= set(map(plain, columns)) and "prompt" not in mapping:
        # Alpaca sets often carry the rendered prompt as well.
        found["prompt"] = [name for name in found.get("prompt", []) if plain(name) != "prompt"]

    asked = {"response" if part == "prompt" else part for part in mapping if mapping[part]}
    shape = next((name for names in (asked, found) for name in SHAPES if name in names), None)
    if shape == "text" and "prompt" in found and "text" not in asked:
        raise _unknown("`text` could be the answer, or the whole example", columns, found)
    if shape is None or (shape == "response" and not (found.get("prompt") and shape in found)):
        raise _unknown("cannot tell which columns hold the prompt and the answer", columns, found)
    for part in SHAPES[shape]:
        if len(found.get(part, ())) > 1:
            rivals = " and ".join(f"`{column}`" for column in found[part])
            raise _unknown(f"{rivals} could each be the {part}", columns, found)
    return {part: found[part][0] for part in SHAPES[shape] if part in found}


def _named(wanted: str, columns: list[str]) -> list[str]:
    matches = [column for column in columns if column == wanted]
    matches = matches or [column for column in columns if plain(column) == plain(wanted)]
    if not matches:
        raise _unknown(f"data.columns names `{wanted}`, but there is no such column", columns, {})
    return matches


def _unknown(problem: str, columns: list[str], found: dict[str, list[str]]) -> UnknownColumns:
    guess = {part: names[0] for part, names in found.items() if len(names) > 1}
    if "messages" not in guess:
        pair = {part: found[part][0] for part in ("prompt", "response") if found.get(part)}
        spare = [name for name in columns if name not in pair.values() and plain(name) != "id"]
        for part in ("prompt", "response"):
            guess[part] = pair.get(part) or (spare.pop(0) if spare else "COLUMN")
    line = ", ".join(f"{part}: {_quoted(column)}" for part, column in guess.items())
    return UnknownColumns(
        f"{problem}.\n  Columns found: {', '.join(map(_quoted, columns[:40])) or 'none'}\n"
        f"  Name the right ones under `data:` in the recipe, like this:\n    columns: {{{line}}}"
    )


def _quoted(column: str) -> str:
    """A name as YAML will read it back."""
    return column if re.fullmatch(r"[^\W\d]\w{0,60}", column) else repr(column[:60])
