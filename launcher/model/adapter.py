"""A PEFT adapter's folder, and the way from it to its base model."""

import json
from contextlib import suppress
from pathlib import Path
from typing import Any

from launcher.errors import LaunchError
from launcher.files import json_bytes, write_whole
from launcher.model.provenance import Provenance

CONFIG = "adapter_config.json"
BASE_KEY = "base_model_name_or_path"
ENTRIES = ("adapter_model.safetensors", "adapter_model.bin")


def is_adapter(folder: Path) -> bool:
    return (folder / CONFIG).is_file()


def weights_entry(folder: Path) -> str:
    return next((name for name in ENTRIES if (folder / name).exists()), ENTRIES[0])


def read_options(folder: Path) -> dict[str, Any]:
    try:
        return dict(json.loads((folder / CONFIG).read_bytes()))
    except (OSError, ValueError, TypeError) as error:
        raise LaunchError(
            f"{folder / CONFIG}: cannot be read ({error}). Use another checkpoint."
        ) from error


def find_base(folder: Path, run_base: Path | None = None) -> Path | str:
    """The adapter's base model: a folder on this machine, or else a name to try on the Hub.

    `run_base` is the base of the run around the adapter. It wins, because a run may have been
    moved. Next is the model that the adapter names, and last the one that its run began with.
    """
    if run_base:
        return run_base
    names = [read_options(folder).get(BASE_KEY), Provenance.read(folder).model]
    named = [name for name in names if name and isinstance(name, str)]
    for place in (place for name in named for place in (folder / name, Path(name))):
        with suppress(OSError, ValueError):  # the name need not be a valid path
            if (place / "config.json").is_file():
                return place.resolve()
    return min(named, key=lambda name: Path(name).is_absolute(), default="")


def set_base(base: Path, *folders: Path) -> None:
    """Point the adapters among `folders` at `base`. Stock PEFT follows only this absolute path."""
    for folder in filter(is_adapter, folders):
        # A read-only run can still be used, and damage is for the checksums to report.
        with suppress(OSError, LaunchError):
            if (options := read_options(folder)).get(BASE_KEY) != str(base):
                write_whole(folder / CONFIG, json_bytes(options | {BASE_KEY: str(base)}))


def without_base(content: bytes) -> bytes:
    """An adapter's config without the key that `set_base` changes, for checksums."""
    try:
        return json.dumps(json.loads(content) | {BASE_KEY: None}, sort_keys=True).encode()
    except (ValueError, TypeError):
        return content
