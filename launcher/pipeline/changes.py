"""How a recipe, or the files that it names, differ from the record of a run's inputs."""

import json
import os
from collections.abc import Callable
from glob import iglob
from pathlib import Path
from typing import Any

from launcher.data import local_files
from launcher.files import read_object
from launcher.model import adapter
from launcher.model.headers import ENTRIES
from launcher.recipe import Recipe
from launcher.run.folder import RunFolder
from launcher.run.format1 import JOINT, joint_digest
from launcher.run.inputs import Inputs, Stamp
from launcher.tokenizer.value import FILE_NAMES

DATA_KEYS = ("data.path", "data.eval")
SOURCE_KEYS = ("model", *DATA_KEYS, "tokenizer.path", "tokenizer.chat_template")
# These change speed, memory or what is written, never the result.
HARMLESS = (
    *("output", "trust_remote_code", "train.gradient_accumulation"),
    *("checkpoint.", "run.", "report."),
)
PREPARED_FROM = ("model", "tokenizer.", "data.", "train.seed")  # what base/ and data/ depend on
KEYWORDS = ("auto", "alpaca", "chatml")
MOST_FILES_NAMED = 5


def flat(recipe: Recipe) -> dict[str, Any]:
    """The settings by their dotted keys."""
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

    A source that is gone, or that names the run's own copy, keeps the path that it had `before`.
    """
    now, earlier = flat(recipe), flat(before or recipe)
    sources = {
        key: _map_paths(_absolute, now[key])
        if any(map(_exists, _paths(now[key]))) and not names_own_copy(key, now[key], run)
        else earlier[key]
        for key in SOURCE_KEYS
    }
    deepspeed = _map_paths(_absolute, now["run.deepspeed"])
    return with_settings(recipe, sources | {"run.deepspeed": deepspeed, "output": str(run.path)})


def own_copy(key: str, run: RunFolder) -> Path:
    """Where the run keeps what it read from a source."""
    return run.data if key in DATA_KEYS else run.base


def names_own_copy(key: str, value: Any, run: RunFolder) -> bool:
    return isinstance(value, str) and Path(value).resolve() == own_copy(key, run)


def local_paths(recipe: Recipe) -> list[tuple[str, str]]:
    settings = flat(recipe)
    return [(key, path) for key in SOURCE_KEYS for path in _paths(settings[key]) if _exists(path)]


def setting_changes(before: Recipe, recipe: Recipe, run: RunFolder) -> dict[str, str]:
    """The settings that would alter training. Files at another path are judged by their content."""
    old, new = _effective(before), _effective(recipe)
    if old["train.precision"] == "auto":
        old["train.precision"] = read_object(run.plan).get("precision", new["train.precision"])
    if new["train.precision"] == "auto" and old["train.precision"] != "int8":
        del new["train.precision"]
    return {
        key: f"{key}: {_shown(old[key])} -> {_shown(new[key])}"
        for key in new
        if key in old and old[key] != new[key]
        if not (key in SOURCE_KEYS and _may_be_same_source(key, old[key], new[key], run))
    }


def _effective(recipe: Recipe) -> dict[str, Any]:
    ignored = list(HARMLESS)
    if recipe.method == "full":
        ignored.append("lora.")
    if recipe.train.max_steps:
        ignored.append("train.epochs")
    settings = flat(recipe) | {"train.learning_rate": recipe.learning_rate}
    return {key: value for key, value in settings.items() if not key.startswith(tuple(ignored))}


def _may_be_same_source(key: str, old: Any, new: Any, run: RunFolder) -> bool:
    if names_own_copy(key, new, run):
        return True
    if _map_paths(lambda _: "", old) != _map_paths(lambda _: "", new):
        return False  # more than the paths differs
    return all(map(_may_be_same_path, _paths(old), _paths(new)))


def _may_be_same_path(old: str, new: str) -> bool:
    if not Path(old).is_absolute():  # a Hub id or a keyword
        return old == new
    # A relative path that is gone may be the same one, typed in a project that has moved.
    tail = "/".join(part for part in Path(new).parts if part not in ("..", "/"))
    return _exists(new) or (new not in KEYWORDS and old.endswith(f"/{tail}"))


def source_files(recipe: Recipe) -> dict[str, list[Path]]:
    """The local files that each source key stands for now, in the order they are read."""
    files = local_files(recipe.data)
    for key in ("tokenizer.path", "tokenizer.chat_template"):
        places = [Path(path) for path in _paths(flat(recipe)[key]) if _exists(path)]
        inside = [place / name for place in places for name in FILE_NAMES]
        files[key] = list(filter(Path.is_file, places + inside))
    return files | {"model": _model_files(Path(recipe.model))}


def _model_files(folder: Path) -> list[Path]:
    """Only those that are read: a model's folder may hold its weights in several formats."""
    if (run := RunFolder.containing(folder)) and folder.resolve() in (run.path, run.checkpoints):
        folder = run.final
    entry = next((name for name in (*ENTRIES, *adapter.ENTRIES) if (folder / name).is_file()), "")
    index = read_object(folder / entry) if entry.endswith(".json") else {}
    shards = sorted(set(map(str, index.get("weight_map", {}).values())))
    names = ["config.json", "generation_config.json", *FILE_NAMES, entry, *shards]
    return [folder / name for name in names if (folder / name).is_file()]


