"""The data sets that a recipe names, and their rows in order."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from launcher.data.columns import IGNORE, Columns, mapped_names, read_mapping
from launcher.data.formats.rows import DataFile
from launcher.data.paths import EVAL_SPLITS, entries_of, find_files, refuse_test_files
from launcher.data.reader import MappedRow, Reader, Reading
from launcher.errors import LaunchError
from launcher.recipe.schema import DataSettings


@dataclass(frozen=True)
class Part:
    """One entry of `data.path`, or the evaluation data."""

    path: str
    files: list[DataFile]
    readings: list[Reading]  # each file is read in the first that names one of its columns
    weight: float = 1
    limit: int | None = None


class Mixture:
    def __init__(self, settings: DataSettings):
        self.left_out: list[str] = []
        self.reader = Reader(self.left_out)
        self.train: list[Part] = []
        self.eval: Part | None = None
        self._rows_left = settings.limit

        shared = Reading(read_mapping(settings.columns), settings.system)
        listed = settings.path if isinstance(settings.path, list) else [settings.path]
        entries, seen = entries_of(settings), set[Path]()
        for stated, entry in zip(listed, entries, strict=True):
            files = find_files("data.path", entry.path, [entry.split or "train"], self.left_out)
            if isinstance(stated, str):  # overlapping globs must not double a file
                files = [file for file in files if file.path.resolve() not in seen]
            seen.update(file.path.resolve() for file in files)
            reading = Reading(read_mapping(entry.columns), entry.system)
            has_own_columns = not isinstance(stated, str) and stated.columns is not None
            is_only_data = len(listed) == 1 and not isinstance(settings.eval, str)
            # Columns that were named for this very file must be in it.
            is_strict = len(files) == 1 and (has_own_columns or is_only_data)
            readings = [reading] if is_strict else [reading, detected(reading)]
            self.train.append(Part(entry.path, files, readings, entry.weight, entry.limit))
        if isinstance(settings.eval, str):
            files = find_files("data.eval", settings.eval, EVAL_SPLITS, [])
            readings = readings_for_new_rows([part.readings[0] for part in self.train], shared)
            self.eval = Part(settings.eval, files, readings)
        held_out = {file.path.resolve() for file in self.eval.files} if self.eval else set()
        for entry, part in zip(entries, self.train, strict=True):
            refuse_test_files(entry, part.files, held_out)

    def files(self) -> list[DataFile]:
        return [file for part in [*self.train, self.eval] if part for file in part.files]

    def rows(self, part: Part) -> Iterator[MappedRow]:
        """`data.limit` counts the training rows of all parts, so read those in order."""
        counts, left = part is not self.eval, part.limit
        for file in part.files:
            limits = [n for n in (left, self._rows_left if counts else None) if n is not None]
            if 0 in limits:
                self.left_out.append(f"{file.name}: the row limit was reached before it")
                continue
            yield from self.reader.rows(file, part.readings, min(limits, default=None))
            read = self.reader.files[-1]["rows"]
            left = left and left - read
            if counts and self._rows_left:
                self._rows_left -= read

    def check_columns_were_used(self) -> None:
        used = [reading.mapping for reading in self.reader.used_readings]
        read = {file["name"] for file in self.reader.files}
        for part in self.train:
            mapping = part.readings[0].mapping
            was_read = any(file.name in read for file in part.files)
            if was_read and mapped_names(mapping) and mapping not in used:
                names = ", ".join(c for key, c in mapping.items() if c and key != IGNORE)
                raise LaunchError(
                    f"data.columns: no file that was read has a column named {names}."
                )


def detected(reading: Reading) -> Reading:
    """For a file with none of the named columns: only what is turned off still applies."""
    kept: Columns = {part: c for part, c in reading.mapping.items() if not c or part == IGNORE}
    return Reading(kept, reading.system)


def readings_for_new_rows(trained: list[Reading], shared: Reading) -> list[Reading]:
    """Rows to evaluate or answer are read as the data set whose columns they have.

    Failing that, they get the system prompt that all the data sets share, or else `data.system`.
    """
    systems = {reading.system for reading in trained}
    fallback = Reading(shared.mapping, systems.pop() if len(systems) == 1 else shared.system)
    return [*trained, shared, detected(fallback)]
