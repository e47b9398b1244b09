"""The files that `data.path` and `data.eval` stand for."""

import difflib
import glob
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from functools import cache
from itertools import takewhile
from pathlib import Path

import numpy as np

from launcher.data.formats.rows import DataFile
from launcher.data.holdout import first_copies
from launcher.errors import LaunchError
from launcher.hub import HUB_ID
from launcher.recipe.schema import DataEntry, DataSettings
from launcher.run.folder import RunFolder
from launcher.run.state import is_run

DATA_FILE = re.compile(
    r"\.(jsonl?|ndjson|csv|tsv|parquet|arrow|xlsx|xlsm)(\.(gz|bz2|xz|zst))?$", re.IGNORECASE
)
HUB_PATH = re.compile(r"(?P<repository>[^:@]+/[^:@]+)(:(?P<subset>[\w.-]+))?(@(?P<split>[\w.-]+))?")
METADATA = {"dataset_info.json", "dataset_infos.json", "dataset_dict.json", "state.json"}
EVAL_SPLITS = ("validation", "test")
SPLIT_WORDS = {
    "train": ("train", "training"),
    "validation": ("validation", "valid", "val", "dev", "eval", "evaluation"),
    "test": ("test", "testing"),
}
# A file or folder that is called nothing else: `test/`, `val.json`, `test-00000-of-00001.parquet`.
EVAL_NAME = re.compile(
    f"({'|'.join(word for split in EVAL_SPLITS for word in SPLIT_WORDS[split])})"
    r"([-_]?\d+(-of-\d+)?)?(\..+)?",
    re.IGNORECASE,
)


def entries_of(settings: DataSettings) -> list[DataEntry]:
    """Each entry of `data.path`, filled in from the `data` section."""
    listed = settings.path if isinstance(settings.path, list) else [settings.path]
    entries = [DataEntry(path=entry) if isinstance(entry, str) else entry for entry in listed]
    shared = {"split": settings.split, "columns": settings.columns, "system": settings.system}
    return [
        DataEntry.model_validate(shared | entry.model_dump(exclude_none=True)) for entry in entries
    ]


def local_files(settings: DataSettings) -> dict[str, list[Path]]:
    """The files on this machine that would be read now, by recipe key. It uses no network."""
    found: dict[str, dict[Path, Path]] = {"data.path": {}, "data.eval": {}}
    for key, _, files in _local_sources(settings):
        found[key] |= {file.path.resolve(): file.path for file in files}
    return {key: list(files.values()) for key, files in found.items()}


def refuse_missing_files(settings: DataSettings) -> None:
    """It uses no network, so a mistyped path need not wait for the model's checks."""
    for key, path, files in _local_sources(settings):
        if not files:
            _on_the_hub(key, path)


def _local_sources(settings: DataSettings) -> Iterator[tuple[str, str, list[DataFile]]]:
    for entry in entries_of(settings):
        yield "data.path", entry.path, _files_at(entry.path, [entry.split or "train"], [])
    if isinstance(settings.eval, str):
        yield "data.eval", settings.eval, _files_at(settings.eval, EVAL_SPLITS, [])


def find_files(key: str, path: str, splits: Sequence[str], left_out: list[str]) -> list[DataFile]:
    """Each file once, in order. Where there are splits, the first of `splits` that exists."""
    if found := _files_at(path, splits, left_out):
        return list({file.path.resolve(): file for file in found}.values())
    named = _on_the_hub(key, path)
    from launcher.data.hub import hub_files

    wanted = [named["split"]] if named["split"] else splits
    return hub_files(named["repository"], named["subset"], wanted)


def _on_the_hub(key: str, path: str) -> re.Match[str]:
    """The parts of a path that names no local file. A mistyped one must not be sent to the Hub."""
    looks_local = DATA_FILE.search(path) or path.endswith(".txt") or Path(path).parent.exists()
    named = HUB_PATH.fullmatch(path)
    if looks_local or not named or not HUB_ID.fullmatch(named["repository"]):
        raise LaunchError(f"{key}: {_why_nothing(path)}")
    return named


def refuse_test_files(entry: DataEntry, files: list[DataFile], held_out: set[Path]) -> None:
    """Refuse a folder whose test rows would be trained. A glob says that they are meant to be."""
    folder = Path(entry.path).expanduser()
    if not folder.is_dir() or entry.split != "train":
        return
    names = [file.path.relative_to(folder) for file in files if file.path.resolve() not in held_out]
    for_tests = [name for name in names if any(map(EVAL_NAME.fullmatch, name.parts))]
    if 0 < len(for_tests) < len(names):
        raise LaunchError(
            f"data.path: {folder / for_tests[0]} is named as evaluation data, and no file beside "
            f"it is named `train`. {_name_the_files(folder)}"
        )


