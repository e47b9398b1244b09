"""`RUN/inputs.json`: the one record of what a run was made from."""

import json
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import xxhash

from launcher.errors import LaunchError
from launcher.files import LARGE_FILE, digest, read_object, write_whole
from launcher.recipe import Recipe, recipe_text
from launcher.run.folder import MANIFEST, RunFolder
from launcher.run.format1 import scattered_inputs
from launcher.run.ownership import users_files

FORMAT = 2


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
    extensions: int = 0
    """How many times the run was made longer after it had made progress."""
    starts_from_result: bool = False
    """Whether `model` named a run, a checkpoint or an adapter rather than an original model."""
    revision: str | None = None
    """The commit of a model from the Hub."""

    @cached_property
    def recipe(self) -> Recipe:
        return Recipe.model_validate(self.settings)


@dataclass(frozen=True)
class Origin:
    """What a run's base was made from. Each result's manifest has it, for a copy that is alone."""

    revision: str | None = None
    files: dict[str, str] = field(default_factory=dict)  # a local model's, with their checksums
    starts_from_result: bool = False

    @classmethod
    def of_run(cls, run: RunFolder) -> "Origin":
        try:
            inputs = read_inputs(run) or Inputs({})
        except LaunchError:  # a damaged record must not fail a save
            return cls()
        files = {stamp.name: stamp.digest for stamp in inputs.files.get("model", [])}
        return cls(inputs.revision, files, inputs.starts_from_result)

    @classmethod
    def of_result(cls, folder: Path) -> "Origin | None":
        """None for an export, for a result of format 1, and for one from elsewhere."""
        with suppress(KeyError, TypeError):
            return cls(**read_object(folder / MANIFEST)["origin"])
        return None


def length_of(recipe: Recipe) -> tuple[str, float]:
    """The setting that decides how long a run is, and its value."""
    train = recipe.train
    return (
        ("train.max_steps", train.max_steps) if train.max_steps else ("train.epochs", train.epochs)
    )


def tokens_digest(data: Path) -> str:
    """Of the arrays in a token cache. The rows' origins are left out, since they hold paths."""
    arrays = [path for path in sorted(data.glob("*.bin")) if not path.name.startswith("origin")]
    theirs = users_files(data)
    digests = (digest(path) for path in arrays if path.name not in theirs)
    return xxhash.xxh3_128_hexdigest("".join(digests).encode())


def read_inputs(run: RunFolder) -> Inputs | None:
    """None for a run that is not prepared yet."""
    try:
        if run.inputs.is_file():
            stored = json.loads(run.inputs.read_bytes())
        elif run.recipe.is_file():
            stored = scattered_inputs(run)
        else:
            return None
        if stored.pop("format", 1) > FORMAT:
            raise LaunchError(f"{run.inputs}: was written by a later version. Upgrade launch.")
        files = {key: [Stamp(**each) for each in group] for key, group in stored["files"].items()}
        inputs = Inputs(**stored | {"files": files})
        _ = inputs.recipe
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        raise LaunchError(
            f"{run.inputs}: cannot be read ({error}). Restore it, or delete it to go on from "
            f"{run.recipe.name} alone."
        ) from error
    return inputs


def write_inputs(run: RunFolder, inputs: Inputs) -> None:
    """The record, and its recipe as a file to launch.

    The recipe goes first: if only the record were new, a moved run's recipe would look edited.
    """
    write_whole(run.recipe, recipe_text(inputs.recipe).encode())
    # Escaped to ASCII, since a file's name need not be valid text.
    text = json.dumps({"format": FORMAT, **asdict(inputs)}, indent=2)
    write_whole(run.inputs, f"{text}\n".encode())
