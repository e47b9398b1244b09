"""`launch chat`, `launch generate` and `launch eval`."""

import json
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from launcher.commands.export import Run, Trust
from launcher.commands.run import AsJson
from launcher.errors import LaunchError
from launcher.inference.sampling import Sampling

if TYPE_CHECKING:
    from launcher.data import Prompting
    from launcher.inference.result import Result

NO_SYSTEM_PROMPT = (
    "note: It was trained with a system prompt that this copy lacks. Give it as --system."
)

System = Annotated[str | None, typer.Option(help="A system prompt (default: that of training).")]
Columns = Annotated[
    list[str] | None,
    typer.Option(
        "--column",
        metavar="PART=NAME",
        help="As in data.columns, such as prompt=Message; once for each (default: as trained).",
    ),
]
MaxTokens = Annotated[int, typer.Option(min=1, help="The longest answer.")]
Temperature = Annotated[
    float, typer.Option(min=0, max=10, help="0 always takes the likeliest token.")
]


def chat(
    run: Run,
    prompt: Annotated[str | None, typer.Option(help="Answer this and leave.")] = None,
    system: System = None,
    max_tokens: MaxTokens = 256,
    temperature: Temperature = 0,
    trust_remote_code: Trust = False,
) -> None:
    """Talk to a model through the template that it was trained with."""
    from launcher.inference.result import open_result

    with open_result(run, for_chat=True, trust_remote_code=trust_remote_code) as result:
        from launcher.inference.chat import chat  # after the checks: it imports torch

        chat(result, prompt, _prompting(result, system).system, Sampling(max_tokens, temperature))


def generate(
    run: Run,
    data: Annotated[str, typer.Option(metavar="PATH", help="The rows. They need no answers.")],
    out: Annotated[Path, typer.Option(metavar="FILE.jsonl", help="A new file for the answers.")],
    max_tokens: MaxTokens = 256,
    temperature: Temperature = 0,
    system: System = None,
    columns: Columns = None,
    trust_remote_code: Trust = False,
) -> None:
    """Write an answer for each row of a data file. Run it again to carry on after a stop."""
    from launcher.inference.answer_file import write_answers
    from launcher.inference.result import open_result

    with open_result(run, for_chat=True, trust_remote_code=trust_remote_code) as result:
        prompting = _prompting(result, system, columns)
        write_answers(result, data, prompting, out.expanduser(), Sampling(max_tokens, temperature))


def evaluate(
    run: Run,
    data: Annotated[
        str | None, typer.Option(metavar="PATH", help="Default: the run's held-out rows.")
    ] = None,
    as_json: AsJson = False,
    limit: Annotated[int | None, typer.Option(min=1, help="Use only the first N rows.")] = None,
    max_tokens: Annotated[
        int | None,
        typer.Option(min=1, help="The longest answer (default: the longest expected, plus 32)."),
    ] = None,
    system: System = None,
    columns: Columns = None,
    trust_remote_code: Trust = False,
) -> None:
    """Compare the base with the result: loss, exact match, scores by label and the worst rows."""
    from launcher.inference.evaluation import evaluate
    from launcher.inference.result import open_result
    from launcher.report.comparison import show_comparison

    if data is None and (system is not None or columns):
        raise LaunchError("--system and --column need --data: the held-out rows are tokenized.")
    with open_result(run, for_chat=True, trust_remote_code=trust_remote_code) as result:
        prompting = _prompting(result, system, columns)
        comparison = evaluate(result, data, prompting, limit=limit, max_tokens=max_tokens)
    if as_json:
        typer.echo(json.dumps(comparison, indent=2))
    else:
        show_comparison(comparison)


def _prompting(
    result: "Result", system: str | None, columns: list[str] | None = None
) -> "Prompting":
    """That of training, under --system and --column."""
    trained = result.prompting
    if system is None and result.lacks_system_prompt:
        typer.echo(NO_SYSTEM_PROMPT, err=True)
    if system is not None:
        entries = [entry | {"system": system} for entry in trained.entries]
        trained = replace(trained, system=system, entries=entries)
    if not columns:
        return trained
    if wrong := [column for column in columns if "=" not in column]:
        raise LaunchError(f"--column {wrong[0]}: write it as PART=NAME, such as prompt=Message.")
    mapping = dict(column.split("=", 1) for column in columns)
    return replace(trained, entries=[{"columns": mapping, "system": trained.system}])
