"""Rows as prompts, for evaluation and generation."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import chain
from typing import Any

import numpy as np

from launcher.data.cache import Dataset, Sequence
from launcher.data.columns import read_mapping
from launcher.data.mixture import readings_for_new_rows
from launcher.data.paths import EVAL_SPLITS, entries_of, find_files
from launcher.data.reader import MappedRow, Reader, Reading
from launcher.data.tokens.examples import ExampleMaker
from launcher.recipe import Recipe
from launcher.tokenizer import Tokenizer
from launcher.tokenizer.template import THINKING_SWITCHES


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
    entries = entries_of(recipe.data)
    systems = {entry.system for entry in entries}
    return Prompting(
        systems.pop() if len(systems) == 1 else recipe.data.system,
        recipe.tokenizer.chat_template_kwargs | (dataset.template_kwargs if dataset else {}),
        [{"columns": entry.columns, "system": entry.system} for entry in entries],
        bool(dataset and dataset.summary.get("plain_text")),
    )


def read_prompts(path: str, tokenizer: Tokenizer, prompting: Prompting) -> Iterator[Prompt]:
    """A prompt for every row, in file order and in the trained mode. Answers are not read."""
    maker = ExampleMaker(tokenizer, 0, prompting.template_kwargs)
    for row in _rows(path, prompting, needs_answer=False):
        yield Prompt(row.origin, maker.row_prompt_ids(row, as_plain_text=prompting.plain_text))


def read_examples(
    path: str, tokenizer: Tokenizer, prompting: Prompting, max_length: int
) -> Iterator[Prompt]:
    """The rows that training would take, each in the thinking mode that fits it."""
    kwargs = {k: v for k, v in prompting.template_kwargs.items() if k not in THINKING_SWITCHES}
    maker = ExampleMaker(tokenizer, max_length, kwargs)
    for example in maker.examples(_rows(path, prompting, needs_answer=True)):
        for origin, sequences in example.parts():
            yield _answered(origin, list(map(Sequence.of, sequences)), tokenizer)


def held_out_prompts(dataset: Dataset, tokenizer: Tokenizer) -> Iterator[Prompt]:
    """The held-out examples of a run. The data files are not needed."""
    if held_out := dataset.eval:
        for index in range(len(held_out)):
            yield _answered(held_out.origin(index), held_out.sequences(index), tokenizer)


def _rows(path: str, prompting: Prompting, *, needs_answer: bool) -> Iterator[MappedRow]:
    trained = []
    for entry in prompting.entries:
        mapping = read_mapping(entry["columns"])
        if not needs_answer:
            mapping = {"prompt" if part == "text" else part: mapping[part] for part in mapping}
            mapping = {p: c for p, c in mapping.items() if p not in ("response", "reasoning")}
        trained.append(Reading(mapping, entry["system"]))
    shared = Reading(trained[0].mapping if len(trained) == 1 else {}, prompting.system)
    readings, reader = readings_for_new_rows(trained, shared), Reader([], needs_answer=needs_answer)
    files = find_files("--data", path, EVAL_SPLITS, [])
    return chain.from_iterable(reader.rows(file, readings, None) for file in files)


def _answered(origin: str, sequences: list[Sequence], tokenizer: Tokenizer) -> Prompt:
    ids, targets = sequences[-1].ids.tolist(), sequences[-1].targets
    stop = int(np.flatnonzero(targets)[-1])
    start = int(np.flatnonzero(~targets[:stop])[-1]) + 1
    if start == 1:  # plain text has no answer to compare with
        return Prompt(origin, ids[:start], None, sequences)
    reference = tokenizer.backend.decode(ids[start:stop], skip_special_tokens=False)
    return Prompt(origin, ids[:start], reference, sequences)
