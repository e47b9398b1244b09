"""Writing files and folders so that they are whole or absent, even after a power cut."""

import json
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


def json_bytes(value: object) -> bytes:
    return (json.dumps(value, indent=2, ensure_ascii=False) + "\n").encode()


def sync(path: Path) -> None:
    """Flush a file, or a folder's list of names, to the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def aside(path: Path) -> Path:
    """The hidden sibling in which `path` is built."""
    return path.with_name(f".{path.name}.partial")


def publish(draft: Path, path: Path) -> None:
    """Flush `draft`, a file or a folder, and rename it to `path`."""
    for item in [*draft.rglob("*"), draft]:
        sync(item)
    draft.replace(path)
    sync(path.parent)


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
