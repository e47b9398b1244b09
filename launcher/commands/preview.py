"""`launch preview`."""

import io
import json
import sys
import tempfile
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from launcher.commands.run import Overrides, RecipePath

if TYPE_CHECKING:
    from launcher.data import Examples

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
    """Show examples as the model sees them. Writes nothing."""
    from launcher.recipe import load_recipe

    settings = load_recipe(recipe, overrides or ())

    from rich.console import Console

    from launcher.data import display
    from launcher.errors import LaunchError
    from launcher.pipeline.sources import read_sources
    from launcher.report.terminal import console

    with tempfile.TemporaryDirectory() as scratch:
        _, dataset = read_sources(settings, Path(scratch) / "data", download_weights=False)
        examples = dataset.eval if held_out else dataset.train
        if examples is None:
            raise LaunchError("--eval: the recipe holds nothing out. Set data.eval.")
        if as_json:
            _print_json(examples)
            out = console
        else:
            if isinstance(sys.stdout, io.TextIOWrapper):  # its locale may lack the data's letters
                sys.stdout.reconfigure(errors="backslashreplace")
            out = Console(markup=False, emoji=False, highlight=False, soft_wrap=True)
            display.show_examples(dataset.folder, examples, count, out)
            display.show_lengths(examples, out)
        display.show_summary(dataset, out)
        if notes:
            display.show_notes(dataset, out)


def _print_json(examples: "Examples") -> None:
    """An example that became several sequences has a line for each, with the same `example`."""
    import numpy as np

    for index in range(len(examples)):
        for sequence in examples.sequences(index):
            line = {
                "example": index,
                "origin": examples.origin(index),
                "input_ids": sequence.ids.tolist(),
                "labels": np.where(sequence.targets, sequence.ids, IGNORED).tolist(),
            }
            print(json.dumps(line))
