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
    "system": ("system", "systemprompt", "systemmessage", "systeminstruction"),
    "history": ("history",),
    "reasoning": ("reasoning", "reasoningcontent", "thinking"),
    "tools": ("tools", "functions"),
    "chat_template_kwargs": ("chattemplatekwargs",),
    "text": ("text",),
}
PARTS = {name + plural: part for part in NAMES for name in NAMES[part] for plural in ("", "s")}
IGNORE = "ignore"  # the key of `data.columns` that names the columns to pass over
_CHAT = ("system", "tools", "chat_template_kwargs")
SHAPES = {
    "messages": ("messages", *_CHAT),
    "response": ("history", "prompt", "input", "reasoning", "response", *_CHAT),
    "text": ("text",),
}
# What corpora record about a document. Any other column beside `text` may be its label.
_METADATA = re.compile(
    r"(?!label|class|categ|topic|intent|sentiment|emotion|\w*valid)"
    r"\w*(id|idx|index|url|uri|path|date|timestamp|count|length|hash)s?|"
    r"licen[cs]e|meta(data)?|source|dump|lang(uage)?(score)?|title|(file)?name|file|author|split|"
    r"created(at)?|added|version|tokens|unnamed\d+|indexlevel\d+"
)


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
        part = IGNORE if key == IGNORE else PARTS.get(plain(key))
        if part is None or part in mapping:
            problem = "repeats another key" if part else "is not a part of an example"
            keys = ", ".join([*NAMES, IGNORE])
            raise LaunchError(f"data.columns: `{key}` {problem}. The keys are {keys}.")
        mapping[part] = column
    return mapping


def mapped_names(mapping: Columns) -> set[str]:
    return {plain(column) for part, column in mapping.items() if column and part != IGNORE}


def ignored_names(mapping: Columns) -> set[str]:
    return {plain(column) for column in mapping.get(IGNORE, "").split(",")}


def known_columns(columns: Iterable[str], mapping: Columns) -> int:
    """How many of these names mean something: what tells a header from a title or a row."""
    mapped = mapped_names(mapping) | {"label"}
    names = {plain(column) for column in columns if len(column) < 200}
    return sum(name in PARTS or name in mapped for name in names)


def find_columns(columns: Iterable[str], mapping: Columns, *, needs_answer: bool = True) -> Columns:
    """Detect whatever `mapping` leaves unsaid. A part mapped to "" is left out."""
    ignored = ignored_names(mapping)
    columns = [column for column in columns if column.strip() and plain(column) not in ignored]
    mapping = {part: column for part, column in mapping.items() if part != IGNORE}
    found = {part: _named(column, columns) for part, column in mapping.items() if column}
    taken = {column for candidates in found.values() for column in candidates}
    free = [column for column in columns if column not in taken]
    for column in free:
        if (part := PARTS.get(plain(column))) and part not in mapping:
            found.setdefault(part, []).append(column)
    if "prompt" not in found and "input" in found and "input" not in mapping:
        found["prompt"] = found.pop("input")
    if {"instruction", "input", "output"} <= set(map(plain, columns)) and "prompt" not in mapping:
        # Alpaca sets often carry the rendered prompt as well.
        found["prompt"] = [name for name in found.get("prompt", []) if plain(name) != "prompt"]

    asked = {"response" if part == "prompt" else part for part in mapping if mapping[part]}
    shape = next((name for names in (asked, found) for name in SHAPES if name in names), None)
    if shape == "text" and "text" not in asked:
        others = [c for c in free if c not in found["text"] and not _METADATA.fullmatch(plain(c))]
        if "prompt" in found:
            raise _unknown("`text` could be the answer, or the whole example", columns, found)
        rivals = [name for name in others if re.search("label|class|categ|text", plain(name))]
        if list(map(plain, rivals)) == ["label"] or not needs_answer:
            shape, found["prompt"], found["response"] = "response", found["text"], rivals
        elif others:
            raise _text_or_prompt(found["text"][0], others, columns)
    if not needs_answer and shape != "messages":
        if shape is None and len(columns) == 1:
            found.setdefault("prompt", columns)
        if found.get("prompt"):
            shape, found["response"] = "response", []
    if shape is None or (shape == "response" and not (found.get("prompt") and shape in found)):
        raise _unknown("cannot tell which columns hold the prompt and the answer", columns, found)
    for part in SHAPES[shape]:
        if len(found.get(part, ())) > 1:
            listed = " and ".join(f"`{name.strip()}`" for name in found[part])
            problem = f"{listed} could each be the {part}"
            if len({name.strip() for name in found[part]}) == 1:
                raise UnknownColumns(f"{problem}. Rename or remove one of them in the file.")
            raise _unknown(problem, columns, found)
    return {part: found[part][0] for part in SHAPES[shape] if found.get(part)}


def _named(wanted: str, columns: list[str]) -> list[str]:
    matches = [column for column in columns if column.rstrip() == wanted.rstrip()]
    matches = matches or [column for column in columns if plain(column) == plain(wanted)]
    if not matches:
        raise _unknown(f"data.columns names `{wanted}`, but there is no such column", columns, {})
    return matches


def _text_or_prompt(text: str, others: list[str], columns: list[str]) -> UnknownColumns:
    answer = next((name for name in others if plain(name) == "label"), others[0])
    problem = (
        f"`{text}` could be a prompt whose answer is `{answer}`. To train on it as plain text "
        f"instead, set `data.columns: {{text: {quoted(text)}}}`"
    )
    return _unknown(problem, columns, {"prompt": [text], "response": [answer]})


def _unknown(problem: str, columns: list[str], found: dict[str, list[str]]) -> UnknownColumns:
    guess = {part: names[0] for part, names in found.items() if len(names) > 1}
    if "messages" not in guess:
        pair = {part: found[part][0] for part in ("prompt", "response") if found.get(part)}
        spare = [name for name in columns if name not in pair.values() and plain(name) != "id"]
        for part in ("prompt", "response"):
            guess[part] = pair.get(part) or (spare.pop(0) if spare else "COLUMN")
    line = ", ".join(f"{part}: {quoted(column)}" for part, column in guess.items())
    return UnknownColumns(
        f"{problem}.\n  Columns found: {', '.join(map(quoted, columns[:40])) or 'none'}\n"
        f"  Name the right ones under `data:` in the recipe, like this:\n    columns: {{{line}}}"
    )


def quoted(column: str) -> str:
    """A name as YAML will read it back."""
    return column if re.fullmatch(r"[^\W\d]\w{0,60}", column) else repr(column[:60])
