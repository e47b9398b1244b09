"""How a recipe, its model or its data differ from what a run was started with."""

import hashlib
import json
import os
from contextlib import suppress
from glob import glob, has_magic
from pathlib import Path
from typing import Any

from launcher.data import data_changes
from launcher.preflight import source_changes
from launcher.recipe import Recipe
from launcher.run.folder import RunFolder
from launcher.run.state import State, read_state
from launcher.tokenizer.value import FILE_NAMES

SOURCES = ("model", "data.path", "data.eval", "tokenizer.path", "tokenizer.chat_template")
# These change speed, memory or what is written, never the result.
HARMLESS = (
    *("output", "trust_remote_code", "train.gradient_accumulation"),
    *("checkpoint.", "run.", "report."),
)
PREPARED_FROM = ("model", "tokenizer.", "data.", "train.seed")
KEYWORDS = ("auto", "alpaca", "chatml")


def flat(recipe: Recipe) -> dict[str, Any]:
    settings: dict[str, Any] = {}
    for name, value in recipe.model_dump(mode="json").items():
        inner = value.items() if isinstance(value, dict) else [("", value)]
        settings |= {f"{name}.{key}".rstrip("."): setting for key, setting in inner}
    return settings


def with_settings(recipe: Recipe, settings: dict[str, Any]) -> Recipe:
    values = recipe.model_dump(mode="json")
    for key, value in settings.items():
        section, _, name = key.rpartition(".")
        (values[section] if section else values)[name] = value
    return Recipe.model_validate(values)


def anchored(recipe: Recipe, run: RunFolder, before: Recipe | None = None) -> Recipe:
    """The recipe with its local paths made absolute, so that it holds in any directory.

    A source that has gone keeps the path that it had `before`.
    """
    now, earlier = flat(recipe), flat(before or recipe)
    sources = {key: _absolute(now[key]) if _is_local(now[key]) else earlier[key] for key in SOURCES}
    return with_settings(recipe, sources | {"output": str(run.path)})


def setting_changes(before: Recipe, recipe: Recipe, run: RunFolder) -> dict[str, str]:
    """The settings that would alter training. Files at another path are judged by their content."""
    old, new = _effective(before), _effective(recipe)
    if "auto" in (old["train.precision"], new["train.precision"]):
        settled = _settled_precision(run) or new["train.precision"]
        old["train.precision"] = "auto" if new["train.precision"] == "auto" else settled
    return {
        key: f"{key}: {_shown(old[key])} -> {_shown(new[key])}"
        for key in new
        if key in old and old[key] != new[key]
        if not (key in SOURCES and _may_be_same_source(key, old[key], new[key]))
    }


def file_changes(recipe: Recipe, run: RunFolder) -> list[str]:
    """How the sources that are still present differ. Those that have gone are not needed."""
    recorded = (read_state(run) or State()).digests
    edited = [key for key, digest in digests(recipe).items() if recorded.get(key, digest) != digest]
    return [
        *(f"model: {change}" for change in source_changes(recipe.model, run.base)),
        *(f"data: {change}" for change in data_changes(recipe.data, run.data)),
        *(f"{key}: the content of {flat(recipe)[key]} has changed" for key in edited),
    ]


def local_sources(recipe: Recipe) -> list[tuple[str, str]]:
    settings = flat(recipe)
    return [(key, path) for key in SOURCES for path in _listed(settings[key]) if _is_local(path)]


def digests(recipe: Recipe) -> dict[str, str]:
    found = {}
    for key in ("tokenizer.path", "tokenizer.chat_template"):
        if _is_local(location := flat(recipe)[key]):
            candidates = [Path(location), *(Path(location, name) for name in FILE_NAMES)]
            contents = [path.read_bytes() for path in candidates if path.is_file()]
            found[key] = hashlib.sha256(b"\0".join(contents)).hexdigest()
    return found


def _effective(recipe: Recipe) -> dict[str, Any]:
    unused = ("lora.",) * (recipe.method == "full") + ("train.epochs",) * bool(
        recipe.train.max_steps
    )
    settings = flat(recipe) | {"train.learning_rate": recipe.learning_rate}
    return {key: value for key, value in settings.items() if not key.startswith(HARMLESS + unused)}


def _settled_precision(run: RunFolder) -> str | None:
    with suppress(OSError, ValueError, KeyError):
        return json.loads(run.plan.read_bytes())["precision"]
    return None


def _may_be_same_source(key: str, old: Any, new: Any) -> bool:
    olds, news = _listed(old), _listed(new)
    if len(olds) != len(news) or not all(isinstance(path, str) for path in olds + news):
        return False
    if key.startswith("data."):
        # Checksums show a new or edited file, but not a new order or a part of the old files.
        pairs = list(zip(olds, map(Path, _absolute(news)), strict=True))
        if any(str(path) != before and str(path) in olds for before, path in pairs):
            return False
        if any(
            Path(before).name != path.name and not _is_one_file(before) for before, path in pairs
        ):
            return False
    return all(map(_may_be_same_path, olds, news))


def _is_one_file(path: str) -> bool:
    return bool(Path(path).suffix) and not has_magic(path) and not Path(path).is_dir()


def _may_be_same_path(old: str, new: str) -> bool:
    if not Path(old).is_absolute():  # a Hub id or a keyword
        return old == new
    tail = "/".join(part for part in Path(new).parts if part not in ("..", "/"))
    return _is_local(new) or (new not in KEYWORDS and old.endswith(f"/{tail}"))


def _is_local(location: Any) -> bool:
    paths = [path for path in _listed(location) if isinstance(path, str) and path not in KEYWORDS]
    return any(os.path.exists(path) or glob(path, recursive=True) for path in paths)  # noqa: PTH110, PTH207


def _absolute(location: Any) -> Any:
    if isinstance(location, list):
        return list(map(_absolute, location))
    return str(Path(location).absolute()) if _is_local(location) else location


def _listed(location: Any) -> list[Any]:
    return location if isinstance(location, list) else [location]


def _shown(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False).strip('"')[:200]
