"""Data sets as the other tools name them, turned into entries of `data.path`."""

import glob
import os
import re
from pathlib import Path
from typing import Any

from launcher.hub import HUB_ID
from launcher.recipe.migrate.conversion import Conversion, listed

Entry = dict[str, Any]  # the keys of the schema's DataEntry
DATA_SUFFIXES = (".json", ".jsonl", ".csv", ".tsv", ".parquet", ".arrow", ".txt", ".gz", ".zst")
FIRST_ROWS = re.compile(r"(?P<split>[\w.-]+)\[0?:(?P<count>[1-9]\d*)(?P<percent>%?)\]")
# The keys and roles of a message that are recognised without being named.
ROLE_KEYS, CONTENT_KEYS = ("role", "from", "speaker"), ("content", "value", "text")
ROLES = {
    "system": ("system",),
    "user": ("user", "human"),
    "assistant": ("assistant", "gpt", "model", "bot"),
    "tool": ("tool", "observation"),
    "function": ("function_call", "tool_call"),
}
RENAME_IN_DATA = "messages need the keys role and content, or from and value, and the usual roles"


def hub_path(repository: Any, subset: Any, split: Any) -> str:
    return f"{repository}{f':{subset}' if subset else ''}@{split}"


def located(c: Conversion, options: dict[str, Any], theirs: str) -> list[Entry]:
    """Entries for the arguments of `datasets.load_dataset`, which it takes from `options`."""
    path, split = str(options.pop("path", "")), str(options.pop("split", "train"))
    options.pop("ds_type", None)
    part: Entry = {}
    if found := FIRST_ROWS.fullmatch(split):
        count = int(found["count"])
        part = {"weight": count / 100} if found["percent"] else {"limit": count}
        if found["percent"]:
            c.lost[f"{theirs}.split"] = f"`weight` takes a random {count}% and not the first rows"
        split = found["split"]
    elif not re.fullmatch(r"[\w.-]+", split):
        c.lost[f"{theirs}.split"] = f"the whole split is read, and not only {split}"
        split = re.split(r"[^\w.-]", split)[0]
    if "://" in path:
        c.lost[f"{theirs}.path"] = "download this data set, and put its file in data.path"
        return []
    files = options.pop("data_files", None)
    if isinstance(files, dict):
        files = files.get(split)
    is_local = os.path.exists(path) or path.endswith(DATA_SUFFIXES)  # noqa: PTH110 (never raises)
    if "/" in path and HUB_ID.fullmatch(path) and not is_local:
        if files:
            c.lost[f"{theirs}.data_files"] = f"all of {path} is read; download the files to pick"
        path = hub_path(path, options.pop("name", None), split)
    elif files:  # `path` is then a folder, or a format such as `json`
        if len(listed(files)) > 1 and "limit" in part:
            c.lost[f"{theirs}.split"] = "`limit` counts the rows of each file, not of them all"
        return [{"path": _in_folder(path, str(file)), **part} for file in listed(files)]
    elif split != "train":
        part["split"] = split
    return [{"path": path, **part}] if path else []


def _in_folder(folder: str, file: str) -> str:
    """`load_dataset` looks for data_files in the folder that it is given."""
    inside = str(Path(folder, file))
    return inside if glob.glob(inside) else file  # noqa: PTH207 (the pattern may be absolute)


def switch_off_unread(entry: Entry, parts: list[str]) -> None:
    """Columns named after `parts` would be detected here, though the other tool ignores them."""
    try:
        with Path(entry["path"]).open("rb") as file:
            start = file.read(2**20).decode(errors="replace")
    except (OSError, TypeError, ValueError):
        return
    header = start.partition("\n")[0]
    columns = entry.get("columns", {})
    for part in parts:
        named = re.search(rf'"{part}"\s*:', start) or part in re.split(r'["\r,;\t]', header)
        if named and part not in columns and part not in columns.values():
            entry["columns"] = columns = columns | {part: ""}


def put_training_data(c: Conversion, entries: list[Entry], theirs: str) -> None:
    """One data set has its settings in the `data` section; several have their own."""
    for entry in entries:
        entry["path"] = str(entry["path"]).removesuffix("@train")  # the default of data.split
    if len(entries) == 1 and "weight" not in entries[0]:
        for key, value in entries[0].items():
            c.put(f"data.{key}", value, theirs if key == "path" else f"{theirs} {key}")
    else:
        c.put(
            "data.path", [entry if len(entry) > 1 else entry["path"] for entry in entries], theirs
        )


def put_evaluation_data(c: Conversion, entries: list[Entry], theirs: str) -> None:
    """`data.eval` is one path, which is read with the settings of the `data` section."""
    for entry in entries[:1]:
        c.put("data.eval", entry["path"], theirs)
        for key in entry.keys() - {"path"}:
            if key == "limit" or entry[key] != c.value(f"data.{key}"):
                c.lost[f"{theirs} {key}"] = f"data.eval is read whole, and has no {key} of its own"
    if others := [str(entry["path"]) for entry in entries[1:]]:
        c.lost[theirs] = f"data.eval takes one data set, so it lacks {', '.join(others)}"


def put_held_out(c: Conversion, key: str) -> None:
    if (size := c.number(key)) >= 1:
        c.lost[key] = "data.eval takes a share of the rows, not a number of them"
    elif "data.eval" not in c.settings:
        c.put("data.eval", size or None, key)
