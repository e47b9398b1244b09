"""Byte-level BPE in its other forms: vocab.json with merges.txt, and tiktoken's rank files."""

import base64
import re
from dataclasses import dataclass

from launcher.tokenizer.spec import Json, new_spec

CONTRACTIONS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
LEAD = r"[^\r\n\p{L}\p{N}]?"
UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]"
LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
WORDS = rf"{CONTRACTIONS}|{LEAD}\p{{L}}+"
SPLIT_RULES = {
    "gpt2": None,  # built into the ByteLevel step
    "cl100k": rf"{WORDS}|\p{{N}}{{1,3}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n]*|{SPACES}",
    "qwen": rf"{WORDS}|\p{{N}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n]*|{SPACES}",
    "o200k": (
        rf"{LEAD}{UPPER}*{LOWER}+{CONTRACTIONS}?|{LEAD}{UPPER}+{LOWER}*{CONTRACTIONS}?"
        rf"|\p{{N}}{{1,3}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{SPACES}"
    ),
}
# A rank file does not store its split rule. The published ones are told apart by their size.
RULE_BY_SIZE = {50256: "gpt2", 50280: "gpt2", 151643: "qwen", 199998: "o200k", 200000: "o200k"}
BYTE_LEVEL = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True}
LONGEST_TOKEN = 4096
Merges = list[list[str]]


def splitter(rule: str, prefix_space: bool = False) -> Json:
    pattern = SPLIT_RULES[rule]
    to_bytes = BYTE_LEVEL | {"add_prefix_space": prefix_space, "use_regex": pattern is None}
    if pattern is None:
        return to_bytes
    split = {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated"}
    return {"type": "Sequence", "pretokenizers": [split | {"invert": False}, to_bytes]}


def from_pair(vocab: dict[str, int], merges: Merges, rule: str = "gpt2") -> Json:
    spec = new_spec({"type": "BPE", "vocab": vocab, "merges": merges})
    return spec | {"pre_tokenizer": splitter(rule), "decoder": dict(BYTE_LEVEL)}


def parse_merges(content: bytes) -> Merges:
    lines = content.decode("utf-8-sig").replace("\r\n", "\n").split("\n")
    merges = [line.split(" ") for line in lines if line and not line.startswith("#version")]
    if any(len(merge) != 2 for merge in merges):
        raise ValueError("a line does not hold two tokens")
    return merges


def merges_of(spec: Json) -> Merges:
    merges = spec["model"].get("merges", [])
    return [merge.split(" ") if isinstance(merge, str) else merge for merge in merges]


def merges_file(merges: Merges) -> bytes:
    return "".join(["#version: 0.2\n", *(f"{left} {right}\n" for left, right in merges)]).encode()


def is_rank_file(content: bytes) -> bool:
    return re.match(rb"[A-Za-z0-9+/]+=* \d+\r?\n", content) is not None


@dataclass(frozen=True)
class RankFile:
    """A tiktoken file. A token's rank is both its id and the order of its merge."""

    ordinary: dict[str, int]

    @classmethod
    def parse(cls, content: bytes) -> "RankFile":
        visible = {*range(33, 127), *range(161, 173), *range(174, 256)}
        hidden = [byte for byte in range(256) if byte not in visible]
        stand_ins = {byte: 256 + place for place, byte in enumerate(hidden)}
        lines = [line.split() for line in content.splitlines() if line.strip()]
        vocab = {
            base64.b64decode(token, validate=True).decode("latin-1").translate(stand_ins): int(rank)
            for token, rank in lines
        }
        if len(vocab) != len(lines) or sum(len(token) == 1 for token in vocab) != 256:
            raise ValueError("a token is repeated, or a single byte is missing")
        if max(map(len, vocab)) > LONGEST_TOKEN:
            raise ValueError(f"a token is longer than the limit of {LONGEST_TOKEN} bytes")
        return cls(vocab)

    @property
    def rule(self) -> str:
        return RULE_BY_SIZE.get(len(self.ordinary), "cl100k")

    def spec(self) -> Json:
        vocab = dict(self.ordinary)
        ranked = sorted(
            (rank, vocab[token[:cut]], [token[:cut], token[cut:]])
            for token, rank in vocab.items()
            for cut in range(1, len(token))
            if token[:cut] in vocab and token[cut:] in vocab
        )
        spec = from_pair(vocab, [merge[-1] for merge in ranked], self.rule)
        spec["model"]["ignore_merges"] = True  # tiktoken looks a whole word up first
        return spec
