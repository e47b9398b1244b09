"""The files that `data.path` and `data.eval` stand for."""

import difflib
import glob
import re
from collections.abc import Sequence
from pathlib import Path

from launcher.data.formats.rows import DataFile
from launcher.errors import LaunchError
from launcher.recipe.schema import DataEntry, DataSettings

DATA_FILE = re.compile(r"\.(jsonl?|ndjson|csv|tsv|parquet|xlsx|xlsm)(\.gz)?$", re.IGNORECASE)
HUB_ID = re.compile(r"(?P<repo>\w[\w.-]*/\w[\w.-]*)(:(?P<config>[\w.-]+))?(@(?P<split>[\w.-]+))?")
METADATA = {"dataset_info.json", "dataset_infos.json", "dataset_dict.json", "state.json"}
EVAL_SPLITS = ("validation", "test")
SPLIT_WORDS = {
    "train": ("train", "training"),
    "validation": ("validation", "valid", "val", "dev", "eval", "evaluation"),
    "test": ("test", "testing"),
}


def find_files(
    key: str, paths: str | list[str], splits: Sequence[str], left_out: list[str]
) -> list[DataFile]:
    """Each file once, in order. Where there are splits, the first of `splits` that exists."""
    sources: dict[Path, DataFile] = {}
    for path in [paths] if isinstance(paths, str) else paths:
        found = files_at(path, splits, left_out)
        if not found and (hub_id := as_hub_id(path)):
            from launcher.data.hub import hub_files

            wanted = [hub_id["split"]] if hub_id["split"] else splits
            found = hub_files(hub_id["repo"], hub_id["config"], wanted)
        if not found:
            raise LaunchError(f"{key}: {_why_nothing(path)}")
        for source in found:
            sources.setdefault(source.path.resolve(), source)
    return list(sources.values())


def local_files(settings: DataSettings) -> dict[str, list[Path]]:
    """The files on this machine that would be read now, by recipe key. It asks no network."""
    listed = settings.path if isinstance(settings.path, list) else [settings.path]
    entries = [DataEntry(path=entry) if isinstance(entry, str) else entry for entry in listed]
    train = [f for e in entries for f in files_at(e.path, [e.split or settings.split], [])]
    held_out = files_at(settings.eval, EVAL_SPLITS, []) if isinstance(settings.eval, str) else []
    return {
        key: list({file.path.resolve(): file.path for file in files}.values())
        for key, files in (("data.path", train), ("data.eval", held_out))
    }


def files_at(path: str, splits: Sequence[str], left_out: list[str]) -> list[DataFile]:
    """The files on this machine that a path stands for, if any."""
    place = Path(path).expanduser()
    if not path.strip():
        return []
    if place.is_file():
        return [DataFile(path, place)]
    if place.is_dir():
        return _folder_files(place, splits, left_out)
    sources = []
    matches = [Path(name) for name in in_order(glob.glob(str(place), recursive=True))]  # noqa: PTH207
    for match in matches:
        if match.is_dir():
            sources += _folder_files(match, splits, left_out)
        elif is_data_file(match.name) or (match.suffix == place.suffix and match.name[:2] != "~$"):
            sources.append(DataFile(str(match), match))
        else:
            left_out.append(f"{match}: not a data file")
    return sources


def as_hub_id(path: str) -> re.Match[str] | None:
    """A mistyped local path must not be sent to the Hub."""
    looks_local = DATA_FILE.search(path) or path.endswith(".txt") or Path(path).parent.exists()
    return None if looks_local else HUB_ID.fullmatch(path)


def is_data_file(name: str) -> bool:
    parts = Path(name).parts
    hidden = any(part.startswith((".", "~$", "__MACOSX")) for part in parts)
    return bool(DATA_FILE.search(name)) and not hidden and parts[-1] not in METADATA


def named_for(split: str, names: Sequence[str]) -> list[str]:
    """The files that are named for a split, as in `train.csv` or `data/test-00001.parquet`."""
    words = "|".join(map(re.escape, SPLIT_WORDS.get(split, (split,))))
    pattern = re.compile(f"(?<![a-z])({words})(?![a-z])", re.IGNORECASE)
    return [name for name in names if pattern.search(name)]


def _folder_files(folder: Path, splits: Sequence[str], left_out: list[str]) -> list[DataFile]:
    runs = [marker.parent for marker in folder.rglob("preflight.json")]
    files = (file for file in folder.rglob("*") if not any(map(file.is_relative_to, runs)))
    names = in_order([str(file.relative_to(folder)) for file in files if file.is_file()])
    names = [name for name in names if is_data_file(name)]
    chosen = next(filter(None, (named_for(split, names) for split in splits)), None)
    others = set()
    if chosen:
        others = {name for split in SPLIT_WORDS for name in named_for(split, names)} - set(chosen)
        if splits[0] != "train":  # a file that is named for no split is training data
            others = set(names) - set(chosen)
    left_out += [f"{folder / name}: of another split" for name in names if name in others]
    return [DataFile(str(folder / name), folder / name) for name in names if name not in others]


def in_order(names: list[str]) -> list[str]:
    """Sorted so that part2 comes before part10."""
    return sorted(names, key=lambda name: re.sub(r"\d+", lambda n: n[0].zfill(20), name))


def _why_nothing(path: str) -> str:
    place = Path(path).expanduser()
    if not path.strip():
        return "it is empty. Give a file, folder, glob or Hub id."
    if place.is_dir():
        return f"{path} holds no JSON, JSONL, CSV, TSV, Parquet or xlsx file."
    if place.exists():
        return f"{path} is not a regular file. Save the data to a file first."
    if re.match(r"\w+://", path):
        return "a web address cannot be read. Download the file, or give a Hub id as owner/name."
    neighbours = [str(item) for item in place.parent.glob("*")]
    close = difflib.get_close_matches(str(place), neighbours, n=1, cutoff=0.8)
    hint = f"Did you mean {close[0]}?" if close else f"Relative paths start at {Path.cwd()}."
    return f"there is no file {path}. {hint}"