def refuse_copies(path: str, digests: list[tuple[DataFile, np.ndarray]]) -> None:
    """Refuse a folder that holds the same examples in two formats, or in two subfolders."""
    folder = Path(path).expanduser()
    groups: dict[tuple[Path, str], list[tuple[DataFile, np.ndarray]]] = {}
    for file, own in digests:
        groups.setdefault((file.path.parent, file.path.suffix), []).append((file, own))
    if not folder.is_dir() or len(groups) < 2:
        return
    names = [group[0][0].name for group in groups.values()]
    distinct = [np.unique(np.concatenate([own for _, own in group])) for group in groups.values()]
    owners = np.repeat(range(len(distinct)), list(map(len, distinct)))
    first_owners = owners[first_copies(np.concatenate(distinct))]
    repeated = owners != first_owners
    pairs = Counter(zip(first_owners[repeated].tolist(), owners[repeated].tolist(), strict=True))
    for (one, other), count in pairs.items():
        if 2 * count > min(len(distinct[one]), len(distinct[other])):
            raise LaunchError(
                f"data.path: {names[one]} and {names[other]} belong to copies of one data set, "
                f"so {count:,} row(s) would be trained twice. {_name_the_files(folder)}"
            )


def _name_the_files(folder: Path) -> str:
    return f"Name the files to train on, or all of them with `{folder / '**/*.*'}`."


def _files_at(path: str, splits: Sequence[str], left_out: list[str]) -> list[DataFile]:
    place = Path(path).expanduser()
    if not path.strip():
        return []
    if place.is_file():
        return [DataFile(path, place)]
    if place.is_dir():
        return _folder_files(place, splits, left_out)
    files = []
    matches = [Path(name) for name in glob.glob(str(place), recursive=True)]  # noqa: PTH207
    root = Path(*takewhile(lambda part: not glob.has_magic(part), place.parts))
    for match in _in_order(_outside_runs(matches, root)):
        if match.is_dir():
            files += _folder_files(match, splits, left_out)
        elif _is_clutter(Path(match.name)):
            continue
        elif DATA_FILE.search(match.name) or match.suffix == place.suffix:
            files.append(DataFile(str(match), match))
        else:
            left_out.append(f"{match}: not a data file")
    return files


def _folder_files(folder: Path, splits: Sequence[str], left_out: list[str]) -> list[DataFile]:
    paths = _outside_runs([path for path in folder.rglob("*") if path.is_file()], folder)
    names = _in_order([path.relative_to(folder) for path in paths])
    names = [name for name in names if not _is_clutter(name)]
    left_out += [f"{folder / n}: not a data file" for n in names if not DATA_FILE.search(n.name)]
    named = {name: _split_of(name, splits) for name in names if DATA_FILE.search(name.name)}
    wanted = next((split for split in splits if split in named.values()), None)
    if wanted:  # a file that is named for no split is training data
        accepted = {wanted, None} if wanted == "train" else {wanted}
        others = [name for name in named if named[name] not in accepted]
        left_out += [f"{folder / name}: of another split" for name in others]
        named = {name: split for name, split in named.items() if split in accepted}
    return [DataFile(str(folder / name), folder / name) for name in named]


def _split_of(name: Path, splits: Sequence[str]) -> str | None:
    """The split that a file is named for. Its folder counts first: `test/train_like.json`."""
    for part in name.parts:
        for split in (*splits, *SPLIT_WORDS):
            pattern = "|".join(map(re.escape, SPLIT_WORDS.get(split, (split,))))
            if re.search(f"(?<![a-z])({pattern})(?![a-z])", part, re.IGNORECASE):
                return split
    return None


def _outside_runs(paths: list[Path], root: Path) -> list[Path]:
    """The paths that lie in no run folder at or below `root`. What launch wrote is not data."""

    @cache
    def in_run(path: Path) -> bool:
        below_root = len(path.parts) > len(root.parts)
        return (path.is_dir() and is_run(RunFolder(path))) or (below_root and in_run(path.parent))

    return [path for path in paths if not in_run(path)]


def _is_clutter(name: Path) -> bool:
    hidden = any(part.startswith((".", "~$", "__MACOSX")) for part in name.parts)
    return hidden or name.name in METADATA or name.match("cache-*.arrow")  # both of `datasets`


def _in_order(paths: list[Path]) -> list[Path]:
    """Sorted so that part2 comes before part10."""
    return sorted(paths, key=lambda path: re.sub(r"\d+", lambda n: n[0].zfill(20), str(path)))


def _why_nothing(path: str) -> str:
    place = Path(path).expanduser()
    if not path.strip():
        return "it is empty. Give a file, folder, glob or Hub id."
    if place.is_dir():
        return f"{path} holds no JSON, JSONL, CSV, TSV, Parquet, Arrow or xlsx file."
    if place.exists():
        return f"{path} is not a regular file. Save the data to a file first."
    if re.match(r"\w+://", path):
        return "a web address cannot be read. Download the file, or give a Hub id as owner/name."
    neighbours = [str(item) for item in place.parent.glob("*")]
    close = difflib.get_close_matches(str(place), neighbours, n=1, cutoff=0.8)
    hint = f"Did you mean {close[0]}?" if close else f"Relative paths start at {Path.cwd()}."
    return f"there is no file {path}. {hint}"
