"""tiktoken's rank files and Mistral's tekken.json, as a tokenizer.json that gives the same ids."""

import ast
import base64
import hashlib
import re
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass

from launcher.model.reading import Json, is_id
from launcher.tokenizer.byte_level import SPLIT_RULES, from_pair
from launcher.tokenizer.spec import added_token

LONGEST_TOKEN = 4096
MOST_SPECIAL_TOKENS = 2**16
# A rank file does not store its split rule. These are known by the start of their SHA-256.
PUBLISHED = {
    "306cd27f03c1a714": "gpt2",  # r50k_base
    "94b5ca7dff4d0076": "gpt2",  # p50k_base
    "223921b76ee99bde": "cl100k",
    "446a9538cb6c348e": "o200k",
    "82e9d31979e92ab9": "cl100k",  # Llama 3
}
# Up to version 7, a tekken.json may leave its special tokens to mistral-common.
TEKKEN_SPECIAL_TOKENS = (
    *("<unk>", "<s>", "</s>", "[INST]", "[/INST]", "[AVAILABLE_TOOLS]", "[/AVAILABLE_TOOLS]"),
    *("[TOOL_RESULTS]", "[/TOOL_RESULTS]", "[TOOL_CALLS]", "[IMG]", "<pad>", "[IMG_BREAK]"),
    *("[IMG_END]", "[PREFIX]", "[MIDDLE]", "[SUFFIX]", "[SYSTEM_PROMPT]", "[/SYSTEM_PROMPT]"),
    "[TOOL_CONTENT]",
)


def is_rank_file(content: bytes) -> bool:
    return re.match(rb"[A-Za-z0-9+/]+=* \d+\r?\n", content) is not None


@dataclass(frozen=True)
class RankFile:
    """A tiktoken file. A token's rank is both its id and the order of its merge."""

    ordinary: dict[str, int]
    published_rule: str | None

    @classmethod
    def parse(cls, content: bytes) -> "RankFile":
        lines = [line.split() for line in content.splitlines() if line.strip()]
        checksum = hashlib.sha256(content.replace(b"\r\n", b"\n")).hexdigest()
        vocab = _vocabulary([(token, int(rank)) for token, rank in lines])
        return cls(vocab, PUBLISHED.get(checksum[:16]))

    def spec(self, code: Iterable[bytes]) -> Json | None:
        """`code` is the folder's tokenizer code, which is read and never run. None if neither
        that nor the file's checksum tells the split rule."""
        nodes: list[ast.AST] = []
        for module in code:
            with suppress(SyntaxError, ValueError, RecursionError):
                nodes += ast.walk(ast.parse(module))
        if patterns := set(filter(None, map(_assigned_pattern, nodes))):
            if len(patterns) > 1:
                return None
            spec = _ranked_bpe(self.ordinary, patterns.pop())
        elif self.published_rule:
            spec = _ranked_bpe(self.ordinary, SPLIT_RULES[self.published_rule])
        else:
            return None
        for node in nodes:
            match node:
                case ast.Call(
                    ast.Attribute(ast.Name("unicodedata"), "normalize"), [ast.Constant(form), _]
                ):
                    spec["normalizer"] = {"type": form}
        return spec


def _assigned_pattern(node: ast.AST) -> str | None:
    """The text in `pat_str = "..."` or `PAT_STR = "|".join([...])`, as tiktoken names it."""
    match node:
        case ast.Assign([target], value) | ast.AnnAssign(target, _, value):
            name = getattr(target, "id", None) or getattr(target, "attr", "")
        case ast.keyword(str(name), value):
            pass
        case _:
            return None
    match value if name.lower().endswith("pat_str") else None:
        case ast.Constant(str(pattern)):
            return pattern
        case ast.Call(ast.Attribute(ast.Constant(str(separator)), "join"), [parts]):
            with suppress(ValueError, TypeError):
                return separator.join(ast.literal_eval(parts))
    return None


def tekken_spec(tekken: Json) -> Json:
    """The special tokens come first, and the ranks follow them."""
    try:
        config, listed = tekken["config"], tekken.get("special_tokens")
        count, size = config["default_num_special_tokens"], config["default_vocab_size"]
        if not (is_id(count) and count < MOST_SPECIAL_TOKENS):
            raise ValueError("default_num_special_tokens is out of range")
        named = {token["rank"]: token["token_str"] for token in listed or []}
        named = named or dict(enumerate(TEKKEN_SPECIAL_TOKENS))
        specials = {named.get(id_) or f"<SPECIAL_{id_}>": id_ for id_ in range(count)}
        ranks = [(token["token_bytes"], token["rank"] + count) for token in tekken["vocab"]]
        vocab = _vocabulary([(token, id_) for token, id_ in ranks if id_ < size])
        spec = _ranked_bpe(vocab, config["pattern"] + "")
    except (KeyError, TypeError) as error:
        raise ValueError("it lacks a part of a tekken.json") from error
    spec["model"]["vocab"] = specials | vocab
    return spec | {"added_tokens": [added_token(text, id_) for text, id_ in specials.items()]}


def _vocabulary(ranks: list[tuple[bytes, int]]) -> dict[str, int]:
    """Base64 tokens in the printable alphabet of byte-level BPE."""
    visible = {*range(33, 127), *range(161, 173), *range(174, 256)}
    hidden = [byte for byte in range(256) if byte not in visible]
    stand_ins = {byte: 256 + place for place, byte in enumerate(hidden)}
    vocab = {
        base64.b64decode(token, validate=True).decode("latin-1").translate(stand_ins): rank
        for token, rank in ranks
    }
    if len(vocab) != len(ranks) or sum(len(token) == 1 for token in vocab) != 256:
        raise ValueError("a token is repeated, or a single byte is missing")
    if max(map(len, vocab)) > LONGEST_TOKEN:
        raise ValueError(f"a token is longer than the limit of {LONGEST_TOKEN} bytes")
    return vocab


def _ranked_bpe(vocab: dict[str, int], pattern: str | None) -> Json:
    ranked = sorted(
        (rank, vocab[token[:cut]], [token[:cut], token[cut:]])
        for token, rank in vocab.items()
        for cut in range(1, len(token))
        if token[:cut] in vocab and token[cut:] in vocab
    )
    spec = from_pair(dict(vocab), [merge[-1] for merge in ranked], pattern and _oniguruma(pattern))
    spec["model"]["ignore_merges"] = True  # tiktoken looks a whole word up first
    return spec


def _oniguruma(pattern: str) -> str:
    """For the tokenizers library, `X{1,3}+` repeats where it should be possessive, and `$` ends
    a line where it should end the text."""
    pattern = re.sub(r"((?:\\p\{\w+\}|\\\w|\[[^][]*\])\{\d+,\d*\})\+", r"(?>\1)", pattern)
    return re.sub(r"(?<!\\)\$(?=\||\Z)", r"\\z", pattern)
