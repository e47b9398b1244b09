"""Talking to a model through the template that it was trained with."""

import math
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import psutil
import torch
from tokenizers.decoders import DecodeStream
from transformers import GenerationConfig

from launcher.data import encode_prompt
from launcher.errors import LaunchError
from launcher.inference.loading import load_model
from launcher.inference.result import Result
from launcher.model.headers import list_tensors
from launcher.model.weights import DTYPES
from launcher.report.terminal import console, printable


@dataclass(frozen=True)
class Sampling:
    max_tokens: int
    temperature: float  # 0 is greedy


def chat(result: Result, prompt: str | None, system: str | None, sampling: Sampling) -> None:
    """Answer `prompt`, or else each line of standard input as one conversation."""
    system = result.system if system is None else system
    opening = [{"role": "system", "content": system}] if system else []
    if result.tokenizer.chat_template is None:
        raise LaunchError(
            f"{result.adapter or result.folder}: has no chat template. "
            "Save the one that it was trained with there, as chat_template.jinja."
        )
    model = _load(result)
    turns: list[dict[str, str]] = []
    for question in [prompt] if prompt is not None else _questions():
        if question == "/new" and prompt is None:
            turns = []
            continue
        turns.append({"role": "user", "content": question})
        context = getattr(model.config, "max_position_embeddings", None) or sys.maxsize
        while len(ids := encode_prompt(result.tokenizer, opening + turns)) >= context:
            if len(turns) == 1:
                raise LaunchError(
                    f"The prompt has {len(ids):,} tokens, and the model's context is {context:,}. "
                    "Shorten it."
                )
            del turns[:2]
            console.print("(the context is full, so the oldest exchange is forgotten)")
        answer = _answer(model, result, ids, sampling, context - len(ids))
        turns.append({"role": "assistant", "content": answer})


def _load(result: Result) -> Any:
    if torch.cuda.is_available():
        fast = "bf16" if torch.cuda.is_bf16_supported(including_emulation=False) else "fp16"
        dtype = DTYPES[result.provenance.precision or fast]
        model = load_model(result, dtype, "auto", in_4bit=result.is_qlora)
    else:
        # Most CPUs are far slower in bf16, so it is only for a model that does not fit otherwise.
        weights = sum(math.prod(tensor.shape) for tensor in list_tensors(result.base).values())
        fits = 4 * weights < 0.8 * psutil.virtual_memory().available
        model = load_model(result, DTYPES["fp32" if fits else "bf16"], "cpu", in_4bit=False)
    # The folder's penalties and sampling would fill in for whatever is not passed to generate().
    inner = model.get_base_model() if result.adapter else model
    inner.generation_config = GenerationConfig()
    return model.eval()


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


def _answer(model: Any, result: Result, ids: list[int], sampling: Sampling, room: int) -> str:
    printer = _Printer(result, ids)
    options: dict[str, Any] = {"do_sample": sampling.temperature > 0}
    if sampling.temperature:
        options["temperature"] = sampling.temperature
    inputs = torch.tensor([ids], device=model.device)
    limit = "--max-tokens" if sampling.max_tokens <= room else "the end of the context"
    try:
        model.generate(
            input_ids=inputs,
            attention_mask=torch.ones_like(inputs),
            max_new_tokens=min(sampling.max_tokens, room),
            eos_token_id=result.stop_ids or None,
            pad_token_id=next(iter(result.stop_ids), 0),
            streamer=printer,
            **options,
        )
    except KeyboardInterrupt:
        limit = "Ctrl-C"
    print(flush=True)
    if printer.stopped:
        console.print(f"(stopped by itself after {printer.count} tokens)")
    else:
        console.print(f"(did not stop by itself: cut off by {limit} after {printer.count} tokens)")
    return printer.text


class _Printer:
    """transformers' streamer protocol. It prints each token as soon as it completes a character."""

    def __init__(self, result: Result, prompt_ids: list[int]) -> None:
        self._source = result
        # Primed with the prompt, so that the answer's first space is decoded as in its context.
        self._decoder = DecodeStream(prompt_ids[-8:], skip_special_tokens=False)
        self.text, self.count, self.stopped = "", 0, False

    def put(self, ids: torch.Tensor) -> None:
        if ids.ndim == 2:  # the prompt
            return
        self.count += 1
        self.stopped = (token := int(ids)) in self._source.stop_ids
        if not self.stopped:
            piece = self._decoder.step(self._source.tokenizer.backend, token) or ""
            self.text += piece
            print(printable(piece) if sys.stdout.isatty() else piece, end="", flush=True)

    def end(self) -> None:
        pass
