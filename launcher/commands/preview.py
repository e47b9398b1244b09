"""`launch preview`."""

import io
import json
import sys
import tempfile
from collections.abc import Iterable
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from launcher.commands.run import Overrides, RecipePath

if TYPE_CHECKING:
    from launcher.data import Sequence

LARGE = 2**20  # bytes of data
IGNORED = -100  # the label of a token that is not trained, as PyTorch has it


def preview(
    recipe: RecipePath,
    overrides: Overrides = None,
    count: Annotated[int, typer.Option("--count", "-n", min=0, help="Examples to show.")] = 3,
    held_out: Annotated[bool, typer.Option("--eval", help="Show the evaluation data.")] = False,
    notes: Annotated[
        bool, typer.Option("--notes", help="List every skipped, shortened or duplicate row.")
    ] = False,
    as_json: Annotated[
        bool, typer.Option("--json", help="Print every example's ids and labels, a line each.")
    ] = False,
) -> None:
    """Show examples as the model sees them. The run folder is left alone."""
    from launcher.recipe import load_recipe

    settings = load_recipe(recipe, overrides or ())

    from launcher.data import display, local_files
    from launcher.data.prepare import first_examples, length_limit
    from launcher.data.steps import Steps
    from launcher.errors import LaunchError
    from launcher.pipeline.sources import check_model, tokenize
    from launcher.report.terminal import console, stdout

    if held_out and not settings.data.eval:
        raise LaunchError("--eval: the recipe holds nothing out. Set data.eval.")
    if isinstance(sys.stdout, io.TextIOWrapper):  # its locale may lack the data's letters
        sys.stdout.reconfigure(errors="backslashreplace")
    out = console if as_json else stdout
    diagnosis = check_model(settings, avoid_torch=True)
    decoder = diagnosis.tokenizer.backend

    # Which rows are held out is known only at the end, and with large data that is too late.
    size = sum(file.stat().st_size for file in local_files(settings.data)["data.path"])
    early = not (as_json or held_out or 0 < size < LARGE)
    if early:
        limit = length_limit(settings.data, diagnosis.context_length)
        kwargs = settings.tokenizer.chat_template_kwargs
        first = first_examples(settings.data, diagnosis.tokenizer, limit, kwargs)
        display.show_examples(decoder, islice(first, count), out)
        sys.stdout.flush()
        console.print("\nThese are the first rows. The rest is tokenized now, for the launch too.")

    with tempfile.TemporaryDirectory() as scratch:
        dataset = tokenize(settings, diagnosis, Path(scratch) / "data")
        examples = dataset.eval if held_out and dataset.eval else dataset.train
        epoch = Steps(examples, settings.train, shuffle=False).epoch(0)
        listed = ((examples.origin(index), examples.sequences(index)) for index in epoch)
        if as_json:
            _print_json(listed)
        else:
            if not early:
                display.show_examples(decoder, islice(listed, count), out)
            display.show_lengths(examples, out)
        display.show_summary(dataset, out)
        if notes:
            display.show_notes(dataset, out)


def _print_json(examples: Iterable[tuple[str, list["Sequence"]]]) -> None:
    """An example that became several sequences has a line for each, with the same `example`."""
    import numpy as np

    for number, (origin, sequences) in enumerate(examples):
        for sequence in sequences:
            line = {
                "example": number,
                "origin": origin,
                "input_ids": sequence.ids.tolist(),
                "labels": np.where(sequence.targets, sequence.ids, IGNORED).tolist(),
            }
            print(json.dumps(line))
