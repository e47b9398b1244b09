"""Other libraries: asking for the optional ones, and keeping them offline, quick and quiet."""

import atexit
import gc
import logging
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec

from launcher.errors import LaunchError

LONGEST_TIMEOUT = 7 * 24 * 3600  # seconds


def require(package: str, needed_by: str) -> None:
    """Refuse what needs a missing package. It imports nothing, so it can be called early."""
    if find_spec(package) is None:
        raise LaunchError(f"{needed_by} needs the {package} package. Run `pip install {package}`.")


@contextmanager
def without_gc(*, freeze: bool = False) -> Iterator[None]:
    """Imports and vocabularies make millions of objects, and collecting them frees nothing.

    With `freeze`, later collections pass over them too. That is for a process of our own.
    """
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if freeze:
            gc.freeze()
        if was_enabled:
            gc.enable()


def keep_imports_offline() -> None:
    """PEFT imports bitsandbytes, which fetches code from the Hub wherever it finds `kernels`."""
    sys.modules.setdefault("kernels", None)  # type: ignore[arg-type]  # the import then fails
    os.environ["USE_HUB_KERNELS"] = "0"  # transformers would miss the package
    logging.getLogger("bitsandbytes.backends.cpu.ops").setLevel(logging.ERROR)


def limit_hub_timeouts() -> None:
    """Mirrors advise a timeout of decades, which overflows in the HTTP client as it connects.

    huggingface_hub reads these when it is imported, so call this before.
    """
    for name in ("HF_HUB_ETAG_TIMEOUT", "HF_HUB_DOWNLOAD_TIMEOUT"):
        if (seconds := os.environ.get(name, "")).isdecimal():
            os.environ[name] = str(min(int(seconds), LONGEST_TIMEOUT))


def exit_quickly_and_quietly() -> None:
    """This acts after the other exit handlers. Those run in reverse order, so call it first."""
    atexit.register(_last_exit_handler)


def _last_exit_handler() -> None:
    gc.freeze()  # or Python would spend over a second collecting torch's and transformers' objects
    # On Python 3.15, triton then prints "nanobind: leaked ...", and has no setting to stop it.
    if "triton" in sys.modules:
        os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
