"""Making the token cache, or finding that it is already made."""

import hashlib
import json
import shutil
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, TextIO

import numpy as np
import xxhash

from launcher.data.cache import FORMAT, NOTES, TOKENIZER, CacheWriter, Dataset, open_data
from launcher.data.columns import read_mapping
from launcher.data.display import SKIPPED, counting
from launcher.data.formats.rows import DataFile
from launcher.data.holdout import first_copies, held_out_share
from launcher.data.paths import EVAL_SPLITS, files_at, find_files
from launcher.data.reader import Reader
from launcher.data.tokens.examples import Example, ExampleMaker
from launcher.data.tokens.markers import BREAK
from launcher.errors import LaunchError
from launcher.files import whole_folder
from launcher.recipe.schema import DataSettings
from launcher.tokenizer import Tokenizer

DEFAULT_LENGTH = 2048  # for a model with no limit of its own, such as Mamba


def prepare_data(
    settings: DataSettings,
    tokenizer: Tokenizer,
    *,
    context_length: int | None,
    seed: int,
    folder: Path,
) -> Dataset:
    """Build the cache in `folder`, whole or not at all, unless it holds this very data."""
    auto = context_length or DEFAULT_LENGTH
    wanted = auto if settings.max_length == "auto" else settings.max_length
    max_length = min(wanted, context_length or wanted)
    left_out: list[str] = []
    sources = {"train": find_files("data.path", settings.path, [settings.split], left_out)}
    if isinstance(settings.eval, str):
        sources["eval"] = find_files("data.eval", settings.eval, EVAL_SPLITS, [])
    checksums = {side: _checksums(files) for side, files in sources.items()}
    inputs = [
        FORMAT,
        [list(files.items()) for files in checksums.values()],
        tokenizer.fingerprint,
        settings.model_dump(exclude={"shuffle", "max_length"}),
        max_length,
        seed if settings.eval else None,
    ]
    key = hashlib.sha256(json.dumps(inputs).encode()).hexdigest()
    with suppress(LaunchError):
        if (cached := open_data(folder)).summary["key"] == key:
            return cached

    summary = {"key": key, "checksums": checksums, "max_length": max_length, "left_out": left_out}
    with whole_folder(folder) as draft:
        (draft / TOKENIZER).write_bytes(tokenizer.files["tokenizer.json"])
        _build(
            draft,
            sources,
            settings,
            ExampleMaker(tokenizer, max_length, settings.system),
            seed,
            summary,
        )
        shutil.rmtree(folder, ignore_errors=True)
    return open_data(folder)


def data_changes(settings: DataSettings, folder: Path) -> list[str]:
    """How the local files that are still there differ from those that were cached."""
    cached = open_data(folder).summary["checksums"]
    sides = {"train": (settings.path, (settings.split,)), "eval": (settings.eval, EVAL_SPLITS)}
    return [
        f"{name} has changed, or is new"
        for side, (paths, splits) in sides.items()
        for path in (paths if isinstance(paths, list) else [paths])
        if isinstance(path, str)
        for name, checksum in _checksums(files_at(path, splits, [])).items()
        if checksum not in cached.get(side, {}).values()  # by content, as a file may have moved
    ]


def _checksums(sources: list[DataFile]) -> dict[str, str]:
    checksums = {}
    for source in sources:
        try:
            with source.path.open("rb") as file:
                checksums[source.name] = hashlib.file_digest(file, xxhash.xxh3_128).hexdigest()
        except OSError as error:
            raise LaunchError(f"{source.name}: cannot read it: {error.strerror}.") from None
    return checksums


class _Notes:
    """The list of rows that were not taken just as they stand."""

    def __init__(self, file: TextIO):
        self._file = file
        self.counts: Counter[str] = Counter()
        self.first: dict[str, str] = {}

    def add(self, origin: str, kind: str, details: str) -> None:
        self.counts[kind] += 1
        self.first.setdefault(kind, f"{origin}: {details}")
        self._file.write(f"{origin}: {'skipped, ' * (kind in SKIPPED)}{kind}: {details}\n")


def _build(
    draft: Path,
    sources: dict[str, list[DataFile]],
    settings: DataSettings,
    maker: ExampleMaker,
    seed: int,
    summary: dict[str, Any],
) -> None:
    reader = Reader(read_mapping(settings.columns), summary["left_out"])
    alone = sum(map(len, sources.values())) == 1
    sample_texts: list[str] = []
    with (
        CacheWriter(draft) as cache,
        (draft / NOTES).open("w", encoding="utf-8", errors="replace") as file,
    ):
        notes, ends = _Notes(file), dict[str, int]()
        for side, files in sources.items():
            limit = settings.limit if side == "train" else None
            examples = maker.examples(reader.rows(files, limit, alone=alone))
            _store(counting(examples, f"Preparing {side} data", files), cache, notes, sample_texts)
            if len(cache) == ends.get("train", 0):
                raise _nothing_usable(files, notes)
            ends[side] = len(cache)
        reader.check_mapping_was_used()
        train, held_out = _divide(cache, ends["train"], settings.eval, seed, notes)
        targets = np.asarray(cache.target_counts)
        summary = summary | {
            "files": reader.files,
            "notes": {kind: [count, notes.first[kind]] for kind, count in notes.counts.items()},
            "target_tokens": int(targets[train].sum()),
            "sample_texts": sample_texts,
        }
        cache.finish(train, held_out, summary)


def _store(
    examples: Iterator[Example], cache: CacheWriter, notes: _Notes, sample_texts: list[str]
) -> None:
    for example in examples:
        for kind, details in example.notes:
            notes.add(example.origin, kind, details)
        if not example.sequences:
            continue
        # The first rows, then ever sparser ones, so that the sample reaches all through the data.
        if len(cache) + 1 >= 1.15 ** len(sample_texts):
            sample_texts.append(example.passages[0].text[:4000].replace(BREAK, ""))
        cache.add(example.origin, example.sequences)


def _divide(
    cache: CacheWriter, train_end: int, evaluation: float | str, seed: int, notes: _Notes
) -> tuple[np.ndarray, np.ndarray]:
    """The examples to train on and those to evaluate on, with no row on both sides."""
    digests = np.asarray(cache.digests)
    examples = np.arange(len(digests))
    if isinstance(evaluation, str):
        held_out = examples >= train_end
    else:
        held_out = held_out_share(digests, evaluation, seed)
    leaked = ~held_out & np.isin(digests, digests[held_out])
    for example in examples[leaked]:
        notes.add(cache.origin(example), "in the evaluation data", "it is only evaluated on")
    firsts = first_copies(digests)
    for example in examples[(firsts != examples) & ~leaked & ~leaked[firsts]]:
        notes.add(cache.origin(example), "duplicate", f"same as {cache.origin(firsts[example])}")
    train = examples[~held_out & ~leaked]
    if not len(train):
        raise LaunchError(
            f"data.eval: {evaluation} leaves no row to train on. Add other rows, or set it to 0."
        )
    return train, examples[held_out]


def _nothing_usable(sources: list[DataFile], notes: _Notes) -> LaunchError:
    names = ", ".join(source.name for source in sources[:5])
    reasons = [f"\n  {notes.counts[kind]:,} {kind}, as {notes.first[kind]}" for kind in notes.first]
    remedy = "\n  Raise data.max_length, or shorten the rows." * ("too long" in notes.first)
    return LaunchError(f"{names}: no usable row.{''.join(reasons) or ' It has no rows.'}{remedy}")
