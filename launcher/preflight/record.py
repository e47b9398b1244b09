"""repair_record.json: the embedding rows to train, and checksums of the folder and its source."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path

from launcher.errors import LaunchError
from launcher.files import LARGE_FILE, digest, json_bytes
from launcher.model.headers import ENTRIES
from launcher.model.reading import Damaged, Json, is_id, parse_settings, read_bytes
from launcher.preflight.findings import Check, Refused
from launcher.tokenizer.value import FILE_NAMES

RECORD = "repair_record.json"


@dataclass(frozen=True)
class Record:
    rows_to_train: list[int] = field(default_factory=list)
    untrained_rows: list[int] = field(default_factory=list)  # initialised, and perhaps unused
    files: dict[str, Json] = field(default_factory=dict)
    source_files: dict[str, Json] = field(default_factory=dict)

    @classmethod
    def read(cls, folder: Path) -> "Record":
        if not (folder / RECORD).exists():
            return cls()
        try:
            match parse_settings(read_bytes(folder / RECORD)):
                case {
                    "rows_to_train": [*train],
                    "untrained_rows": [*untrained],
                    "files": dict(files),
                    "source_files": dict(source),
                } if all(map(is_id, train + untrained)) and all(
                    isinstance(entry, dict) for entry in [*files.values(), *source.values()]
                ):
                    return cls(train, untrained, files, source)
            raise Damaged("It is incomplete.")
        except Damaged as error:
            message = f"{error} It says which rows need training. Repair the original model again."
            raise Refused(Check.DAMAGED_SETTINGS, RECORD, message) from error

    def to_bytes(self) -> bytes:
        return json_bytes(asdict(self))


def stamp(path: Path) -> Json:
    status = path.stat()
    time = {"modified": status.st_mtime_ns} if status.st_size > LARGE_FILE else {}
    return {"size": status.st_size, "xxh3": digest(path), **time}


def _differences(folder: Path, stamps: Mapping[str, Json]) -> list[str]:
    changes = []
    for name, recorded in stamps.items():
        path = folder / name
        if not path.is_file():
            changes.append(f"{path} is gone")
            continue
        status = path.stat()
        if status.st_size != recorded.get("size") or (
            status.st_mtime_ns != recorded.get("modified") and digest(path) != recorded.get("xxh3")
        ):
            changes.append(f"{path} has changed")
    return changes


def rows_to_train(folder: Path) -> list[int]:
    """The embedding and head rows that LoRA must train for this repaired folder."""
    return Record.read(folder).rows_to_train


def verify_unchanged(folder: Path) -> None:
    """Refuse a repaired folder whose weight files have changed."""
    files = Record.read(folder).files
    weights = {name: files[name] for name in files if name.endswith((".safetensors", ".bin"))}
    if changes := _differences(folder, weights):
        raise LaunchError(
            f"{changes[0]} since the run began. If it is a hard link, rewriting the source "
            "model's file changed it too. Put the original weights back, or start again with a "
            "new `output`."
        )


def source_changes(model: str, base: Path) -> list[str]:
    """How the local folder `model` differs from what `base` was made from. Empty if it is gone."""
    folder, record = Path(model).expanduser(), Record.read(base)
    if not folder.is_dir():
        return []
    if (folder / RECORD).exists() and Record.read(folder) == record:
        stamps = record.files  # it was already repaired, and `base` is its copy
    else:
        stamps = record.source_files
    # Deleting files from the source is allowed, since `base` holds all that the run needs.
    present = {name: entry for name, entry in stamps.items() if (folder / name).exists()}
    read = ("config.json", "generation_config.json", *FILE_NAMES, ENTRIES[0])
    appeared = [name for name in read if name not in stamps and (folder / name).is_file()]
    return _differences(folder, present) + [f"{folder / name} is new" for name in appeared]
