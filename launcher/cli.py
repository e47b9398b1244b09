"""The `launch` command: its subcommands, and the one place where a user's mistake is shown."""

import sys
from difflib import get_close_matches
from pathlib import Path
from typing import Annotated, Any

import typer
from typer.core import TyperGroup

from launcher.commands import colossal, export, inference, init, preflight, preview, run
from launcher.errors import BAD_INPUT, LaunchError
from launcher.imports import exit_quickly_and_quietly, keep_imports_offline, limit_hub_timeouts
from launcher.report.escapes import printable


class RunByDefault(TyperGroup):
    """`launch RECIPE` stands for `launch run RECIPE`."""

    def resolve_command(self, ctx: Any, args: list[str]) -> Any:
        word = args[0]
        mistyped = not Path(word).suffix and get_close_matches(word, self.commands)
        if word not in self.commands and (Path(word).is_file() or not mistyped):
            args = ["run", *args]
        return super().resolve_command(ctx, args)


def _show_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        typer.echo(version("launch-sft"))
        raise typer.Exit


def _overview(
    version: Annotated[
        bool, typer.Option("--version", help="Show the version.", callback=_show_version)
    ] = False,
) -> None:
    """Supervised fine-tuning from one recipe.

    \b
      launch init                       write a starter recipe and sample data here
      launch RECIPE [key=value ...]     train; run it again to resume
    """


app = typer.Typer(
    cls=RunByDefault,
    callback=_overview,
    no_args_is_help=True,
    rich_markup_mode=None,  # drawing help with rich would double the time that it takes
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
for command in (
    *(run.run, init.init, preflight.check, preflight.repair, preview.preview),
    *(run.plan, run.status, inference.chat, inference.generate, export.export),
):
    # `--train.epochs 2` goes on to the recipe's loader, which says how to write an override.
    lenient = command in (run.run, run.plan)
    app.command(context_settings={"ignore_unknown_options": lenient})(command)
app.command("eval")(inference.evaluate)
app.command(
    hidden=True,
    add_help_option=False,
    context_settings={"allow_extra_args": True, "ignore_unknown_options": True},
)(colossal.train_sft)


def main(arguments: list[str] | None = None) -> None:
    exit_quickly_and_quietly()
    keep_imports_offline()
    limit_hub_timeouts()
    try:
        app(arguments, prog_name="launch")
    except LaunchError as error:
        print(f"error: {printable(str(error))}", file=sys.stderr)
        sys.exit(BAD_INPUT)
