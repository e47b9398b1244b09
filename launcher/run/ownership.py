"""Which files in a run's folders launch wrote. Any other is the user's, and is never deleted.

Each of `base/`, `data/`, `final/`, `best/` and the checkpoints lists its files in a manifest.
"""

import os
import re
import shutil
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any

from launcher.files import (
    aside,
    discard,
    json_bytes,
    names_in,
    numbered,
    read_object,
    replace_folder,
    sync,
    sync_tree,
)
from launcher.run.folder import MANIFEST, RESULT_MARKERS, RunFolder

CHECKPOINT_NAME = re.compile(r"(damaged-\d+-)?step-[1-9]\d*")
# What format 1 wrote, for its folders that have no manifest and for a manifest that is damaged.
UNLISTED_MODEL_FILE = re.compile(
    r"(manifest|launch|repair_record|(adapter_|generation_|tokenizer_)?config|tokenizer|vocab"
    r"|special_tokens_map|added_tokens|model\.safetensors\.index|state/counters)\.json"
    r"|(adapter_model|model|state/optimizer)(-\d+-of-\d+)?\.safetensors|tokenizer\.model"
    r"|merges\.txt|README\.md|chat_template\.jinja|additional_chat_templates/.*\.jinja"
)
UNLISTED_DATA_FILE = re.compile(
    r"(manifest|summary|tokenizer)\.json|notes\.txt"
    r"|(ids|targets|origins|train|eval|used_ids|(sequence|example|origin)_starts)\.bin"
)


def write_manifest(draft: Path, folder: Path, **facts: Any) -> None:
    """List the files of `draft`, which will become `folder`."""
    manifest = {"folder": folder.name, **facts, "files": names_in(draft)}
    (draft / MANIFEST).write_bytes(json_bytes(manifest))


def read_manifest(folder: Path) -> dict[str, Any]:
    """Empty if there is none, or if the folder is a copy that the user made under another name."""
    manifest = read_object(folder / MANIFEST)
    return manifest if manifest.get("folder") == folder.name else {}


def users_files(folder: Path) -> list[str]:
    names, manifest = names_in(folder), read_object(folder / MANIFEST)
    if CHECKPOINT_NAME.fullmatch(folder.name):
        listed = manifest.get("xxh3_64")
    elif manifest or folder.name == "best":
        listed = read_manifest(folder).get("files", [])
    else:
        listed = None
    if isinstance(listed, list | dict):
        return sorted(set(names) - {*listed, MANIFEST}) if listed else names
    pattern = UNLISTED_DATA_FILE if folder.name == "data" else UNLISTED_MODEL_FILE
    repaired = read_object(folder / "repair_record.json").get("files", ())
    return [name for name in names if not pattern.fullmatch(name) and name not in repaired]


def install(draft: Path, folder: Path) -> None:
    """Put `draft` in the folder's place, atomically. The user's files stay where they are."""
    sync_tree(draft)
    if not folder.is_dir():
        draft.replace(folder)
        sync(folder.parent)
        return
    theirs = users_files(folder)
    taken = {path.name for path in draft.iterdir()} | set(RESULT_MARKERS)
    clashes = any(Path(name).parts[0] in taken for name in theirs)
    _link(theirs, folder, _new_folder_beside(folder) if clashes else draft)
    if folder.is_symlink():  # to another disk, say: what it points to is the user's
        folder.unlink()
        draft.replace(folder)
    else:
        replace_folder(draft, folder)


def clear(folder: Path) -> None:
    """Delete what launch wrote in a folder, and the folder too unless the user has files there."""
    if folder.is_dir() and users_files(folder):
        discard(aside(folder))
        aside(folder).mkdir()
        install(aside(folder), folder)
        with suppress(OSError):
            folder.rmdir()
    elif folder.is_dir():
        discard(folder)


def delete_checkpoint(folder: Path) -> None:
    """The user's files move out, because a folder of this name would count as a checkpoint."""
    if theirs := users_files(folder):
        _link(theirs, folder, _new_folder_beside(folder))
    discard(folder)


def clear_run(run: RunFolder) -> None:
    """Delete a run's results, base and data. Results go first, since they need the rest."""
    clear_results(run)
    clear(run.base)
    clear(run.data)


def clear_results(run: RunFolder) -> None:
    """Delete all that training wrote."""
    clear(run.final)
    clear(run.best)
    for path in sorted(run.checkpoints.glob("*step-*")):
        if path.is_dir() and CHECKPOINT_NAME.fullmatch(path.name):
            delete_checkpoint(path)
    trackers = [run.path / "wandb-id", *run.path.glob("tensorboard/events.out.tfevents.*")]
    logs = [run.metrics, run.evaluations, run.comparison, run.report, run.plan, run.job_script]
    for path in logs + trackers:
        path.unlink(missing_ok=True)


def is_cleared(run: RunFolder, path: Path) -> bool:
    """Whether `clear_run` would delete or move `path`, or files in it."""
    checkpoints = filter(CHECKPOINT_NAME.fullmatch, (p.name for p in run.checkpoints.glob("*")))
    if any(path.is_relative_to(run.checkpoints / name) for name in checkpoints):
        return True
    for folder in run.own_folders:
        if path.is_relative_to(folder):
            ours = set(names_in(folder)) - set(users_files(folder))
            return any((folder / name).is_relative_to(path) for name in ours)
    return path in (run.checkpoints, run.metrics, run.evaluations)


def _link(names: list[str], old: Path, new: Path) -> None:
    for name in names:
        (new / name).parent.mkdir(parents=True, exist_ok=True)
        try:
            os.link(old / name, new / name, follow_symlinks=False)
        except OSError:  # another user's file, or a file system without hard links
            shutil.copy2(old / name, new / name, follow_symlinks=False)
            sync(new / name)


def _new_folder_beside(folder: Path) -> Path:
    kept = numbered("kept", folder)
    print(f"Your own files in {folder} are now in {kept}.", file=sys.stderr)
    return kept
