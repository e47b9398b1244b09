"""`launch check` and `launch repair`."""

import json
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from launcher.errors import BAD_INPUT

if TYPE_CHECKING:
    from launcher.preflight import Diagnosis

Model = Annotated[str, typer.Argument(metavar="MODEL", help="A folder or a Hub id.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print the verdict and findings as JSON.")]
STATUSES = {"healthy": 0, "repair": 1, "refuse": BAD_INPUT}


def check(
    model: Model,
    as_json: AsJson = False,
    weights: Annotated[
        bool, typer.Option(help="Require the weights, downloading if need be.")
    ] = True,
) -> None:
    """Diagnose a model. Exits 0 if healthy, 1 if repairable, 2 if refused."""
    from launcher.preflight import inspect

    diagnosis = inspect(model, download_weights=weights, must_train=True, avoid_torch=True)
    _report(diagnosis, as_json)
    if diagnosis.verdict == "repair" and not as_json:
        typer.echo("`launch repair` writes a sound copy, and so does every run.", err=True)
    raise typer.Exit(STATUSES[diagnosis.verdict])


def repair(
    model: Model,
    out: Annotated[Path, typer.Option(metavar="DIR", help="A new or empty folder.")],
    as_json: AsJson = False,
    link_weights: Annotated[
        bool,
        typer.Option("--link-weights", help="Hard-link a local model's weights, to save space."),
    ] = False,
) -> None:
    """Write a sound copy of a model, and check it with stock transformers."""
    from launcher.preflight import Diagnosis, inspect, write_repaired
    from launcher.preflight.findings import Refused
    from launcher.report.terminal import console

    diagnosis = inspect(model, avoid_torch=True)
    if diagnosis.verdict != "refuse":
        try:
            diagnosis = write_repaired(diagnosis, out, link_weights=link_weights)
        except Refused as refusal:
            diagnosis = Diagnosis(model, (*diagnosis.findings, refusal.finding))
    _report(diagnosis, as_json)
    if diagnosis.verdict == "refuse":
        raise typer.Exit(BAD_INPUT)
    if not as_json:
        console.print(f"Wrote {out}, and checked it with stock transformers.")


def _report(diagnosis: "Diagnosis", as_json: bool) -> None:
    if as_json:
        typer.echo(json.dumps(diagnosis.to_json(), indent=2))
    else:
        from launcher.preflight import show

        show(diagnosis)
