"""Fields beside the text that change what should be trained. Each is honoured or refused."""

import re
from collections.abc import Iterable
from functools import lru_cache
from typing import Any

from launcher.data.columns import plain, quoted
from launcher.data.conversation.values import BadRow, is_empty

# As OpenAI, ms-swift, xtuner, LLaMA-Factory, Axolotl, torchtune and slime spell them.
TRAIN_FLAGS = {"weight", "loss", "lossweight", "lossscale", "lossmask", "steplossmask"}
TRAIN_FLAGS |= {"train", "training", "trainable", "trainon", "learn", "sampleweight", "ktotag"}
TRAIN_FLAGS |= {"outputwithloss"}
SKIP_FLAGS = {"masked", "ignore", "skip"}
_OTHER_FLAG = re.compile(
    r"(\w*loss|assistant|completion|response|label|turn)?(mask|weight)(s|ed|ing)?|loss\w+|"
    r"(do|no|is|should|compute|use)(train|loss)\w*|"
    r"train(ing)?(on|mask|flag|turn)\w*|\w*train(ing)?detail\w*"
)
_MEDIA = re.compile(
    r"(input|decoded)?(image|img|picture|photo|video|audio|speech|wav|media|pixelvalue)s?"
    r"(path|url|uri|file|filename|name|byte|base64|b64|data|list)?s?\d*"
)
_MEDIA_FILE = re.compile(
    r"data:(image|audio|video)/.*|[^\n]*\.(jpe?g|png|gif|webp|bmp|tiff?|wav|mp[34]|flac|ogg|webm)",
    re.IGNORECASE,
)
_PROMPT_PARTS = {"choices", "options", "documents", "passage", "passages"}
_SWITCH = {"true": True, "yes": True, "false": False, "no": False, "on": True, "off": False}


@lru_cache(maxsize=4096)
def _kind(name: str) -> str:
    name = plain(name)
    if name in TRAIN_FLAGS | SKIP_FLAGS:
        return "skip" if name in SKIP_FLAGS else "train"
    if _MEDIA.fullmatch(name):
        return "media"
    return "unknown flag" if _OTHER_FLAG.fullmatch(name) else ""


def is_trained(fields: dict[str, Any], names: Iterable[str], holder: str) -> bool | None:
    """What the flags among these fields say, or None if there are none. Media are refused."""
    votes = set()
    for name in names:
        kind, value = _kind(name), fields[name]
        if not kind or is_empty(value):
            continue
        if kind == "media":
            raise BadRow(f"{holder} has media in `{name}`, and only text can be trained on.")
        switch = as_switch(value)
        if kind == "unknown flag" or switch is None:
            raise BadRow(
                f"{holder} has the {name} {str(value)[:40]}, which cannot be honoured: an answer "
                "is trained whole or not at all. Give it a `weight` of 0 or 1."
            )
        votes.add(switch == (kind == "train"))
    if len(votes) > 1:
        raise BadRow(f"{holder} has one flag that says to train on it, and one that says not to.")
    return votes.pop() if votes else None


def row_is_trained(cells: dict[str, Any], unused: Iterable[str]) -> bool:
    """Check the columns of a row that hold no part of the example."""
    trained = True
    for name in unused:
        value = cells[name]
        try:
            trained &= is_trained(cells, [name], "it") is not False
            if _holds_media(value):
                raise BadRow(f"it has media in `{name}`, and only text can be trained on.")
            if plain(name) in _PROMPT_PARTS and not is_empty(value):
                raise BadRow(f"`{name}` would not reach the model. Write it into the prompt.")
        except BadRow as error:
            remedy = f"To pass over that column, set `data.columns: {{ignore: {quoted(name)}}}`."
            raise BadRow(f"{error} {remedy}") from None
        # In KTO data, this marks an answer as one to avoid.
        trained &= not (plain(name) == "label" and str(value).lower() == "false")
    return trained


def as_switch(value: Any) -> bool | None:
    text = str(value).strip().lower()
    if re.fullmatch(r"[01]([.,]0*)?", text):
        return text[0] == "1"
    return _SWITCH.get(text)


def _holds_media(value: Any) -> bool:
    if isinstance(value, list):
        return bool(value) and _holds_media(value[0])
    if isinstance(value, dict):  # as `datasets` stores an image or a sound
        return "bytes" in value or _holds_media(value.get("path"))
    return isinstance(value, bytes) or (
        isinstance(value, str) and bool(_MEDIA_FILE.fullmatch(value[:500]))
    )
