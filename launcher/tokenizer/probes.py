"""Texts on which tokenizers tend to disagree, and a measure of how far they do."""

from collections import Counter
from collections.abc import Sequence

import tokenizers

from launcher.tokenizer.spec import library_errors

PROBES = (
    "A plain sentence, with the usual words in it.",
    " A space leads.",
    "    Four spaces lead, and two end.  ",
    "Gaps  of   two,    three and" + " " * 37 + "many.",
    "Steps:\n\n1. Wash\n2. Dry\n\n\n10. Done\n",
    "\n\nA blank line leads.\r\nWindows ends this one.\r\n",
    "for row in table:\n\tif row['n'] >= 0x1F:\n        total += row[\"x\"]**2  # sum\n",
    "In 1987, 12345678 people paid $3.50 or 1,000.25€ (about 7%).",
    "I'm sure they'll say IT'S John's, but we've don't-care bits... right?!",
    "getHTTPResponse snake_case path/to/file.txt https://example.org/a?b=c&d",
    "na\u00efve nai\u0308ve \u00c5ngstr\u00f6m Stra\u00dfe \u0130stanbul",
    "\ufb01ne \uff21\uff22\uff23 x\u00b2 \u00bd no\u00a0break\u3000wide \u2026 \u201cquoted\u201d",
    "今天天气很好，我们去公园散步吧。東京は雨です。 한국어 문장입니다.",
    "Привет, мир! Γειά σου. مرحبا بالعالم नमस्ते दुनिया สวัสดี",
    "Rare: 🦩 👨\u200d👩\u200d👧 🇳🇴 𝔘 \U00020000",
    "<b>tags</b> [brackets] {braces} <not|a|token>",
    "x",
    "7",
    "\n",
    "  ",
    "",
)
Ids = Sequence[Sequence[int]]


def encode_all(backend: tokenizers.Tokenizer, texts: Sequence[str]) -> list[list[int]]:
    # One at a time: a batch starts threads, and the process may fork afterwards.
    with library_errors():
        return [backend.encode(text, add_special_tokens=False).ids for text in texts]


def differing_share(found: Ids, expected: Ids) -> float:
    """The share of tokens that only one side has, text by text. It is 0 only for equal ids."""
    differing = total = 0
    for ours, theirs in zip(found, expected, strict=True):
        longest = max(len(ours), len(theirs))
        total += longest
        if list(ours) != list(theirs):
            differing += max(1, longest - (Counter(ours) & Counter(theirs)).total())
    return differing / max(total, 1)
