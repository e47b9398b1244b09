"""Byte-level BPE as vocab.json with merges.txt, and the common rules that split text first."""

from launcher.model.reading import Json
from launcher.tokenizer.spec import new_spec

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
BYTE_LEVEL = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True}
Merges = list[list[str]]


def splitter(pattern: str | None) -> Json:
    """The pre-tokenizer for a regular expression, or with None for GPT-2's."""
    to_bytes = BYTE_LEVEL | {"use_regex": pattern is None}
    if pattern is None:
        return to_bytes
    split = {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated"}
    return {"type": "Sequence", "pretokenizers": [split | {"invert": False}, to_bytes]}


def from_pair(vocab: dict[str, int], merges: Merges, pattern: str | None = None) -> Json:
    spec = new_spec({"type": "BPE", "vocab": vocab, "merges": merges})
    return spec | {"pre_tokenizer": splitter(pattern), "decoder": dict(BYTE_LEVEL)}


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
