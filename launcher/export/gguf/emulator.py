"""The ids that llama.cpp gives for a GGUF vocabulary, worked out from its fields alone.

Users need not have llama.cpp, so each export is compared with this. The tests compare this with
the real program.
"""

import re
import string
from collections.abc import Callable
from itertools import pairwise
from typing import Any

import tokenizers
from gguf import TokenType
from tokenizers import models, pre_tokenizers

from launcher.export.rules import PRE_TOKENIZERS

Encoder = Callable[[str], list[int]]
KEPT_WHOLE = (TokenType.CONTROL, TokenType.USER_DEFINED, TokenType.UNKNOWN)
NEVER_STRIP = ("<unk>", "<s>", "<|endoftext|>")


def llama_cpp_encoder(fields: dict[str, Any], strips: bool = False) -> Encoder:
    """`fields` are the `tokenizer.ggml.*` keys, without that prefix. No BOS is added.

    With `strips`, white space after a special token is dropped, as llama.cpp does for Phi-3.
    """
    ids = {token: index for index, token in enumerate(fields["tokens"])}
    whole = [token for token, index in ids.items() if fields["token_type"][index] in KEPT_WHOLE]
    longest_first = sorted(whole, key=len, reverse=True)
    splitter = re.compile(f"({'|'.join(map(re.escape, longest_first)) or '(?!)'})")
    encode_text = (_by_scores if fields["model"] == "llama" else _by_merges)(fields, ids)

    def encode(text: str) -> list[int]:
        result = []
        parts = splitter.split(text)
        for position, part in enumerate(parts):
            if strips and position and position % 2 == 0 and parts[position - 1] not in NEVER_STRIP:
                part = part.lstrip(string.whitespace)
            if part:
                result += [ids[part]] if position % 2 else encode_text(part)
        return result

    return encode


def _by_merges(fields: dict[str, Any], ids: dict[str, int]) -> Encoder:
    patterns, ignore_merges = PRE_TOKENIZERS[fields["pre"]]
    merges = [tuple(merge.split(" ")) for merge in fields["merges"]]
    backend = tokenizers.Tokenizer(models.BPE(ids, merges, ignore_merges=ignore_merges))
    splits = [pre_tokenizers.Split(tokenizers.Regex(pattern), "isolated") for pattern in patterns]
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.pre_tokenizer = pre_tokenizers.Sequence([*splits, to_bytes])
    return lambda text: backend.encode(text).ids


def _by_scores(fields: dict[str, Any], ids: dict[str, int]) -> Encoder:
    scores = dict(zip(fields["tokens"], fields["scores"], strict=True))

    def encode(text: str) -> list[int]:
        parts = list((" " * fields["add_space_prefix"] + text).replace(" ", "▁"))
        while joins := [
            (-scores[left + right], position)
            for position, (left, right) in enumerate(pairwise(parts))
            if left + right in scores
        ]:
            _, position = min(joins)
            parts[position : position + 2] = [parts[position] + parts[position + 1]]
        spelled = ([p] if p in ids else [f"<0x{byte:02X}>" for byte in p.encode()] for p in parts)
        return [ids[token] for tokens in spelled for token in tokens]

    return encode
