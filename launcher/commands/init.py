"""`launch init`."""

from pathlib import Path
from typing import Annotated

import typer

from launcher.errors import LaunchError


def init(
    source: Annotated[
        Path | None,
        typer.Option("--from", help="An Axolotl, LLaMA-Factory or TRL SFT config to carry over."),
    ] = None,
    out: Annotated[Path, typer.Option(help="The recipe to write.")] = Path("recipe.yaml"),
) -> None:
    """Write a starter recipe and sample data here, or convert another tool's config."""
    import shlex
    from importlib.resources import files

    from launcher.recipe.migrate import convert
    from launcher.recipe.reference import SCHEMA_NAME, json_schema

    contents = {out.with_name(SCHEMA_NAME): json_schema()} if out.name else {}
    if source:
        conversion = convert(source, out)
        contents |= conversion.files
        contents[out] = (
            f"# yaml-language-server: $schema={SCHEMA_NAME}\n{conversion.text()}".encode()
        )
    else:
        contents[Path("sample.jsonl")] = (
            files("launcher") / "samples/quickstart.jsonl"
        ).read_bytes()
        contents[out] = (files("launcher") / "samples/starter.yaml").read_bytes()
    _write_new(contents, keep=out.parent / SCHEMA_NAME)
    if source:
        typer.echo("\n".join(conversion.report()))
    name = shlex.quote(str(out))
    typer.echo(f"Wrote {', '.join(map(str, reversed(contents)))}. Next:")
    typer.echo(f"  launch preview {name}\n  launch plan {name}\n  launch {name}")


def _write_new(contents: dict[Path, bytes], keep: Path) -> None:
    """Write all or nothing, and replace no file. Only `keep` may be there with other content."""
    try:
        for path, content in contents.items():
            if path.exists() and path != keep and path.read_bytes() != content:
                raise LaunchError(
                    f"{path}: exists already, and nothing was written. Move it away, work in "
                    "another folder, or name another recipe with --out."
                )
        for path, content in contents.items():
            if not path.exists():
                path.parent.mkdir(parents=True, exist_ok=True)
                path.write_bytes(content)
    except OSError as error:
        raise LaunchError(f"{error.filename}: cannot be written: {error.strerror}.") from error
