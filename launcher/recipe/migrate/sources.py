"""Data sets as other tools name them, and the files that their configs point to."""

import json
import re
from pathlib import Path
from typing import Any

from launcher.recipe.migrate.conversion import Conversion

AXOLOTL_COLUMNS = {
    "field_instruction": "prompt",
    "field_input": "input",
    "field_output": "response",
    "field_system": "system",
    "field_messages": "messages",
    "field_tools": "tools",
    "field": "text",
}
FACTORY_COLUMNS = {"query": "input"} | {
    part: part for part in ("prompt", "response", "history", "messages", "system", "tools")
}
HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*(?<!\.json)(?<!\.jsonl)(?<!\.csv)(?<!\.parquet)")
DETECTED_TYPES = ("alpaca", "chat_template", "sharegpt", "completion")


def data_entries(c: Conversion, key: str, ours: str) -> None:
    """A list of data sets, each with its path and options, as Axolotl and TRL write it."""
    paths = []
    for number, entry in enumerate(_listed(c.take(key))):
        options = dict(entry) if isinstance(entry, dict) else {"path": entry}
        paths += _paths_of(options)
        kind = options.pop("type", None)
        if isinstance(kind, dict):
            options |= kind
        elif kind not in DETECTED_TYPES:
            options["type"] = kind
        elif kind == "alpaca":
            _shared(c, "tokenizer.chat_template", "alpaca", f"{key}[{number}].type")
        for option, value in options.items():
            theirs = f"{key}[{number}].{option}"
            if value is None:
                continue
            if option in AXOLOTL_COLUMNS:
                _shared(c, f"data.columns.{AXOLOTL_COLUMNS[option]}", value, theirs)
            elif option == "system_prompt":
                _shared(c, "data.system", value, theirs)
            elif option == "split":
                c.lost[theirs] = "only whole splits are read; data.limit takes the first rows"
            else:
                c.lost[theirs] = "there is no such setting; check the result with `launch preview`"
    _put_paths(c, ours, paths, key)


def _paths_of(options: dict[str, Any]) -> list[Any]:
    """Takes from `options` what it can express."""
    path = str(options.pop("path", None) or "")
    options.pop("ds_type", None)
    if not HUB_ID.fullmatch(path) or Path(path).exists():
        if options.get("split") == "train":
            del options["split"]
        return _listed(options.pop("data_files", None) or path)
    whole = re.fullmatch(r"[\w.-]+", str(options.get("split")))
    return [
        hub_path(path, options.pop("name", None), options.pop("split", None) if whole else None)
    ]


def hub_path(repository: Any, config: Any, split: Any) -> str:
    return f"{repository}{f':{config}' if config else ''}{f'@{split}' if split else ''}"


def registered_data(c: Conversion, key: str, ours: str, index: Path) -> list[str]:
    """LLaMA-Factory names data sets, and its dataset_info.json says where they are."""
    paths, known = [], read_json(index)
    for name in names(c.take(key)):
        entry = known.get(name)
        if not isinstance(entry, dict) or not (entry.get("file_name") or entry.get("hf_hub_url")):
            c.lost[f"{key} {name}"] = f"{index} does not say where it is; add its file to {ours}"
            continue
        if repository := entry.get("hf_hub_url"):
            paths.append(hub_path(repository, entry.get("subset"), entry.get("split")))
        else:
            paths.append(str(index.parent / str(entry["file_name"])))
        for part, column in dict(entry.get("columns") or {}).items():
            if part in FACTORY_COLUMNS:
                _shared(c, f"data.columns.{FACTORY_COLUMNS[part]}", column, f"{name}.{part}")
            else:
                c.lost[f"{name}.{part}"] = "only text is trained on"
        for option in sorted(entry.keys() & {"folder", "num_samples", "ranking", "tags"}):
            c.lost[f"{name}.{option}"] = "there is no such setting; check with `launch preview`"
    _put_paths(c, ours, paths, key)
    return paths


def _put_paths(c: Conversion, ours: str, paths: list[Any], theirs: str) -> None:
    c.put(ours, paths[0] if len(paths) == 1 else paths, theirs)
    if len(paths) > 1:  # one mapping would be forced on files that have other columns
        for setting in [setting for setting in c.settings if setting.startswith("data.columns.")]:
            c.lost[c.settings.pop(setting)[0]] = "with several data sets, columns are detected"


def _shared(c: Conversion, ours: str, value: Any, theirs: str) -> None:
    """A setting of one data set, which here holds for all of them."""
    if ours not in c.settings:
        c.put(ours, value, theirs)
    elif c.settings[ours][1] != value:
        c.lost[theirs] = f"{ours} holds for every data set, and has another value"


def read_json(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_bytes()))
    except (OSError, ValueError, TypeError):
        return {}


def names(value: Any) -> list[str]:
    parts = value if isinstance(value, list) else str(value or "").split(",")
    return [str(part).strip() for part in parts if str(part).strip()]


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value] if value else []
