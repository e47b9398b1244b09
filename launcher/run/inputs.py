"""`RUN/inputs.json`: the one record of what a run was made from."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from launcher.errors import LaunchError
from launcher.files import LARGE_FILE, digest, write_whole
from launcher.run.folder import RunFolder

FORMAT = 1


@dataclass(frozen=True)
class Stamp:
    """One input file, as it was when the run read it."""

    name: str
    digest: str
    size: int | None = None
    modified: int | None = None  # nanoseconds

    @classmethod
    def of(cls, path: Path) -> "Stamp":
        status = path.stat()
        return cls(path.name, digest(path), status.st_size, status.st_mtime_ns)

    def matches(self, path: Path) -> bool:
        status = path.stat()
        if self.size not in (None, status.st_size):
            return False
        untouched = status.st_size > LARGE_FILE and status.st_mtime_ns == self.modified
        return untouched or digest(path) == self.digest


@dataclass(frozen=True)
class Inputs:
    settings: dict[str, Any]
    """The recipe of the latest launch, with absolute paths. Users may edit `RUN/recipe.yaml`."""
    files: dict[str, list[Stamp]] = field(default_factory=dict)
    """The local files behind each recipe key, such as `data.path`, in the order they were read."""
    tokens: str | None = None
    """A checksum of the tokenized data, which shows damage and proves a rebuilt copy right."""
    lengths: list[int] = field(default_factory=list)
    """The total number of steps: as first asked for, and after each time that it was raised."""
    starts_from_result: bool = False
    """Whether `model` named a run, a checkpoint or an adapter rather than an original model."""


def read_inputs(run: RunFolder) -> Inputs | None:
    """None for a run that is not prepared yet, or that was made before this record existed."""
    try:
        stored = json.loads(run.inputs.read_bytes())
        if stored.pop("format") > FORMAT:
            raise LaunchError(f"{run.inputs}: was written by a later version. Upgrade launch.")
        files = {key: [Stamp(**each) for each in group] for key, group in stored["files"].items()}
        return Inputs(**stored | {"files": files})
    except (FileNotFoundError, NotADirectoryError):
        return None
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        raise LaunchError(
            f"{run.inputs}: cannot be read ({error}). Restore it, or delete it to go on from "
            f"{run.recipe.name} alone."
        ) from error


def write_inputs(run: RunFolder, inputs: Inputs) -> None:
    # Escaped to ASCII, since a file's name need not be valid text.
    text = json.dumps({"format": FORMAT, **asdict(inputs)}, indent=2)
    write_whole(run.inputs, f"{text}\n".encode())
