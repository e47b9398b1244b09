"""Turn markers, and keeping those that are typed inside a message as text.

A typed marker gets `BREAK` after its first character. Neither the template nor the tokenizer
then knows it for a marker, and `LiteralTokenizer` removes the break as it encodes.
"""

import json
import re
from collections.abc import Iterable
from typing import Any

import tokenizers

from launcher.tokenizer import Tokenizer
from launcher.tokenizer.byte_level import merges_of

BREAK = "\ufdd0\ufdd1"  # noncharacters, which Unicode reserves for a program's own use
ESCAPED_BREAK = json.dumps(BREAK).strip('"')  # as a template's ASCII-only JSON would print it
_REASONING_TAG = re.compile("think|thought|reason", re.IGNORECASE)


def any_of(texts: Iterable[str]) -> str:
    """A pattern for the longest of these texts that matches."""
    return "|".join(map(re.escape, sorted(texts, key=len, reverse=True))) or "(?!)"


def find_markers(tokenizer: Tokenizer, rendered: str) -> set[str]:
    """BOS, EOS and the like, and the tokens that frame turns in a `rendered` plain conversation."""
    source = "".join(tokenizer.chat_templates.values())
    named = set(tokenizer.named_tokens.values())
    markers = set()
    for token in tokenizer.backend.get_added_tokens_decoder().values():
        text = token.content
        frames_turns = text in rendered and (token.special or text[0] in "<[")
        printed = frames_turns or (token.special and text in source)
        if len(text.strip()) > 1 and (text in named or (printed and not is_reasoning_tag(text))):
            markers.add(text)
    return markers


def is_reasoning_tag(text: str) -> bool:
    return bool(_REASONING_TAG.search(text))


class LiteralTokenizer:
    """The same tokenizer, but one that spells out a marker with a break in it."""

    def __init__(self, tokenizer: Tokenizer, markers: set[str]):
        spec = json.loads(tokenizer.files["tokenizer.json"])
        unbreak = {"type": "Replace", "pattern": {"String": BREAK}, "content": ""}
        steps = [unbreak, *filter(None, [spec.get("normalizer")])]
        spec["normalizer"] = {"type": "Sequence", "normalizers": steps}
        for token in spec["added_tokens"]:
            if token["content"] in markers:
                token["normalized"] = False  # so that it is matched while the break is there
        _hide_from_model(spec, markers)
        self.backend = tokenizers.Tokenizer.from_str(json.dumps(spec))
        # The library numbers added tokens anew when the model does not know them.
        self._true_ids = {
            self.backend.token_to_id(token.content): index
            for index, token in tokenizer.backend.get_added_tokens_decoder().items()
        }

    def true_ids(self, ids: list[int]) -> list[int]:
        return [self._true_ids.get(index, index) for index in ids]


def _hide_from_model(spec: dict[str, Any], markers: set[str]) -> None:
    """A unigram or BPE model can itself put a marker together from its characters."""

    def hidden(piece: str) -> str:
        return BREAK + piece if piece in markers else piece

    model = spec["model"]
    if isinstance(model["vocab"], list):
        model["vocab"] = [[hidden(piece), score] for piece, score in model["vocab"]]
        return
    model["vocab"] = {hidden(piece): index for piece, index in model["vocab"].items()}
    if model.get("unk_token"):
        model["unk_token"] = hidden(model["unk_token"])
    model["merges"] = [m for m in merges_of(spec) if markers.isdisjoint([*m, "".join(m)])]
