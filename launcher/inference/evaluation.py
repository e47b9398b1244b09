"""`launch eval`: the base and the result side by side."""

import gc
import math
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

from launcher import data
from launcher.data import Prompt, Prompting
from launcher.errors import LaunchError
from launcher.files import json_bytes, write_whole
from launcher.inference.progress import counting
from launcher.inference.result import Result
from launcher.inference.sampling import Sampling
from launcher.model.config import context_length, parse_config
from launcher.report.page import write_page
from launcher.report.terminal import console

SPARE_TOKENS = 32  # an answer may be this much longer than the longest reference
NO_LIMIT = 2**20  # tokens, for a model that states no context
MOST_LABELS, LONGEST_LABEL = 50, 60
SHOWN_ROWS, SHOWN_CHARACTERS = 5, 400


@dataclass(frozen=True)
class Attempt:
    """One model on one row."""

    loss: float  # summed over the row's targets
    answer: str | None  # None for plain text, which has no prompt
    finished: bool

    @property
    def prediction(self) -> str | None:
        return self.answer.strip() if self.answer is not None and self.finished else None


def evaluate(
    result: Result,
    path: str | None,
    prompting: Prompting,
    *,
    limit: int | None = None,
    max_tokens: int | None = None,
) -> dict[str, Any]:
    """What `--json` prints. A run also gets it as a file, and on its page."""
    prompts = _read(result, path, prompting, limit)
    references = [p.reference for p in prompts if p.reference is not None]
    encoded = result.tokenizer.backend.encode_batch(references, add_special_tokens=False)
    sampling = Sampling(max_tokens or max(map(len, encoded), default=0) + SPARE_TOKENS)
    original = result.before_training()
    base = _attempts(original, "Base", prompts, sampling) if original else None
    gc.collect()  # a model holds reference cycles, and two may not fit
    tuned = _attempts(result, "Tuned", prompts, sampling)

    def case(index: int) -> dict[str, Any]:
        prompt = prompts[index]
        own = prompt.ids[opening : len(prompt.ids) - closing]
        own = own or prompt.ids or prompt.sequences[0].ids.tolist()
        return {
            "origin": prompt.origin,
            "loss": _finite(tuned[index].loss / _target_count(prompt)),
            "prompt": _excerpt(result.tokenizer.backend.decode(own).strip()),
            "reference": _excerpt(prompt.reference),
            "base": _excerpt(base[index].answer) if base else None,
            "tuned": _excerpt(tuned[index].answer),
        }

    opening, closing = _shared_ends(result, prompts)
    by_loss = sorted(range(len(prompts)), key=lambda i: -tuned[i].loss / _target_count(prompts[i]))
    comparison = {
        "examples": len(prompts),
        "base": _scores(prompts, base) if base else None,
        "tuned": _scores(prompts, tuned),
        "max_tokens": sampling.max_tokens,
        "samples": [case(index) for index in range(len(prompts))[:SHOWN_ROWS]],
        "worst": [case(index) for index in by_loss[:SHOWN_ROWS]],
    }
    if result.run and result.recipe:
        _record(result, Path(path).name if path else "the held-out data", comparison)
    return comparison


def _read(
    result: Result, path: str | None, prompting: Prompting, limit: int | None
) -> list[Prompt]:
    if path is not None:
        context = context_length(parse_config(result.config)) or NO_LIMIT
        found = data.read_examples(path, result.tokenizer, prompting, context)
    elif result.run:
        found = data.held_out_prompts(data.open_data(result.run.data), result.tokenizer)
    else:
        raise LaunchError("This model lies in no run folder. Name the data with --data PATH.")
    if prompts := list(islice(found, limit)):
        return prompts
    if path is not None:
        raise LaunchError(f"--data {path}: no row has an answer and fits the model's context.")
    raise LaunchError(
        "The run held no rows out. Name other data with --data PATH, or set `data.eval` in the "
        "recipe of the next run."
    )