def file_changes(inputs: Inputs, recipe: Recipe, run: RunFolder) -> dict[str, str]:
    """How each source's files differ. A source that is wholly gone is not needed any more."""
    old, new, changes = flat(inputs.recipe), flat(recipe), {}
    for key, paths in source_files(recipe).items():
        if key not in inputs.files or names_own_copy(key, new[key], run):
            continue
        stamps = inputs.files[key]
        places = {_absolute(path) for path in _paths(new[key]) if _exists(path)}
        elsewhere = bool(places - set(_paths(old[key])))
        if key == "model" and not elsewhere:  # its files may be deleted one by one, to free a disk
            stamps = [stamp for stamp in stamps if stamp.name in {path.name for path in paths}]
        if key == "model":
            stamps, paths = sorted(stamps, key=lambda stamp: stamp.name), sorted(paths)
        if (paths or elsewhere) and (differences := _differences(stamps, paths)):
            more = ", and more" * (len(differences) > MOST_FILES_NAMED)
            changes[key] = f"{key}: {', '.join(differences[:MOST_FILES_NAMED])}{more}"
    return changes


def _differences(stamps: list[Stamp], paths: list[Path]) -> list[str]:
    """Files count by content and order, so that one may be renamed."""
    if stamps and stamps[0].name == JOINT:
        return [] if joint_digest(paths) == stamps[0].digest else ["its content has changed"]
    if len(stamps) == len(paths) and all(map(Stamp.matches, stamps, paths)):
        return []
    now = list(map(Stamp.of, paths))
    old_names, old_digests = {stamp.name for stamp in stamps}, {stamp.digest for stamp in stamps}
    differences = [
        f"{path} {'has changed' if path.name in old_names else 'is new'}"
        for path, stamp in zip(paths, now, strict=True)
        if stamp.digest not in old_digests
    ]
    edited = {stamp.name for stamp in now if stamp.digest not in old_digests}
    digests = {stamp.digest for stamp in now}
    gone = (stamp for stamp in stamps if stamp.digest not in digests and stamp.name not in edited)
    differences += [f"{stamp.name} is missing" for stamp in gone]
    return differences or ["the files come in another order or number"]


def _paths(value: Any) -> list[str]:
    """The paths and names in a source setting: one, or a list whose entries may be mappings."""
    entries = value if isinstance(value, list) else [value]
    paths = [entry["path"] if isinstance(entry, dict) else entry for entry in entries]
    return [path for path in paths if isinstance(path, str)]


def _map_paths(change: Callable[[str], str], value: Any) -> Any:
    match value:
        case list():
            return [_map_paths(change, entry) for entry in value]
        case dict():
            return value | {"path": change(value["path"])}
        case str():
            return change(value)
    return value


def _exists(path: str) -> bool:
    """Whether a path or a glob names something on this machine."""
    return path not in KEYWORDS and (os.path.exists(path) or any(iglob(path, recursive=True)))  # noqa: PTH110, PTH207


def _absolute(path: str) -> str:
    return str(Path(path).absolute()) if _exists(path) else path


def _shown(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False).strip('"')[:200]
