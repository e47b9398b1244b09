"""Rows as prompts, for evaluation and generation."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from launcher.data.cache import Dataset, Sequence
from launcher.data.columns import read_mapping
from launcher.data.paths import EVAL_SPLITS, find_files
from launcher.data.reader import Reader
from launcher.data.tokens.examples import ExampleMaker
from launcher.recipe import Recipe
from launcher.tokenizer import Tokenizer


@dataclass(frozen=True)
class Prompting:
    """How a run made prompts of its rows. It is JSON: `asdict(it)` and `Prompting(**that)`."""

    system: str | None = None
    template_kwargs: dict[str, Any] = field(default_factory=dict)
    entries: list[dict[str, Any]] = field(default_factory=list)  # `columns` and `system` of each
    plain_text: bool = False  # no row was a conversation


@dataclass(frozen=True)
class Prompt:
    origin: str  # "file:line"
    ids: list[int]  # empty if the row has nothing to prompt with
    reference: str | None = None  # the last answer as it is generated, without its stop tokens
    sequences: list[Sequence] = field(default_factory=list)  # to compute the loss on


def trained_prompting(recipe: Recipe, dataset: Dataset | None) -> Prompting:
    entries = [{"columns": recipe.data.columns, "system": recipe.data.system}]
    return Prompting(recipe.data.system, dict(recipe.tokenizer.chat_template_kwargs), entries)


def held_out_prompts(dataset: Dataset, tokenizer: Tokenizer) -> Iterator[Prompt]:
    """The held-out examples of a run. The data files are not needed."""
    for index in range(len(dataset.eval or ())):
        assert dataset.eval
        yield _answered(dataset.eval.origin(index), dataset.eval.sequences(index), tokenizer)


def _answered(origin: str, sequences: list[Sequence], tokenizer: Tokenizer) -> Prompt:
    ids, targets = sequences[-1].ids.tolist(), sequences[-1].targets
    end = int(np.flatnonzero(targets)[-1]) + 1
    start = int(np.flatnonzero(~targets[:end])[-1]) + 1
    text = tokenizer.backend.decode(ids[start : end - 1], skip_special_tokens=False)
    return Prompt(origin, ids[:start], text, sequences)


def read_prompts(
    path: str, tokenizer: Tokenizer, prompting: Prompting, *, max_length: int | None = None
) -> Iterator[Prompt]:
    mapping = read_mapping(prompting.entries[0]["columns"] if prompting.entries else None)
    rows = Reader(mapping, []).rows(find_files("--data", path, EVAL_SPLITS, []), None, alone=False)
    for example in ExampleMaker(tokenizer, max_length or 2**20, prompting.system).examples(rows):
        sequences = []
        for tokens in example.sequences:
            targets = np.zeros(len(tokens.ids), bool)
            for start, end in tokens.spans:
                targets[start:end] = True
            sequences.append(Sequence(np.array(tokens.ids), targets))
        yield (
            _answered(example.origin, sequences, tokenizer)
            if sequences
            else Prompt(example.origin, [])
        )


def read_examples(
    path: str, tokenizer: Tokenizer, prompting: Prompting, max_length: int
) -> Iterator[Prompt]:
    return (p for p in read_prompts(path, tokenizer, prompting, max_length=max_length) if p.ids)