def _attempts(
    result: Result, name: str, prompts: list[Prompt], sampling: Sampling
) -> list[Attempt]:
    from launcher.inference.generation import Generator  # after the checks: it imports torch

    generator = Generator(result)
    sequences = [sequence for prompt in prompts for sequence in prompt.sequences]
    with counting(f"{name}: losses", len(sequences)) as advance:
        losses = iter(generator.losses(sequences, advance))
    asked = [prompt.ids for prompt in prompts if prompt.reference is not None]
    with counting(f"{name}: answers", len(asked)) as advance:
        answers = iter(list(generator.answers(asked, sampling, advance)))
    attempts = []
    for prompt in prompts:
        loss = sum(islice(losses, len(prompt.sequences)))
        if prompt.reference is None:
            attempts.append(Attempt(loss, None, False))
        else:
            answer = next(answers)
            attempts.append(Attempt(loss, generator.text(answer), answer.finished))
    return attempts


def _scores(prompts: list[Prompt], attempts: list[Attempt]) -> dict[str, Any]:
    loss = sum(attempt.loss for attempt in attempts) / sum(map(_target_count, prompts))
    pairs = [
        (prompt.reference.strip(), attempt.prediction)
        for prompt, attempt in zip(prompts, attempts, strict=True)
        if prompt.reference is not None
    ]
    return {
        "loss": _finite(loss),
        "exact_match": _share([expected == found for expected, found in pairs]),
        "finished": _share([found is not None for _, found in pairs]),
        "labels": label_scores(pairs),
    }


def label_scores(pairs: Sequence[tuple[str, str | None]]) -> dict[str, dict[str, float]] | None:
    """Scores for each expected answer, most frequent first. None unless they are a few labels."""
    expected = Counter(label for label, _ in pairs)
    is_few = 0 < len(expected) <= min(MOST_LABELS, len(pairs) * 2 / 3)
    if not is_few or max(map(len, expected)) > LONGEST_LABEL:
        return None
    predicted = Counter(found for _, found in pairs)
    right = Counter(label for label, found in pairs if label == found)
    return {
        label: {
            "examples": count,
            "precision": right[label] / (predicted[label] or 1),
            "recall": right[label] / count,
            "f1": 2 * right[label] / (count + predicted[label]),
        }
        for label, count in expected.most_common()
    }


def _shared_ends(result: Result, prompts: list[Prompt]) -> tuple[int, int]:
    """How many tokens at each end of the prompts are the system prompt and the template's text."""
    from launcher.inference.prefix import common_prefix

    def up_to_a_break(common: list[int]) -> int:
        texts = (result.tokenizer.backend.decode([token]) for token in common)
        breaks = (end for end, text in enumerate(texts, 1) if not text or text.endswith("\n"))
        return max(breaks, default=0)  # a special token decodes to nothing

    opening = up_to_a_break(common_prefix([prompt.ids for prompt in prompts]))
    return opening, up_to_a_break(common_prefix([prompt.ids[::-1] for prompt in prompts]))


def _record(result: Result, data_name: str, comparison: dict[str, Any]) -> None:
    assert result.run
    run, sample = result.run, []
    about = {"result": result.folder.name, "step": result.steps, "data": data_name}
    with suppress(LaunchError):  # the prepared data may have been deleted
        sample = data.sample_with_mask(run.data)
    try:
        write_whole(run.comparison, json_bytes(about | comparison))
        write_page(run, sample)
    except OSError as error:
        console.print(f"{run.report} was not updated: {error.strerror}.")


def _target_count(prompt: Prompt) -> int:
    return sum(int(sequence.targets.sum()) for sequence in prompt.sequences)


def _share(flags: list[bool]) -> float | None:
    return sum(flags) / len(flags) if flags else None


def _finite(value: float) -> float | None:
    return value if math.isfinite(value) else None  # JSON has no NaN


def _excerpt(text: str | None) -> str | None:
    if text is None or len(text) <= SHOWN_CHARACTERS:
        return text
    return f"{text[: SHOWN_CHARACTERS // 2]} [...] {text[-SHOWN_CHARACTERS // 2 :]}"
