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
TRAIN_FLAGS |= {"outputwithloss", "calculateloss", "computeloss", "needloss"}
SKIP_FLAGS = {"masked", "ignore", "skip", "ignoreloss"}
_OTHER_FLAG = re.compile(
    r"(\w*loss|assistant|completion|response|label|turn)?(mask|weight)(s|ed|ing)?|loss\w+|"
    r"(do|no|is|should|compute|use)(train|loss)\w*|"
    r"train(ing)?(on|mask|flag|turn)\w*|\w*train(ing)?detail\w*"
)
# A field that is true or false may be a flag too, if its name has one of these words.
_FLAG_WORD = re.compile(r"(?<![a-z])(loss|mask|train|supervis|exclu|ignor|skip|target|labels)")
_MEDIA = re.compile(
    r"(input|decoded)?(image|img|picture|photo|screenshot|thumbnail|video|audio|speech|wav|media|"
    r"attachment|pixelvalue)s?"
    r"(path|url|uri|file|filename|name|byte|base64|b64|data|list)?s?\d*"
)
_MEDIA_FILE = re.compile(
    r"data:(image|audio|video)/.*|[^\n]*\.(jpe?g|png|gif|webp|bmp|tiff?|wav|mp[34]|flac|ogg|webm)",
    re.IGNORECASE,
)
_PROMPT_PARTS = {"choices", "options", "documents", "passage", "passages"}
_ANSWER_PARTS = {"toolcalls", "functioncall"}
_SWITCH = {"true": True, "yes": True, "false": False, "no": False, "on": True, "off": False}


@lru_cache(maxsize=4096)
def _kind(name: str) -> str:
    bare = plain(name)
    if bare in TRAIN_FLAGS | SKIP_FLAGS:
        return "skip" if bare in SKIP_FLAGS else "train"
    if bare == "label":
        return "label"
    if _MEDIA.fullmatch(bare):
        return "media"
    if _OTHER_FLAG.fullmatch(bare):
        return "unknown flag"
    words = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower()
    return "possible flag" if _FLAG_WORD.search(words) else ""


def _says_to_train(name: str, value: Any, holder: str) -> bool | None:
    """What one field says, or None if it is no flag."""
    kind = _kind(name)
    if not kind or is_empty(value):
        return None
    if kind == "media":
        raise BadRow(f"{holder} has media in `{name}`, and only text can be trained on.")
    switch = as_switch(value)
    if kind == "label":  # in KTO data, false marks an answer to avoid; a 0 may be that, or a class
        if str(value).lower() in ("true", "false"):
            return switch
        if str(value) != "0":
            return None
    elif kind == "possible flag":
        is_mask = isinstance(value, list) and all(isinstance(item, bool) for item in value)
        if switch is None and not is_mask:
            return None
    elif kind != "unknown flag" and switch is not None:
        return switch == (kind == "train")
    raise BadRow(
        f"{holder} has the {name} {str(value)[:40]}, which may say what to train on. An answer is "
        "trained whole or not at all: say which with a `weight` of 1 or 0."
    )


def is_trained(fields: dict[str, Any], holder: str) -> bool | None:
    """What the flags among these fields say, or None if there are none. Media are refused."""
    nested = [fields[name] for name in ("metadata", "meta") if isinstance(fields.get(name), dict)]
    named = [field for group in (fields, *nested) for field in group.items()]
    votes = {_says_to_train(name, value, holder) for name, value in named} - {None}
    if len(votes) > 1:
        raise BadRow(f"{holder} has one flag that says to train on it, and one that says not to.")
    return votes.pop() if votes else None


def row_is_trained(cells: dict[str, Any], unused: Iterable[str]) -> bool:
    """Check the columns of a row that hold no part of the example."""
    trained = True
    for name in unused:
        value = cells[name]
        try:
            trained &= _says_to_train(name, value, "it") is not False
            if _holds_media(value):
                raise BadRow(f"it has media in `{name}`, and only text can be trained on.")
            if plain(name) in _PROMPT_PARTS | _ANSWER_PARTS and not is_empty(value):
                place = "the prompt" if plain(name) in _PROMPT_PARTS else "the answer's message"
                raise BadRow(f"`{name}` would not reach the model. Write it into {place}.")
        except BadRow as error:
            remedy = f"To pass over that column, set `data.columns: {{ignore: {quoted(name)}}}`."
            raise BadRow(f"{error} {remedy}") from None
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
