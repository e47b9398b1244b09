"""`launch export`."""

from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

Run = Annotated[
    str,
    typer.Argument(
        metavar="RUN", help="A run, RUN/best, a checkpoint, an adapter, a model folder or Hub id."
    ),
]
Trust = Annotated[
    bool, typer.Option("--trust-remote-code", help="Allow the model folder's own code to run.")
]


class Format(StrEnum):
    adapter = "adapter"
    merged = "merged"
    gguf = "gguf"
    megatron = "megatron"


def export(
    run: Run,
    kind: Annotated[Format, typer.Option("--format", case_sensitive=False, help="What to write.")],
    out: Annotated[Path, typer.Option(help="A new folder or, for gguf, a new .gguf file.")],
    dtype: Annotated[
        str | None,
        typer.Option(
            help="merged: f32, bf16 or f16 (default: as trained). "
            "gguf: f16 (default), bf16, q8_0 or f32."
        ),
    ] = None,
    tensor_parallel: Annotated[
        int,
        typer.Option(min=1, help="megatron: the tensor-parallel size to pad the vocabulary for."),
    ] = 1,
    trust_remote_code: Trust = False,
) -> None:
    """Write a portable adapter, a merged model, a GGUF file or Megatron's tokenizer files."""
    from launcher.export.formats import export_model
    from launcher.report.terminal import console, printable

    exported = export_model(
        run,
        kind,
        out,
        dtype=dtype,
        tensor_parallel=tensor_parallel,
        trust_remote_code=trust_remote_code,
    )
    for note in exported.notes:
        console.print(f"note: {note}")
    console.print(f"Wrote {' and '.join(map(str, exported.paths))}: {exported.proof}.")
    if exported.usage:
        print(printable(exported.usage))
