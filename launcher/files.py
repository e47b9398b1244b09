"""Writing files and folders so that they are whole or absent, even after a power cut."""

import ctypes
import hashlib
import json
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path
from typing import Any

import xxhash

LARGE_FILE = 64 * 2**20  # a larger file counts as unchanged while its size and time are the same
AT_FDCWD, RENAME_EXCHANGE = -100, 2

_digests: dict[tuple[int, ...], str] = {}


def json_bytes(value: object) -> bytes:
    return (json.dumps(value, indent=2, ensure_ascii=False) + "\n").encode()


def read_object(path: Path) -> dict[str, Any]:
    """A JSON object. Empty if the file is missing or damaged."""
    with suppress(OSError, ValueError, TypeError):
        return dict(json.loads(path.read_bytes()))
    return {}


def digest(path: Path) -> str:
    """A file's XXH3-128 checksum. A large file is read once, however many stages ask."""
    status = path.stat()
    identity = (status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns)
    if status.st_size <= LARGE_FILE or identity not in _digests:
        with path.open("rb") as file:
            _digests[identity] = hashlib.file_digest(file, xxhash.xxh3_128).hexdigest()
    return _digests[identity]


def names_in(folder: Path) -> list[str]:
    """Every file and symlink under `folder`, by relative path."""
    paths = (path for path in folder.rglob("*") if path.is_symlink() or not path.is_dir())
    return sorted(path.relative_to(folder).as_posix() for path in paths)


def sync(path: Path) -> None:
    """Flush a file, or a folder's list of names, to the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def sync_tree(path: Path) -> None:
    for item in [*path.rglob("*"), path]:
        sync(item)


def aside(path: Path) -> Path:
    """The hidden sibling in which `path` is built."""
    return path.with_name(f".{path.name}.partial")


def numbered(prefix: str, path: Path) -> Path:
    """The first free name of the form PREFIX-N-NAME beside `path`."""
    names = (path.with_name(f"{prefix}-{number}-{path.name}") for number in count(1))
    return next(name for name in names if not name.exists())


def publish(draft: Path, path: Path) -> None:
    """Flush `draft`, a file or a folder, and rename it to `path`."""
    sync_tree(draft)
    draft.replace(path)
    sync(path.parent)


def replace_folder(draft: Path, path: Path) -> None:
    """Put `draft` in the place of the folder `path`, atomically. The caller has flushed it."""
    paths = (AT_FDCWD, os.fsencode(draft), AT_FDCWD, os.fsencode(path))
    if ctypes.CDLL(None).renameat2(*paths, RENAME_EXCHANGE):
        # NFS and Lustre cannot exchange. After a kill between these renames, see `restore_folder`.
        path.replace(_replaced(path))
        draft.replace(path)
    sync(path.parent)
    for old in (draft, _replaced(path)):
        shutil.rmtree(old, ignore_errors=True)


def restore_folder(path: Path) -> None:
    """Clean up after a process that was killed while it wrote or replaced the folder `path`."""
    if _replaced(path).is_dir() and not path.exists():
        _replaced(path).replace(path)
    for old in (aside(path), _replaced(path)):
        shutil.rmtree(old, ignore_errors=True)


def _replaced(path: Path) -> Path:
    return path.with_name(f".{path.name}.replaced")


def discard(path: Path) -> None:
    """Delete a file or folder. A folder is renamed first, so that half of it is never seen."""
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(aside(path), ignore_errors=True)
        shutil.rmtree(path.replace(aside(path)))
    else:
        path.unlink(missing_ok=True)


def write_whole(path: Path, content: bytes) -> None:
    """Replace a file in one step. It never writes through a link."""
    draft = aside(path)
    draft.write_bytes(content)
    publish(draft, path)


@contextmanager
def whole_folder(path: Path) -> Iterator[Path]:
    """Yield an empty folder that becomes `path` if the block ends well."""
    draft = aside(path)
    shutil.rmtree(draft, ignore_errors=True)
    draft.mkdir(parents=True)
    try:
        yield draft
        publish(draft, path)
    finally:
        shutil.rmtree(draft, ignore_errors=True)
