"""Which disk or permission an error is about. It need not be the run's: libraries have caches."""

import errno
import os
import re
import tempfile
from pathlib import Path

NO_ROOM = {
    errno.ENOSPC: "the disk is full",
    errno.EDQUOT: "the disk quota is used up",
    errno.EFBIG: "the disk is full, or limits a file's size",
}
NOT_ALLOWED = {
    errno.EACCES: "access is not allowed",
    errno.EPERM: "access is not allowed",
    errno.EROFS: "the disk is read-only",
}
CACHE_VARIABLES = ("HF_HOME", "XDG_CACHE_HOME", "TRITON_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR")
QUOTED_PATH = re.compile(r"""['"](/[^'"\n]+)['"]""")
TRIAL_BYTES = 2**16


def try_writing(folder: Path) -> None:
    with tempfile.TemporaryFile(dir=folder, buffering=0) as file:
        file.write(bytes(TRIAL_BYTES))
        os.fsync(file.fileno())  # NFS reports a quota only now


def explain(error: Exception, run: Path) -> str | None:
    """The place, the cause and the remedy. None if the error is of another kind."""
    causes = NO_ROOM | NOT_ALLOWED
    # Libraries written in Rust, such as safetensors, give the cause and the path only as text.
    in_text = (code for code in causes if os.strerror(code) in str(error))
    code = getattr(error, "errno", None) or next(in_text, None)
    if code not in causes:
        return None
    place = _named_place(error) or _failing_folder(run, code)
    if place is None and code in NOT_ALLOWED:
        return None  # no folder is at fault, so only the traceback can tell what is
    remedy = "Free some space there" if code in NO_ROOM else "Fix the permissions"
    return f"{place or run}: {causes[code]} ({os.strerror(code)}). {remedy}"


def _named_place(error: Exception) -> str | None:
    if isinstance(name := getattr(error, "filename", None), str | bytes | Path):
        return os.fsdecode(name)
    return found[1] if (found := QUOTED_PATH.search(str(error))) else None


def _failing_folder(run: Path, code: int) -> Path | None:
    """A failed `write` names no file, so each folder that a run writes to is tried in turn."""
    caches = [os.environ[name] for name in CACHE_VARIABLES if name in os.environ]
    shared = [os.environ.get("TMPDIR", "/tmp"), "/dev/shm", "~/.cache"]
    for folder in [run, *(Path(name).expanduser() for name in caches + shared)]:
        try:
            try_writing(folder)
        except OSError as error:
            if error.errno == code:
                return folder
    return None
