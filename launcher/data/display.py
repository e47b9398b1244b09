"""Showing prepared data to people."""

import json
import time
from collections.abc import Iterable, Iterator
from itertools import pairwise
from pathlib import Path

import numpy as np
import tokenizers
from rich.console import Console
from rich.progress import Progress
from rich.text import Text

from launcher.data.cache import NOTES, TOKENIZER, Dataset, Examples, Sequence, open_data
from launcher.data.formats.rows import DataFile
from launcher.data.steps import taken
from launcher.report.terminal import console

SKIPPED = ("empty", "switched off", "too long", "in the evaluation data")
KEPT = {
    "duplicate": "duplicate, kept",
    "shortened": "shortened by whole turns",
    "in parts": "cut into parts, being longer than the limit",
    "unused turn": "with a turn that is not trained",
    "typed marker": "with a marker typed as text",
}
LOG_SECONDS = 30
PREFIX_SAMPLE = 2000  # examples


def counting[Item](items: Iterator[Item], title: str, files: list[DataFile]) -> Iterator[Item]:
    """Pass rows through, with a progress bar on a terminal and now and then a line in a log."""
    total = sum(file.path.stat().st_size for file in files)
    with Progress(console=console, transient=True, disable=not console.is_terminal) as progress:
        task = progress.add_task(title, total=total)
        due = time.monotonic() + (0 if console.is_terminal else LOG_SECONDS)
        for count, item in enumerate(items, start=1):
            yield item
            if count % 256 or time.monotonic() < due:
                continue
            done = sum(file.bytes_read for file in files)
            progress.update(task, completed=done, description=f"{title}: {count:,} rows")
            if not console.is_terminal:
                console.print(f"{title}: {count:,} rows, {done / total:.0%}")
            due = time.monotonic() + (0.1 if console.is_terminal else LOG_SECONDS)


def show_summary(dataset: Dataset, out: Console = console) -> None:
    summary, train = dataset.summary, dataset.train
    tokens = int(train.token_counts.sum())
    held_out = f", {len(dataset.eval):,} held out" if dataset.eval else ""
    out.print(
        f"Data: {_counted(len(train), 'example')}{held_out}; {tokens:,} tokens, of which "
        f"{summary['target_tokens']:,} are targets; longest {train.longest_sequence:,}, "
        f"limit {summary['max_length']:,}"
    )
    if any(weight != 1 for _, weight in train.mixture):
        shares = [
            f"{taken(count, weight):,} (weight {weight:g})" for count, weight in train.mixture
        ]
        out.print(f"  An epoch takes {' + '.join(shares)} examples")
    if dataset.template_kwargs:
        out.print(f"  Template mode: {json.dumps(dataset.template_kwargs, ensure_ascii=False)}")
    for lines in (
        [_file_line(file) for file in summary["files"]],
        [f"left out {line}" for line in summary["left_out"]],
    ):
        more = [f"and {len(lines) - 8:,} more"] * (len(lines) > 8)
        for line in lines[:8] + more:
            out.print(f"  {line}")
    for kind, (count, first) in summary["notes"].items():
        outcome = KEPT.get(kind, f"skipped, {kind}")
        out.print(f"  {count:,} {outcome} (first: {first})", style="yellow")
    if summary["notes"]:
        out.print(f"  Each is listed in a run's data/{NOTES}, and by `launch preview --notes`.")


def show_notes(dataset: Dataset, out: Console) -> None:
    with (dataset.folder / NOTES).open(encoding="utf-8") as lines:
        for line in lines:
            out.out(line, end="")


def _counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def _file_line(file: dict) -> str:
    columns = ", ".join(
        part if part == column else f"{column} as {part}"
        for part, column in file["columns"].items()
    )
    ignored = f"; ignored {', '.join(file['ignored'])}" if file["ignored"] else ""
    return f"{file['name']}: {_counted(file['rows'], 'row')}" + (
        f"; read {columns}{ignored}" if columns else ""
    )


def sample_with_mask(folder: Path) -> list[tuple[str, bool]]:
    """The first example, as runs of text that are or are not targets."""
    sequence = open_data(folder).train.sequences(0)[-1]  # first, since it explains missing data
    runs = _runs(sequence, tokenizers.Tokenizer.from_file(str(folder / TOKENIZER)), set())
    return [(text, is_target) for text, is_target, _ in runs]


def show_examples(
    decoder: tokenizers.Tokenizer, examples: Iterable[tuple[str, list[Sequence]]], out: Console
) -> None:
    """Without colour, as in a pipe, brackets stand around the targets."""
    added = decoder.get_added_tokens_decoder().items()
    special = {index for index, token in added if token.content.strip()}
    opening, closing = ("", "") if out.color_system and not out.no_color else ("⟦", "⟧")
    key = (f"{opening}target{closing}", "green"), "  ", ("context", "dim"), "  "
    out.print(Text.assemble(*key, ("special token", "reverse") if not opening else ""))
    for origin, sequences in examples:
        for number, sequence in enumerate(sequences, start=1):
            part = f", sequence {number} of {len(sequences)}" if len(sequences) > 1 else ""
            counts = f"{len(sequence.ids):,} tokens, {sequence.targets.sum():,} targets"
            out.print(f"\n── {origin}{part}: {counts}", style="bold")
            shown, inside = Text(), False
            for text, is_target, is_special in _runs(sequence, decoder, special):
                shown.append((opening if is_target else closing) * (is_target != inside))
                style = ("green" if is_target else "dim") + " reverse" * is_special
                shown.append(text, style)
                inside = is_target
            out.print(shown.append(closing * inside))


def show_lengths(examples: Examples, out: Console) -> None:
    lengths = examples.token_counts
    width = -(-int(lengths.max() - lengths.min() + 1) // 10)
    counts = np.bincount((lengths - lengths.min()) // width)
    out.print("\nTokens per example")
    for number, count in enumerate(counts):
        low = int(lengths.min()) + number * width
        bar = "█" * -(-40 * int(count) // int(counts.max()))
        out.print(f"  {low:>7,} to {low + width - 1:<7,} {count:>9,} {bar}")
    out.print(f"Tokens in common prefixes: {common_prefix_share(examples):.1%}")


def common_prefix_share(examples: Examples) -> float:
    """The share of tokens that repeat the start of another sequence, in an even sample."""
    chosen = range(0, len(examples), -(-len(examples) // PREFIX_SAMPLE))
    sequences = [sequence.ids for index in chosen for sequence in examples.sequences(index)]
    sequences.sort(key=np.ndarray.tobytes)
    shared = 0
    for one, other in pairwise(sequences):
        same = one[: len(other)] == other[: len(one)]
        shared += len(same) if same.all() else int(same.argmin())
    return shared / sum(map(len, sequences))


def _runs(
    sequence: Sequence, decoder: tokenizers.Tokenizer, special: set[int]
) -> Iterator[tuple[str, bool, bool]]:
    """Stretches of text, each with whether it is a target and whether it is special."""
    ids = sequence.ids.tolist()
    kinds = [
        (bool(target), index in special)
        for index, target in zip(ids, sequence.targets, strict=True)
    ]
    cuts = [0, *(at for at in range(1, len(ids)) if kinds[at] != kinds[at - 1]), len(ids)]
    previous = 0
    for start, end in pairwise(cuts):
        # Decoded alone, a stretch would lose its leading space as a dummy prefix.
        before = decoder.decode(ids[previous:start], skip_special_tokens=False)
        text = decoder.decode(ids[previous:end], skip_special_tokens=False)
        yield text[len(before) :], *kinds[start]
        previous = start
