"""`launch RECIPE`, `launch plan` and `launch status`."""

import json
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
OVERWRITE_HELP = "Discard the run in `output`, unless it is this very recipe's and unfinished."


def run(
    recipe: RecipePath,
    overrides: Overrides = None,
    overwrite: Annotated[bool, typer.Option("--overwrite", help=OVERWRITE_HELP)] = False,
) -> None:
    """Train, resume, or train on with a higher train.epochs. `launch RECIPE` is short for this."""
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
    """Show whether a run is queued, running, stopped, failed or finished, and its losses."""
    from launcher.pipeline.status import status_of

    found = status_of(run)
    typer.echo(json.dumps(asdict(found), indent=2) if as_json else found.text())


def _request(path: Path, overrides: list[str] | None, overwrite: bool = False) -> "Request":
    from launcher.pipeline.request import Request

    return Request.load(path, overrides or (), overwrite)
