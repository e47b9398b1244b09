"""Checkpoints that are whole or absent: sealing, verifying and pruning them."""

import hashlib
import json
import re
import shutil
import sys
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import asdict
from pathlib import Path

import xxhash

from launcher.errors import LaunchError
from launcher.files import aside, json_bytes, names_in, numbered, publish, restore_folder
from launcher.model import adapter as adapters
from launcher.run import disk
from launcher.run.folder import MANIFEST, RunFolder
from launcher.run.inputs import Origin
from launcher.run.ownership import delete_checkpoint

FORMAT = 2  # format 1 differs only inside state/, and still loads


def checkpoint_path(run: RunFolder, step: int) -> Path:
    return run.checkpoints / f"step-{step}"


def saved_steps(run: RunFolder) -> list[int]:
    """The steps that have a checkpoint, oldest first. None is verified."""
    matches = (re.fullmatch(r"step-([1-9]\d*)", path.name) for path in run.checkpoints.glob("*"))
    return sorted(int(match[1]) for match in matches if match)


def seal(run: RunFolder, draft: Path, step: int, keep: int) -> None:
    """Publish a draft that every rank has finished writing, and only then prune."""
    manifest = {"format": FORMAT, "step": step, "xxh3_64": _checksums(draft, names_in(draft))}
    (draft / MANIFEST).write_bytes(json_bytes(manifest | {"origin": asdict(Origin.of_run(run))}))
    publish(draft, checkpoint_path(run, step))
    for old in saved_steps(run)[:-keep]:
        delete_checkpoint(checkpoint_path(run, old))


def newest_whole(run: RunFolder) -> tuple[int, Path] | None:
    """The checkpoint to resume from. It tidies the folder, so only one rank may call it."""
    clear_drafts(run)
    for step in reversed(saved_steps(run)):
        path = checkpoint_path(run, step)
        damage = damage_in(path, step)
        if damage is None:
            return step, path
        kept = path.replace(numbered("damaged", path))
        earlier = saved_steps(run)
        instead = f"Trying step {earlier[-1]}" if earlier else "No other is left, so starting again"
        print(
            f"{path} is damaged: {damage}. It is kept as {kept.name}. {instead}.", file=sys.stderr
        )
    return None


def damage_in(path: Path, step: int) -> str | None:
    try:
        manifest = json.loads((path / MANIFEST).read_bytes())
        if manifest["format"] > FORMAT:
            raise LaunchError(
                f"{path}: has checkpoint format {manifest['format']}, and this version reads "
                f"{FORMAT}. Upgrade launch to resume it."
            )
        if manifest["step"] != step:
            return f"it holds step {manifest['step']}"
        expected = dict(manifest["xxh3_64"])
        found = _checksums(path, list(expected))
    except (FileNotFoundError, NotADirectoryError) as error:
        return f"{Path(error.filename).name} is missing"
    except PermissionError as error:
        raise LaunchError(f"{error.filename}: may not be read. Fix its permissions.") from error
    except (ValueError, KeyError, TypeError):
        return f"{MANIFEST} cannot be read"
    changed = [name for name in expected if found[name] != expected[name]]
    return f"the checksum of {', '.join(changed)} is wrong" if changed else None


def _checksums(folder: Path, names: list[str]) -> dict[str, str]:
    with ThreadPoolExecutor(4) as pool:
        return dict(zip(names, pool.map(_checksum, (folder / name for name in names)), strict=True))


def _checksum(path: Path) -> str:
    if path.name == adapters.CONFIG:
        return xxhash.xxh3_64_hexdigest(adapters.without_base(path.read_bytes()))
    with path.open("rb") as file:
        return hashlib.file_digest(file, xxhash.xxh3_64).hexdigest()


def clear_drafts(run: RunFolder) -> None:
    """Delete what an interrupted save left behind."""
    for draft in run.checkpoints.glob(aside(Path("*")).name):
        shutil.rmtree(draft, ignore_errors=True)
    for folder in run.own_folders:
        restore_folder(folder)


def prove_can_save(
    run: RunFolder, checkpoint_bytes: int, keep: int, other_bytes: int = 0, afresh: bool = False
) -> None:
    """Fail now, not at the first save. The disk must hold `keep` checkpoints and one more.

    With `afresh`, the run's results are about to be deleted, so their space counts as free.
    """
    with explain_write_errors(run):
        run.checkpoints.mkdir(exist_ok=True)
        disk.try_writing(run.checkpoints)
    saved = [checkpoint_path(run, step) for step in saved_steps(run)]
    needed = checkpoint_bytes * max(1, keep + 1 - (0 if afresh else len(saved))) + other_bytes
    free = shutil.disk_usage(run.checkpoints).free
    for folder in (*saved, run.final, run.best) if afresh else ():
        free += sum(path.lstat().st_size for path in folder.rglob("*.safetensors"))
    if free < needed:
        raise LaunchError(
            f"{run.checkpoints}: the disk has {free / 1e6:,.0f} MB free, and saving needs "
            f"{needed / 1e6:,.0f} MB of space: {checkpoint_bytes / 1e6:,.0f} MB a checkpoint, with "
            f"{keep} kept while the next is written. Free some space, lower `checkpoint.keep`, or "
            "put `output` on another disk."
        )


@contextmanager
def explain_write_errors(run: RunFolder) -> Iterator[None]:
    """Turn a full disk or a missing permission into a message that names the place at fault."""
    try:
        yield
    except LaunchError:
        raise
    except Exception as error:
        if (problem := disk.explain(error, run.path)) is None:
            raise
        with suppress(OSError):
            clear_drafts(run)
        steps = saved_steps(run)
        saved = f" The checkpoint of step {steps[-1]} is whole." if steps else ""
        raise LaunchError(f"{problem}, and run the same command again.{saved}") from error
