"""`final/` and `best/`: each is replaced only by a successor that is whole."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any

from launcher.files import aside, restore_folder
from launcher.run.folder import RunFolder
from launcher.run.inputs import Origin, read_inputs
from launcher.run.ownership import install, read_manifest, write_manifest


@contextmanager
def saving(run: RunFolder, folder: Path, step: int, **facts: Any) -> Iterator[Path]:
    """Yield an empty draft that replaces `folder` if the block ends well.

    `step` and `facts` go into its manifest.
    """
    restore_folder(folder)
    draft = aside(folder)
    draft.mkdir()
    try:
        yield draft
        facts |= {
            "step": step,
            "extensions": _extensions(run),
            "origin": asdict(Origin.of_run(run)),
        }
        write_manifest(draft, folder, **facts)
        install(draft, folder)
    finally:
        restore_folder(folder)


def is_finished(run: RunFolder) -> bool:
    """False while a run trains on, although `final/` then holds its earlier result."""
    return run.has_final and read_manifest(run.final).get("extensions", 0) == _extensions(run)


def _extensions(run: RunFolder) -> int:
    inputs = read_inputs(run)
    return inputs.extensions if inputs else 0
