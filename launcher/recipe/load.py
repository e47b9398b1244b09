"""A recipe from a file and dotted overrides, with all of its mistakes listed together."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import yaml
from pydantic import ValidationError

from launcher.errors import LaunchError
from launcher.recipe.document import (
    NULLS,
    Key,
    dotted,
    parse_document,
    read_document,
    unquoted_value,
)
from launcher.recipe.mistakes import choices, describe, fields, section_of
from launcher.recipe.schema import Recipe

MAX_LISTED = 30
FREE_TEXT = [("data", "system")]


def load_recipe(path: Path, overrides: Sequence[str] = ()) -> Recipe:
    document = read_document(path)
    if not document.value and not overrides:
        raise LaunchError(f"{path}: is empty. `launch init` writes a recipe to start from.")
    values = document.value or {}
    if not isinstance(values, dict):
        raise LaunchError(
            f"{document.name}: is not a recipe, which is lines of `key: value`. "
            "`launch init` writes one to start from."
        )
    sections = [str(key[0]) for key, info in fields() if section_of(info)]
    values = values | {name: {} for name in sections if values.get(name) is None}
    mistakes = [(line, f"{document.name}:{line}: {text}") for line, text in document.repeats]
    last = max(document.lines.values(), default=0) + 1
    overridden: list[Key] = []
    for override in overrides:
        name, equals, text = override.partition("=")
        if not equals or name.startswith("-"):
            advice = "is not an override. Write key=value, as in train.epochs=2."
            mistakes.append((last, f"command line: {override}: {advice}"))
            continue
        key = tuple(name.strip().split("."))
        value = _override_value(key, text)
        if name in sections and isinstance(value, dict) and isinstance(values[name], dict):
            overridden += [(name, inner) for inner in value]
            values[name] = values[name] | value
        else:
            overridden.append(key)
            assign(values, key, value)
    _lower_keywords(values)
    try:
        recipe = Recipe.model_validate(values)
    except ValidationError as error:
        for wrong, sentence in describe(error, MAX_LISTED).items():
            line, place = _line_of(wrong, document.lines), document.name
            if any(wrong[: len(other)] == other[: len(wrong)] for other in overridden):
                line, place = last, "command line"
            elif line:
                place = f"{place}:{line}"
            mistakes.append((line, f"{place}: {dotted(wrong):.80}: {sentence}"))
    if mistakes:
        raise LaunchError("\n".join(text for _, text in sorted(mistakes)[:MAX_LISTED]))
    return recipe


def _line_of(key: Key, lines: dict[Key, int]) -> int:
    """A key that an entry of a list lacks is shown at the entry's first line."""
    if key not in lines and len(key) > 2:
        return min((line for other, line in lines.items() if other[:-1] == key[:-1]), default=0)
    return lines.get(key, 0)


def _override_value(key: Key, text: str) -> Any:
    """Lists, mappings and quoted text are YAML. Anything else is taken as typed, `#` and all."""
    if text.startswith(("[", "{", '"', "'")) and key not in FREE_TEXT:
        with suppress(LaunchError):  # a glob such as [ab].jsonl
            return parse_document(f"value: {text}", "command line", key).value["value"]
    return unquoted_value(key, text)


def _lower_keywords(values: dict[str, Any]) -> None:
    """`LoRA` and `BF16` are how people write them."""
    for key, info in fields():
        section, _, name = dotted(key).rpartition(".")
        holder = values[section] if section else values
        value = holder.get(name) if isinstance(holder, dict) else None
        if isinstance(value, str) and value.lower() in choices(info.annotation):
            holder[name] = value.lower()


def assign(values: dict[str, Any], key: tuple[str, ...], value: Any) -> None:
    for name in key[:-1]:
        if not isinstance(values.get(name), dict):
            values[name] = {}
        values = values[name]
    values[key[-1]] = value


def recipe_text(recipe: Recipe, *, defaults: bool = True) -> str:
    """YAML that loads as the same recipe."""
    values = recipe.model_dump(mode="json", exclude_defaults=not defaults)
    return yaml.dump(values, Dumper=_Dumper, sort_keys=False, allow_unicode=True, width=100)


class _Dumper(yaml.SafeDumper):
    def represent_text(self, text: str) -> yaml.ScalarNode:
        quoted = text in NULLS or not text.isprintable()
        return self.represent_scalar("tag:yaml.org,2002:str", text, '"' if quoted else None)


_Dumper.add_representer(str, _Dumper.represent_text)
