"""The contents of a tokenizer.json as plain values, which can be edited before it is built."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import tokenizers

from launcher.model.reading import Json

MATCHING_FLAGS = ("single_word", "lstrip", "rstrip", "normalized")


def new_spec(model: Json) -> Json:
    parts = ("truncation", "padding", "normalizer", "pre_tokenizer", "post_processor", "decoder")
    return {"version": "1.0", "added_tokens": [], **dict.fromkeys(parts), "model": model}


def added_token(text: str, id_: int, special: bool = True) -> Json:
    return {"id": id_, "content": text, **dict.fromkeys(MATCHING_FLAGS, False), "special": special}


class TokenizerError(ValueError):
    """The tokenizers library could not build a tokenizer, or encode with it."""


@contextmanager
def library_errors() -> Iterator[None]:
    """Raise TokenizerError for what `tokenizers` raises: a bare Exception, or a Rust panic."""
    standard_error = os.dup(2)
    try:
        with Path(os.devnull).open("wb") as nowhere:
            os.dup2(nowhere.fileno(), 2)  # a panic prints its own backtrace
        yield
    except BaseException as error:
        if type(error) is Exception or type(error).__name__ == "PanicException":
            raise TokenizerError(str(error)) from error
        raise
    finally:
        os.dup2(standard_error, 2)
        os.close(standard_error)


def build(spec: Json) -> tokenizers.Tokenizer:
    with library_errors():
        return tokenizers.Tokenizer.from_str(json.dumps(spec))


def model_vocabulary(spec: Json) -> dict[str, int]:
    """The ids of the model's own tokens, without those that are only added."""
    vocab = spec["model"]["vocab"]
    if isinstance(vocab, dict):
        return vocab
    return {text: id_ for id_, (text, _) in enumerate(vocab)}


def vocabulary(spec: Json) -> dict[str, int]:
    added = {token["content"]: token["id"] for token in spec["added_tokens"]}
    return added | model_vocabulary(spec)


def steps(part: Json | None) -> list[Json]:
    """The steps of a normalizer, pre-tokenizer, processor or decoder, with sequences flattened."""
    if not part:
        return []
    if part.get("type") != "Sequence":
        return [part]
    nested = next((value for value in part.values() if isinstance(value, list)), [])
    return [step for item in nested for step in steps(item)]


def is_byte_level(spec: Json) -> bool:
    parts = steps(spec.get("pre_tokenizer")) + steps(spec.get("decoder"))
    return "merges" in spec["model"] and any(step.get("type") == "ByteLevel" for step in parts)


def set_wrapping(spec: Json, before: list[str], after: list[str]) -> None:
    """Make plain encoding put exactly these tokens around a text."""

    def wrapped(name: str, type_id: int) -> list[Json]:
        start, end = (
            [{"SpecialToken": {"id": text, "type_id": type_id}} for text in side]
            for side in (before, after)
        )
        return [*start, {"Sequence": {"id": name, "type_id": type_id}}, *end]

    ids = vocabulary(spec)
    template = {
        "type": "TemplateProcessing",
        "single": wrapped("A", 0),
        "pair": wrapped("A", 0) + wrapped("B", 1),
        "special_tokens": {
            text: {"id": text, "ids": [ids[text]], "tokens": [text]} for text in before + after
        },
    }
    kept = [step for step in steps(spec.get("post_processor")) if step.get("type") == "ByteLevel"]
    sequence = {"type": "Sequence", "processors": [*kept, template]}
    spec["post_processor"] = sequence if kept else template
