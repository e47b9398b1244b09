"""Talking to a model through the template that it was trained with."""

import sys
from collections.abc import Iterator

from tokenizers.decoders import DecodeStream

from launcher.data import encode_prompt
from launcher.errors import LaunchError
from launcher.inference.generation import Generator
from launcher.inference.result import Result
from launcher.inference.sampling import Sampling
from launcher.report.terminal import console, printable


def chat(result: Result, prompt: str | None, system: str | None, sampling: Sampling) -> None:
    """Answer `prompt`, or else each line of standard input as one conversation."""
    opening = [{"role": "system", "content": system}] if system else []
    generator = Generator(result)
    turns: list[dict[str, str]] = []
    for question in [prompt] if prompt is not None else _questions():
        if question == "/new" and prompt is None:
            turns = []
            continue
        turns.append({"role": "user", "content": question})
        while len(ids := encode_prompt(result.tokenizer, opening + turns)) >= generator.context:
            if len(turns) == 1:
                raise LaunchError(
                    f"The prompt has {len(ids):,} tokens, and the model's context is "
                    f"{generator.context:,}. Shorten it."
                )
            del turns[:2]
            console.print("(the context is full, so the oldest exchange is forgotten)")
        turns.append({"role": "assistant", "content": _answer(generator, result, ids, sampling)})


def _questions() -> Iterator[str]:
    is_terminal = sys.stdin.isatty()
    if is_terminal:
        import readline  # noqa: F401  Gives input() line editing and history.

        console.print("/new starts again, Ctrl-C cuts an answer short, Ctrl-D leaves.")
    while True:
        try:
            line = input("> " if is_terminal and sys.stdout.isatty() else "").strip()
        except (EOFError, KeyboardInterrupt):
            return
        if line:
            yield line


def _answer(generator: Generator, result: Result, ids: list[int], sampling: Sampling) -> str:
    """Print each token as soon as it completes a character, and return the whole text."""
    # Primed with the prompt, so that the answer's first space is decoded as in its context.
    decoder = DecodeStream(ids[-8:], skip_special_tokens=False)
    pieces: list[str] = []

    def show(token: int) -> None:
        pieces.append(decoder.step(result.tokenizer.backend, token) or "")
        print(printable(pieces[-1]) if sys.stdout.isatty() else pieces[-1], end="", flush=True)

    answer = generator.begin(ids, sampling)
    cause = "--max-tokens" if answer.limit == sampling.max_tokens else "the end of the context"
    try:
        generator.extend([answer], sampling, on_token=show)
    except KeyboardInterrupt:
        cause = "Ctrl-C"
    print(flush=True)
    if answer.finished:
        console.print(f"(stopped by itself after {len(pieces) + 1} tokens)")
    else:
        console.print(f"(did not stop by itself: cut off by {cause} after {len(pieces)} tokens)")
    return "".join(pieces)
