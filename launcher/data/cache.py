"""The token cache: flat arrays on disk, which every rank maps into memory."""

import json
from array import array
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
import xxhash

from launcher.data.tokens.encode import Tokens
from launcher.errors import LaunchError

FORMAT = 1
SUMMARY, NOTES, TOKENIZER = "summary.json", "notes.txt", "tokenizer.json"
ARRAYS: dict[str, type] = {
    "ids": np.int32,
    "targets": np.bool_,
    "sequence_starts": np.int64,  # in ids and targets
    "example_starts": np.int64,  # in sequence_starts
    "origins": np.uint8,
    "origin_starts": np.int64,
    "train": np.int64,  # examples
    "eval": np.int64,
    "used_ids": np.int64,
}


@dataclass(frozen=True)
class Sequence:
    ids: np.ndarray
    targets: np.ndarray  # True where that token is a label; not shifted, and never at position 0

    @classmethod
    def of(cls, tokens: Tokens) -> "Sequence":
        return cls(np.array(tokens.ids), np.frombuffer(tokens.target_bytes(), np.bool_))


@dataclass(frozen=True)
class Examples:
    _arrays: dict[str, np.ndarray]
    _members: np.ndarray
    mixture: tuple[tuple[int, float], ...] = ()  # each data set's example count and weight

    def __len__(self) -> int:
        return len(self._members)

    def sequences(self, index: int) -> list[Sequence]:
        arrays, example = self._arrays, self._members[index]
        first, last = arrays["example_starts"][example : example + 2]
        starts = arrays["sequence_starts"][first : last + 1]
        return [
            Sequence(arrays["ids"][start:end].copy(), arrays["targets"][start:end].copy())
            for start, end in pairwise(starts)
        ]

    def origin(self, index: int) -> str:
        return _origin(self._arrays, self._members[index])

    @cached_property
    def token_counts(self) -> np.ndarray:
        starts = self._arrays["sequence_starts"][self._arrays["example_starts"]]
        return np.diff(starts)[self._members]

    @cached_property
    def longest_sequence(self) -> int:
        lengths = np.diff(self._arrays["sequence_starts"])
        longest = np.maximum.reduceat(lengths, self._arrays["example_starts"][:-1])
        return int(longest[self._members].max())


@dataclass(frozen=True)
class Dataset:
    folder: Path
    train: Examples
    eval: Examples | None
    used_ids: list[int]
    summary: dict[str, Any]

    @property
    def template_kwargs(self) -> dict[str, Any]:
        """The template's arguments that most examples were trained with."""
        return self.summary.get("template_kwargs", {})

    @property
    def sample_texts(self) -> list[str]:
        return self.summary["sample_texts"]


def open_data(folder: Path) -> Dataset:
    """Open a cache. It needs none of the files that it was made from."""
    try:
        summary = json.loads((folder / SUMMARY).read_bytes())
        if summary["format"] != FORMAT:
            raise ValueError(f"it is of format {summary['format']}, not {FORMAT}")
        for name in ARRAYS:
            if (folder / f"{name}.bin").stat().st_size != summary["sizes"][name]:
                raise ValueError(f"{name}.bin has changed in size")
        arrays = {name: _mapped(folder, name) for name in ARRAYS}
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise LaunchError(
            f"{folder}: the prepared data is damaged: {error}. "
            "Delete that folder, and it is made again from `data.path`."
        ) from None
    held_out = Examples(arrays, arrays["eval"]) if len(arrays["eval"]) else None
    train = Examples(arrays, arrays["train"], tuple(map(tuple, summary.get("mixture", ()))))
    return Dataset(folder, train, held_out, arrays["used_ids"].tolist(), summary)


def _mapped(folder: Path, name: str) -> np.ndarray:
    path = folder / f"{name}.bin"
    if not path.stat().st_size:  # an empty file cannot be mapped
        return np.empty(0, ARRAYS[name])
    return np.asarray(np.memmap(path, ARRAYS[name], mode="r"))


def _origin(arrays: dict[str, np.ndarray], example: int) -> str:
    start, end = arrays["origin_starts"][example : example + 2]
    return arrays["origins"][start:end].tobytes().decode(errors="replace")


class CacheWriter(ExitStack):
    """Appends examples to a cache. It keeps a few numbers for each in memory, and no tokens."""

    def __init__(self, folder: Path):
        super().__init__()
        self._folder = folder
        self._files = {
            name: self.enter_context((folder / f"{name}.bin").open("wb"))
            for name in ("ids", "targets", "origins")
        }
        self._starts = {name: array("q", [0]) for name in ARRAYS if name.endswith("_starts")}
        self.digests = array("Q")  # equal for equal examples
        self.row_digests = array("q")  # equal for examples that come from one row
        self.target_counts = array("q")

    def __len__(self) -> int:
        return len(self.digests)

    def add(self, origin: str, sequences: list[Tokens], row_digest: int) -> None:
        digest, target_count = xxhash.xxh3_64(), 0
        for tokens in sequences:
            targets = tokens.target_bytes()
            target_count += targets.count(1)
            self._files["ids"].write(tokens.ids)
            self._append("targets", "sequence_starts", targets)
            digest.update(tokens.ids)
            digest.update(targets)
        self._append("origins", "origin_starts", origin.encode(errors="replace"))
        self._starts["example_starts"].append(len(self._starts["sequence_starts"]) - 1)
        self.digests.append(digest.intdigest())
        self.row_digests.append(row_digest)
        self.target_counts.append(target_count)

    def _append(self, name: str, starts: str, content: bytes | bytearray) -> None:
        self._files[name].write(content)
        self._starts[starts].append(self._starts[starts][-1] + len(content))

    def origin(self, example: int) -> str:
        """Once every example has been added."""
        return _origin(self._origins, example)

    @cached_property
    def _origins(self) -> dict[str, np.ndarray]:
        self._files["origins"].flush()
        starts = np.array(self._starts["origin_starts"])
        return {"origins": _mapped(self._folder, "origins"), "origin_starts": starts}

    def finish(self, train: np.ndarray, held_out: np.ndarray, summary: dict[str, Any]) -> None:
        self._files["ids"].flush()
        arrays = {**self._starts, "train": train, "eval": held_out, "used_ids": self._used_ids()}
        for name, values in arrays.items():
            (self._folder / f"{name}.bin").write_bytes(np.asarray(values, ARRAYS[name]).tobytes())
        self.close()
        sizes = {name: (self._folder / f"{name}.bin").stat().st_size for name in ARRAYS}
        # Escaped to ASCII, since a file's name need not be valid text.
        text = json.dumps({"format": FORMAT, **summary, "sizes": sizes}, indent=2)
        (self._folder / SUMMARY).write_text(text + "\n")

    def _used_ids(self) -> list[int]:
        used: set[int] = set()
        with (self._folder / "ids.bin").open("rb") as file:  # mapping it would keep it resident
            while block := file.read(2**23):
                used.update(np.flatnonzero(np.bincount(np.frombuffer(block, np.int32))).tolist())
        return sorted(used)
