"""`launch RECIPE`, `launch plan` and `launch status`."""

import json
import os
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

if TYPE_CHECKING:
    from launcher.pipeline.request import Request

RecipePath = Annotated[Path, typer.Argument(help="A YAML recipe.")]
Overrides = Annotated[
    list[str] | None,
    typer.Argument(metavar="[key=value ...]", help="Dotted overrides, such as train.epochs=2."),
]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON, and nothing else.")]


def run(
    recipe: RecipePath,
    overrides: Overrides = None,
    overwrite: Annotated[
        bool, typer.Option("--overwrite", help="Discard the run in `output` and start again.")
    ] = False,
) -> None:
    """Train, or resume. `launch RECIPE` is short for this."""
    if "LAUNCH_SOCKET" in os.environ:  # a worker, whose launcher has read the recipe already
        from launcher.pipeline.worker import work_for_our_launcher

        work_for_our_launcher()
    request = _request(recipe, overrides, overwrite)

    from launcher.pipeline.launch import launch

    raise typer.Exit(launch(request))


def plan(recipe: RecipePath, overrides: Overrides = None, as_json: AsJson = False) -> None:
    """Show memory, choices and the command or job script. Starts nothing."""
    request = _request(recipe, overrides)

    from launcher.pipeline.dry_run import dry_run

    result = dry_run(request)
    if as_json:
        typer.echo(json.dumps(result.to_json(), indent=2))
    else:
        result.show()


def status(
    run: Annotated[Path, typer.Argument(help="A run folder.")], as_json: AsJson = False
) -> None:
    """Show whether a run is queued, running, stopped, failed or finished."""
    from launcher.pipeline.status import status_of

    found = status_of(run)
    typer.echo(json.dumps(asdict(found), indent=2) if as_json else found.text())


def _request(path: Path, overrides: list[str] | None, overwrite: bool = False) -> "Request":
    from launcher.pipeline.request import Request

    return Request.load(path, overrides or (), overwrite)
