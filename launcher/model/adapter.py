"""An adapter names its base by absolute path, for stock PEFT. Moving a run leaves that stale."""

import json
from contextlib import suppress
from pathlib import Path

from launcher.errors import LaunchError
from launcher.files import json_bytes, write_whole
from launcher.run.folder import RunFolder

CONFIG = "adapter_config.json"
BASE_KEY = "base_model_name_or_path"


def base_of(adapter_folder: Path) -> Path:
    """The base model's folder: that of the run around the adapter, else the one that it names."""
    path = adapter_folder / CONFIG
    try:
        config = dict(json.loads(path.read_bytes()))
    except (OSError, ValueError, TypeError) as error:
        raise LaunchError(f"{path}: cannot be read ({error}). Use another checkpoint.") from error
    named = config.get(BASE_KEY)
    run = RunFolder.containing(adapter_folder)
    if run is None:
        if isinstance(named, str) and named and Path(named).is_dir():
            return Path(named)
        raise LaunchError(
            f"{path}: the adapter's base model, {named}, is not a folder on this machine. "
            f"Keep the adapter in its run folder, or set `{BASE_KEY}` to the model's folder."
        )
    if named != str(run.base):
        with suppress(OSError):  # a read-only run can still be used
            write_whole(path, json_bytes(config | {BASE_KEY: str(run.base)}))
    return run.base


def mend_adapters(run: RunFolder) -> None:
    """Point every adapter of a run at its base, wherever the run now lies."""
    for path in [*run.final.glob(CONFIG), *run.checkpoints.glob(f"step-*/{CONFIG}")]:
        with suppress(LaunchError):  # damage is for the checksums to report
            base_of(path.parent)


def without_base(content: bytes) -> bytes:
    """An adapter's config in a form that mending leaves alone, for checksums."""
    try:
        return json.dumps(json.loads(content) | {BASE_KEY: None}, sort_keys=True).encode()
    except (ValueError, TypeError):
        return content
