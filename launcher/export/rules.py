"""What kind of tokenizer a tokenizer.json describes, in the terms that other programs use."""

import json
import random
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from launcher.tokenizer import Tokenizer
from launcher.tokenizer.byte_level import LEAD, LOWER, SPACES, SPLIT_RULES, UPPER, Merges, merges_of
from launcher.tokenizer.probes import PROBES
from launcher.tokenizer.spec import is_byte_level, steps
from launcher.tokenizer.spm import SentencePieceModel

_BYTES = frozenset(f"<0x{byte:02X}>" for byte in range(256))
_DIGIT = r"\p{N}"
_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_QWEN2, _LLAMA3 = str(SPLIT_RULES["qwen"]), str(SPLIT_RULES["cl100k"])
_QWEN35 = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?[\p{L}\p{M}]+"
    rf"|\p{{N}}| ?[^\s\p{{L}}\p{{M}}\p{{N}}]+[\r\n]*|{SPACES}"
)
_TEKKEN = (
    rf"{LEAD}{UPPER}*{LOWER}+|{LEAD}{UPPER}+{LOWER}*"
    rf"|\p{{N}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{SPACES}"
)
_DEEPSEEK_CODER = (
    "[\r\n]",
    r"\s?\p{L}+",
    r"\s?\p{P}+",
    "[\u4e00-\u9fa5\u0800-\u4e00\uac00-\ud7ff]+",
    _DIGIT,
)

# llama.cpp's names for the ways to split text before merging. Each fixes the patterns, and
# whether a word that is in the vocabulary skips the merges.
PRE_TOKENIZERS: dict[str, tuple[tuple[str, ...], bool]] = {
    "gpt-2": ((_GPT2,), False),
    "smollm": ((_DIGIT, _GPT2), False),
    "qwen2": ((_QWEN2,), False),
    "qwen35": ((_QWEN35,), False),
    "gpt-4o": ((str(SPLIT_RULES["o200k"]),), False),
    "llama-bpe": ((_LLAMA3,), True),
    "dbrx": ((_LLAMA3,), False),
    "tekken": ((_TEKKEN,), True),
    "deepseek-coder": (_DEEPSEEK_CODER, False),
}


@dataclass(frozen=True)
class Rules:
    tokenizer: Tokenizer

    @cached_property
    def spec(self) -> dict[str, Any]:
        return json.loads(self.tokenizer.files["tokenizer.json"])

    @cached_property
    def tokens(self) -> dict[int, str]:
        return {index: text for text, index in self.tokenizer.backend.get_vocab().items()}

    @cached_property
    def merges(self) -> Merges:
        return merges_of(self.spec)

    @property
    def is_byte_level(self) -> bool:
        return self._is_plain_bpe and is_byte_level(self.spec)

    @property
    def is_sentencepiece_bpe(self) -> bool:
        """A BPE over characters, which spells unknown ones as bytes."""
        has_bytes = _BYTES.issubset(self.tokens.values())
        return self._is_plain_bpe and bool(self.spec["model"].get("byte_fallback")) and has_bytes

    @property
    def _is_plain_bpe(self) -> bool:
        model = self.spec["model"]
        affixes = model.get("continuing_subword_prefix") or model.get("end_of_word_suffix")
        return "merges" in model and not affixes

    @property
    def strips_after_tokens(self) -> bool:
        return any(token.get("rstrip") for token in self.spec["added_tokens"])

    @property
    def normalizers(self) -> set[str]:
        return {step["type"] for step in steps(self.spec.get("normalizer"))}

    @property
    def pre_tokenizer_name(self) -> str | None:
        """llama.cpp's name for a byte-level tokenizer's rules, if it has one that we know."""
        patterns = []
        for step in steps(self.spec.get("pre_tokenizer")):
            match step:
                case {"type": "ByteLevel", "add_prefix_space": False}:
                    patterns += [_GPT2] if step.get("use_regex", True) else []
                case {"type": "Digits", "individual_digits": True}:
                    patterns.append(_DIGIT)
                case {"type": "Split", "behavior": "Isolated", "pattern": {"Regex": pattern}}:
                    patterns.append(pattern)
                case {"behavior": "Removed", "invert": True, "pattern": {"Regex": pattern}}:
                    patterns.append(pattern)  # the same split, since the patterns match all text
                case _:
                    return None
        rules = (tuple(patterns), bool(self.spec["model"].get("ignore_merges")))
        return next((name for name, known in PRE_TOKENIZERS.items() if known == rules), None)

    @cached_property
    def sentencepiece(self) -> SentencePieceModel | None:
        content = self.tokenizer.files.get("tokenizer.model")
        try:
            return SentencePieceModel.parse(content) if content else None
        except ValueError:  # tiktoken's files go by the same name
            return None

    @cached_property
    def whole_tokens(self) -> dict[int, bool]:
        """The ids that are matched in text before any merging, and whether each is special."""
        defined = self.sentencepiece.user_defined.values() if self.sentencepiece else []
        added = {token["id"]: token["special"] for token in self.spec["added_tokens"]}
        return dict.fromkeys(defined, False) | added

    @cached_property
    def scores(self) -> dict[str, float]:
        """SentencePiece scores that merge in this tokenizer's order: the earlier, the higher."""
        products = dict.fromkeys("".join(pair) for pair in self.merges)
        ranks = {token: rank for rank, token in enumerate(products)}
        return {token: -float(ranks.get(token, len(ranks))) for token in self.tokens.values()}

    @cached_property
    def probes(self) -> list[str]:
        """Fixed texts, and texts made of this vocabulary's own tokens, whatever its language."""
        ordinary, rng = sorted(self.tokens.keys() - self.whole_tokens.keys()), random.Random(0)
        made = (self.tokenizer.backend.decode(rng.choices(ordinary, k=12)) for _ in range(200))
        return [*PROBES, *filter(None, (text.replace("\ufffd", "").strip() for text in made))]

    def is_byte_token(self, token: str) -> bool:
        return token in _BYTES and not self.is_byte_level

    def encode(self, text: str) -> list[int]:
        return self.tokenizer.backend.encode(text, add_special_tokens=False).ids
