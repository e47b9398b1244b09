"""Turning the schema's complaints into one sentence for each mistake."""

from collections.abc import Iterator
from difflib import get_close_matches
from typing import Any, Literal, get_args, get_origin

from pydantic import ValidationError
from pydantic.fields import FieldInfo

from launcher.recipe.document import Key, dotted
from launcher.recipe.schema import DataEntry, Recipe, Section, Unclear

# Names that other tools use, which no measure of spelling would lead to ours.
SYNONYMS = {
    "lr": "train.learning_rate",
    "r": "lora.rank",
    "batch_size": "train.global_batch_size",
    "steps": "train.max_steps",
    "dataset": "data.path",
    "base_model": "model",
    "target_modules": "lora.targets",
    "save_steps": "checkpoint.every",
}


def fields(section: type[Section] = Recipe, key: Key = ()) -> Iterator[tuple[Key, FieldInfo]]:
    """Every section and setting, in the schema's order."""
    for name, info in section.model_fields.items():
        yield (*key, name), info
        if inner := section_of(info):
            yield from fields(inner, (*key, name))


def section_of(info: FieldInfo) -> type[Section] | None:
    kind = info.annotation
    return kind if isinstance(kind, type) and issubclass(kind, Section) else None


def describe(error: ValidationError, most: int) -> dict[Key, str]:
    """What is wrong with each key. A union's several complaints about one value become one."""
    details = error.errors(include_url=False)
    known = dict(fields())
    grouped: dict[Key, list[Any]] = {}
    # A mapping in `data.path` can only be meant as an entry, so the union's other members are moot.
    in_entries = [detail for detail in details if _entry_key(detail["loc"])]
    for detail in details:
        key = detail["loc"]
        if entry := _entry_key(key):
            key = entry
            known |= dict(fields(DataEntry, entry[:-1]))
        elif in_entries and key[:2] == ("data", "path"):
            continue
        while detail["type"] != "extra_forbidden" and key and key not in known:
            key = key[:-1]
        grouped.setdefault(key, []).append(detail)
    return {key: _sentence(key, grouped[key], known) for key in list(grouped)[:most]}


def _entry_key(location: Key) -> Key | None:
    """(data, path, index, setting), without the names that pydantic gives to a union's members."""
    if location[:2] == ("data", "path") and location[4:5] == ("DataEntry",) and location[5:]:
        return ("data", "path", location[3], location[5])
    return None


def _sentence(key: Key, details: list[Any], known: dict[Key, FieldInfo]) -> str:
    kind, value = details[0]["type"], details[0]["input"]
    if kind == "extra_forbidden":
        return f"is not a setting. {_nearest_key(key, known)}"
    for detail in details:
        if isinstance(reason := detail.get("ctx", {}).get("error"), Unclear):
            return str(reason)
    info = known[key]
    section = section_of(info)
    if kind == "missing":
        return f"is required. {info.description}"
    if section:
        example = next(iter(section.model_fields))
        return f"is a section, not a value. Put settings such as `{example}:` indented below it."
    wanted = [
        detail["msg"]
        .removeprefix("Input should be ")
        .removeprefix("Value error, ")
        .split(", un")[0]
        for detail in details
    ]
    shown = "an empty value" if value is None else f"{value!r:.80}"
    sentence = f"should be {' or '.join(dict.fromkeys(wanted))}, not {shown}."
    nearest = get_close_matches(str(value)[:80].lower(), list(choices(info.annotation)), n=1)
    return f"{sentence} Did you mean `{nearest[0]}`?" if nearest else sentence


def choices(annotation: Any) -> Iterator[str]:
    for part in get_args(annotation):
        yield from [part] if get_origin(annotation) is Literal else choices(part)


def _nearest_key(key: Key, known: dict[Key, FieldInfo]) -> str:
    name = str(key[-1])[:80].lower().replace("-", "_")
    if not name.isprintable():
        return "It holds a no-break space or another invisible character. Type it again."
    if ":" in name or "=" in name:
        return "Write `key: value`, with a space after the colon."
    siblings = {str(other[-1]): dotted(other) for other in known if other[:-1] == key[:-1]}
    settings = [other for other, _ in fields()]
    anywhere = {str(other[-1]): dotted(other) for other in settings} | SYNONYMS
    anywhere |= {dotted(other): dotted(other) for other in settings}
    for names, cutoff in ((siblings, 0.8), (anywhere, 0.8), (siblings, 0.6), (anywhere, 0.6)):
        if nearest := get_close_matches(name, names, n=1, cutoff=cutoff):
            meant = names[nearest[0]]
            section, _, setting = meant.rpartition(".")
            if section == dotted(key[:-1]):
                return f"Did you mean `{meant}`?"
            place = f"indented under `{section}:`" if section else "not indented"
            return f"Did you mean `{meant}`? In a file that is `{setting}:`, {place}."
    return f"The settings here are {', '.join(siblings)}."
