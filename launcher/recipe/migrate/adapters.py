"""The method and the LoRA settings, which all the tools hand to PEFT."""

import re
from typing import Any

from launcher.recipe.migrate.conversion import Conversion, names

INNERMOST_GROUP = re.compile(r"\((?:\?:)?([^()]*)\)(\??)")
# After `.*`, only a name such as q_proj is whole: `.*proj` and `.*_proj` end in part of one.
LAST_NAME = re.compile(r"(?:(?:^|\.)([A-Za-z]\w*)|\.\*([A-Za-z]+_\w+))\$?$")
TOWER = re.compile(r"vision|visual|audio|multi_modal")
MOST_SPELLINGS = 4096


def put_method(c: Conversion, adapter: bool, four_bit: bool) -> bool:
    c.put("method", ("qlora" if four_bit else "lora") if adapter else "full", "method")
    if four_bit and not adapter:
        c.lost["load_in_4bit"] = "4-bit weights can be trained only through an adapter"
    return adapter


def put_lora(
    c: Conversion, rank_key: str, rank: float, alpha: float | None, dropout: float
) -> None:
    """The numbers are the other tool's defaults. With no `alpha`, that is twice the rank."""
    rank = c.number(rank_key, rank)
    c.put("lora.rank", rank, rank_key)
    c.carry("lora_alpha", "lora.alpha", alpha or 2 * rank)
    c.carry("lora_dropout", "lora.dropout", dropout)


def put_targets(c: Conversion, key: str) -> None:
    """A list of module names or, as in PEFT, text that is a regular expression for their paths."""
    targets = c.take(key)
    modules = names(targets)
    if not modules:
        c.lost[key] = "is not set, so PEFT chose the modules; here every linear layer is adapted"
    elif isinstance(targets, str) and not re.fullmatch(r"[\w., -]+", targets):
        _put_pattern(c, key, targets)
    elif modules not in (["all"], ["all-linear"]):
        c.put("lora.targets", modules, key)


def put_earlier_adapter(c: Conversion, key: str, adapters: Any) -> None:
    if len(paths := names(adapters)) == 1:
        c.put("model", paths[0], key)
        c.note(f"`model` is the adapter of {key}: training starts from its result.")
    elif paths:
        c.lost[key] = "`model` may be one adapter; merge the others with `launch export` first"


def _put_pattern(c: Conversion, key: str, pattern: str) -> None:
    spellings = [path for path in _spell_out_groups(pattern) if not TOWER.search(path)]
    modules = [found[1] or found[2] for path in spellings if (found := LAST_NAME.search(path))]
    if not modules or len(modules) < len(spellings):
        c.lost[key] = "this pattern is no list of names, so every linear layer is adapted"
        return
    c.put("lora.targets", list(dict.fromkeys(modules)), key)
    every_layer = re.compile(r"(\[\\d\]|\\d|\[0-9\])[+*]")
    if TOWER.search(pattern):
        c.lost[key] = "adapters go on the language model only"
    elif any(re.search(r"\.(\d|\[|\\d)", every_layer.sub("N", path)) for path in spellings):
        c.lost[key] = "the pattern picks some of the layers; lora.targets applies to all of them"
    else:
        c.note(f"lora.targets has the names that {key} ends in, wherever the text model has them.")


def _spell_out_groups(pattern: str) -> list[str]:
    """`(q|v)_proj` and `[qv]_proj` become `q_proj` and `v_proj`."""
    pattern = re.sub(r"\[([a-z]+)\]", lambda found: f"({'|'.join(found[1])})", pattern)
    done: list[str] = []
    waiting = [pattern]
    for _ in range(MOST_SPELLINGS):
        if not waiting:
            return done
        text = waiting.pop(0)
        if group := INNERMOST_GROUP.search(text):
            choices = group[1].split("|") + [""] * bool(group[2])
            waiting += [text[: group.start()] + part + text[group.end() :] for part in choices]
            waiting = list(dict.fromkeys(waiting))
        else:
            done += text.split("|")
    return []
