"""Filling a new token cache: every example, the held-out share, the notes and the summary."""

import json
from collections import Counter
from typing import Any, TextIO

import numpy as np

from launcher.data.cache import CacheWriter
from launcher.data.display import SKIPPED, counting
from launcher.data.holdout import first_copies, held_out_share, related_groups
from launcher.data.limits import MAX_EPOCH
from launcher.data.mixture import Mixture, Part
from launcher.data.paths import refuse_copies
from launcher.data.tokens.examples import Example, ExampleMaker
from launcher.data.tokens.markers import BREAK
from launcher.errors import LaunchError
from launcher.recipe.schema import DataSettings


class CacheBuilder:
    def __init__(self, mixture: Mixture, maker: ExampleMaker, cache: CacheWriter, notes: TextIO):
        self._mixture, self._maker, self._cache, self._notes = mixture, maker, cache, notes
        self._note_counts: Counter[str] = Counter()
        self._first_notes: dict[str, str] = {}
        self._sample_texts: list[str] = []
        self._conversations = 0
        self._arguments: Counter[tuple[str, str]] = Counter()  # of the template: name, JSON value

    def build(
        self, settings: DataSettings, seed: int, kwargs: dict[str, Any], summary: dict[str, Any]
    ) -> None:
        mixture, cache = self._mixture, self._cache
        ends = []
        for part in mixture.train:
            start, conversations = len(cache), self._conversations
            ends.append(self._add_part(part, "train"))
            system = part.readings[0].system
            is_plain_text = start < len(cache) and conversations == self._conversations
            if is_plain_text and system != settings.system:
                _refuse_system(system, part.files[0].name)
        if not ends[-1]:
            raise self._nothing_usable(mixture.train)
        if not self._conversations:
            _refuse_system(settings.system, "data.system")
        kwargs = kwargs | {  # the trained mode is that of most conversations
            name: json.loads(value)
            for (name, value), count in self._arguments.items()
            if 2 * count > self._conversations
        }
        plain_text = not self._conversations
        if mixture.eval and self._add_part(mixture.eval, "eval") == ends[-1]:
            raise self._nothing_usable([mixture.eval])
        mixture.check_columns_were_used()

        train, held_out = self._divide(ends[-1], settings.eval, seed)
        counts = np.diff(np.searchsorted(train, [0, *ends])).tolist()
        weights = [part.weight for part in mixture.train]
        if np.dot(counts, weights) > max(MAX_EPOCH, len(train)):
            raise LaunchError(
                f"data.path: its weights make an epoch of over {MAX_EPOCH:,} examples. A weight is "
                "how often an epoch takes each row, so lower them."
            )
        notes = self._note_counts.items()
        summary = summary | {
            "files": mixture.reader.files,
            "left_out": mixture.left_out,
            "mixture": list(zip(counts, weights, strict=True)),
            "notes": {kind: [count, self._first_notes[kind]] for kind, count in notes},
            "target_tokens": int(np.asarray(cache.target_counts)[train].sum()),
            "template_kwargs": kwargs,
            "plain_text": plain_text,
            "sample_texts": self._sample_texts,
        }
        cache.finish(train, held_out, summary)

    def _add_part(self, part: Part, side: str) -> int:
        """Return how many examples the cache then holds."""
        examples = self._maker.examples(self._mixture.rows(part))
        starts: dict[str, int] = {}  # of each file's examples in the cache
        for example in counting(examples, f"Preparing {side} data", part.files):
            starts.setdefault(example.row.identity[0], len(self._cache))
            self._add(example)
        if side == "train" and len(starts) > 1:
            by_path = {str(file.path.resolve()): file for file in part.files}
            files = [by_path[path] for path in starts]
            digests = np.split(np.array(self._cache.digests), list(starts.values()))[1:]
            refuse_copies(part.path, list(zip(files, digests, strict=True)))
        return len(self._cache)

    def _add(self, example: Example) -> None:
        for kind, details in example.notes:
            self._note(example.row.origin, kind, details)
        if not example.sequences:
            return
        # The first rows, then ever sparser ones, so that the sample reaches all through the data.
        if len(self._cache) + 1 >= 1.15 ** len(self._sample_texts):
            self._sample_texts.append(example.passages[0].text[:4000].replace(BREAK, ""))
        if example.template_kwargs is not None:
            self._conversations += 1
            for name, value in example.template_kwargs.items():
                if len(text := json.dumps(value)) < 200:  # longer ones are a row's content
                    self._arguments[name, text] += 1
        for origin, sequences in example.parts():
            self._cache.add(origin, sequences, hash(example.row.identity))

    def _note(self, origin: str, kind: str, details: str) -> None:
        self._note_counts[kind] += 1
        self._first_notes.setdefault(kind, f"{origin}: {details}")
        self._notes.write(f"{origin}: {'skipped, ' * (kind in SKIPPED)}{kind}: {details}\n")

    def _divide(
        self, train_end: int, evaluation: float | str, seed: int
    ) -> tuple[np.ndarray, np.ndarray]:
        """The examples to train on and those to evaluate on, with no row on both sides."""
        cache = self._cache
        digests, examples = np.asarray(cache.digests), np.arange(len(cache))
        groups = related_groups(digests, np.asarray(cache.row_digests))
        if isinstance(evaluation, str):
            held_out = examples >= train_end
        else:
            held_out = held_out_share(groups, evaluation, seed)
        leaked = ~held_out & np.isin(groups, groups[held_out])
        for example in examples[leaked].tolist():
            self._note(cache.origin(example), "in the evaluation data", "it is only evaluated on")
        firsts = first_copies(digests)
        for example in examples[(firsts != examples) & ~leaked & ~leaked[firsts]].tolist():
            self._note(
                cache.origin(example), "duplicate", f"same as {cache.origin(firsts[example])}"
            )
        train = examples[~held_out & ~leaked]
        if not len(train):
            raise LaunchError(
                f"data.eval: {evaluation} leaves no row to train on. Add rows, or set it to 0."
            )
        return train, examples[held_out]

    def _nothing_usable(self, parts: list[Part]) -> LaunchError:
        names = ", ".join([file.name for part in parts for file in part.files][:5])
        first = self._first_notes
        reasons = "".join(f"\n  {n:,} {k}, as {first[k]}" for k, n in self._note_counts.items())
        remedy = "\n  Raise data.max_length, or shorten the rows." * ("too long" in first)
        return LaunchError(f"{names}: no usable row.{reasons or ' It has no rows.'}{remedy}")


def _refuse_system(system: str | None, where: str) -> None:
    if system:
        raise LaunchError(
            f"{where}: the rows are plain text, which has no place for a system prompt. "
            "Remove `system`, or name the prompt and the response in `columns`."
        )
