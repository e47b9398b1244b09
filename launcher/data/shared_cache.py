"""Token caches kept in the user's cache folder, so that preview, plan and launch tokenize once.

They are only copies. A run never depends on one, so a full or read-only disk costs only time.
"""

import os
import shutil
import tempfile
import time
from contextlib import suppress
from pathlib import Path

from launcher.data.cache import open_data
from launcher.errors import LaunchError
from launcher.files import digest

KEPT_SECONDS = 7 * 24 * 3600
KEPT_BYTES = 4 * 2**30  # the newest cache is kept whatever its size


def cache_folder() -> Path:
    home = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
    return Path(os.environ.get("LAUNCH_CACHE") or Path(home) / "launch") / "data"


def fetch(key: str, draft: Path) -> bool:
    """Fill the empty folder `draft` with the cache of this key, if there is a sound one."""
    for kept in cache_folder().glob(f"{key}-*"):
        with suppress(OSError, LaunchError):
            shutil.copytree(kept, draft, copy_function=shutil.copyfile, dirs_exist_ok=True)
            if kept.name == f"{key}-{_content_digest(draft)}" and open_data(draft):
                kept.touch()
                return True
            shutil.rmtree(kept)
        for file in list(draft.iterdir()):
            file.unlink()
    return False


def store(key: str, folder: Path) -> None:
    with suppress(OSError):
        root = cache_folder()
        root.mkdir(mode=0o700, parents=True, exist_ok=True)  # it holds the user's data
        with tempfile.TemporaryDirectory(dir=root) as scratch:
            copy = shutil.copytree(folder, Path(scratch) / "copy")
            copy.rename(root / f"{key}-{_content_digest(folder)}").touch()
        _evict(root)


def _content_digest(folder: Path) -> str:
    return "".join(digest(file)[:8] for file in sorted(folder.iterdir()))


def _evict(root: Path) -> None:
    total = 0
    newest_first = sorted(root.iterdir(), key=lambda path: -path.stat().st_mtime)
    for position, kept in enumerate(newest_first):
        total += sum(file.stat().st_size for file in kept.rglob("*"))
        if position and (total > KEPT_BYTES or kept.stat().st_mtime < time.time() - KEPT_SECONDS):
            shutil.rmtree(kept, ignore_errors=True)
