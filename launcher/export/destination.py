"""Where an export goes. It appears whole or not at all, and replaces nothing."""

import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from launcher import files
from launcher.errors import LaunchError
from launcher.report.terminal import size
from launcher.run.folder import RunFolder


@dataclass(frozen=True)
class Exported:
    paths: list[Path]
    proof: str  # what was read back and compared
    notes: list[str]
    usage: str = ""  # for standard output


def free_folder(out: Path) -> Path:
    out = _outside_runs(out)
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise _taken(out)
    return out


def free_gguf_paths(out: Path) -> tuple[Path, Path]:
    """The GGUF file and its Modelfile. An `out` that does not end in .gguf is their folder."""
    is_file = out.suffix.lower() == ".gguf"
    if not is_file and out.is_file():
        raise _taken(out)
    path = _outside_runs(out if is_file else out / "model.gguf")
    if not path.name.isprintable():
        raise LaunchError(f"--out {path.name!r}: a Modelfile cannot name that file. Rename it.")
    modelfile = path.with_name("Modelfile")
    if os.path.lexists(modelfile):
        modelfile = path.with_suffix(".Modelfile")
    for wanted in (path, modelfile):
        if os.path.lexists(wanted):
            raise _taken(wanted)
    return path, modelfile


@contextmanager
def new_folder(out: Path) -> Iterator[Path]:
    if not out.exists():
        with files.whole_folder(out) as draft:
            yield draft
        return
    # An empty folder may be a mount point or the current directory, which cannot be replaced.
    with tempfile.TemporaryDirectory(prefix=".partial-", dir=out) as scratch:
        yield Path(scratch)
        # Without its config the folder does not load, so that comes last.
        for item in sorted(Path(scratch).iterdir(), key=lambda item: item.name == "config.json"):
            files.publish(item, out / item.name)


@contextmanager
def new_files(*paths: Path) -> Iterator[list[Path]]:
    paths[0].parent.mkdir(parents=True, exist_ok=True)
    drafts = [files.aside(path) for path in paths]
    try:
        yield drafts
        for path in paths:
            if os.path.lexists(path):  # it was free when the export began
                raise _taken(path)
        for draft, path in zip(drafts, paths, strict=True):
            files.publish(draft, path)
    finally:
        for draft in drafts:
            draft.unlink(missing_ok=True)


def require_room(draft: Path, needed: int) -> None:
    free = shutil.disk_usage(draft.parent).free
    if free < needed:
        raise LaunchError(
            f"{draft.parent}: the export needs {size(needed)}, and the disk has {size(free)} free. "
            "Make room, or choose another --out or a smaller --dtype."
        )


def differs(path: Path, what: str) -> LaunchError:
    return LaunchError(
        f"{path}: {what} did not read back as it was written, so nothing was kept. "
        "Check the disk, or choose another --out."
    )


def _taken(path: Path) -> LaunchError:
    return LaunchError(
        f"{path} already exists, and an export never overwrites. "
        "Delete it, or choose another --out."
    )


def _outside_runs(out: Path) -> Path:
    out = out.expanduser().resolve()
    for run in map(RunFolder, out.parents):
        own = (*run.own_folders, run.checkpoints)
        if run.is_prepared and any(map(out.is_relative_to, own)):
            raise LaunchError(
                f"{out} is one of the run's own folders, or lies in one. "
                f"Choose another --out, such as {run.path / 'export'}."
            )
    return out
