"""The tokenizer's class: that it exists, and gives the ids of tokenizer.json."""

from launcher.model.config import registered_tokenizer
from launcher.model.reading import Json
from launcher.preflight import stock
from launcher.preflight.checks.vocabulary import TOKENIZER_JSON
from launcher.preflight.draft import SETTINGS, Draft
from launcher.preflight.findings import Check
from launcher.preflight.stock import GENERIC
from launcher.tokenizer.probes import PROBES, differing_share, encode_all
from launcher.tokenizer.spec import is_byte_level, steps

# Keys that point at the machine a tokenizer was saved on, or at code that is no longer used.
STALE_KEYS = ("auto_map", "tokenizer_file", "vocab_file", "merges_file", "special_tokens_map_file")


def check_class(draft: Draft, declared: str | None, config: Json) -> None:
    findings, settings = draft.findings, draft.settings
    if declared and (not stock.find_class(declared) or settings.get("auto_map")):
        message = f"{declared} is not a class of transformers."
        if settings.get("auto_map"):
            message = f"{declared} is the folder's own code, which the vocabulary does not need."
        findings.repair(Check.UNKNOWN_CLASS, SETTINGS, message, declared, GENERIC)
    elif declared and declared.endswith("Backend"):
        message = f"transformers 4 has no {declared}."
        findings.repair(Check.NOT_PORTABLE, SETTINGS, message, declared, GENERIC)

    name = stock.class_used(declared, config, draft.spec)
    draft.overruled = name != GENERIC and registered_tokenizer(config)[1]
    if draft.vocabulary.origin != TOKENIZER_JSON:
        return
    if name == GENERIC:
        # transformers 5.27 notices this mistake and reads the file as stored. Older ones do not.
        if declared and declared.startswith("LlamaTokenizer") and is_byte_level(draft.spec):
            message = f"{declared} is for SentencePiece, and tokenizer.json is byte-level."
            findings.repair(Check.REBUILT_FROM_CLASS, SETTINGS, message, declared, GENERIC)
        return
    share = _drift(draft, name)
    harm = "and fails on it." if share == 1 else f"and {share:.1%} of probe tokens get other ids."
    if share and draft.overruled:
        message = (
            f"For this type of model, AutoTokenizer always uses {name}'s rules, {harm} "
            f"Load the tokenizer with {GENERIC}."
        )
        findings.note(Check.REBUILT_FROM_CLASS, SETTINGS, message)
    elif share:
        message = f"{name} replaces the rules of tokenizer.json, {harm}"
        findings.repair(Check.REBUILT_FROM_CLASS, SETTINGS, message, declared or name, GENERIC)


def _drift(draft: Draft, name: str) -> float:
    """The share of tokens to which the class gives other ids than tokenizer.json does."""
    if stock.keeps_rules(name, draft.spec, draft.settings):
        return 0.0
    specials = [text for text, token in draft.added.items() if token["special"]]
    texts = [*PROBES, *(f"before{text}after {text} more" for text in specials[:2])]
    found = stock.class_ids(name, draft.source.read(TOKENIZER_JSON), draft.settings, texts)
    return differing_share(found, encode_all(draft.backend, texts)) if found else 1.0


def pin_class(draft: Draft, meant: str) -> None:
    """Name the one class that every version reads as stored, and state what the old one implied."""
    settings = draft.settings
    if settings.get("tokenizer_class") != GENERIC:
        settings["tokenizer_class"] = GENERIC
        settings.setdefault("model_input_names", ["input_ids", "attention_mask"])
        if getattr(stock.find_class(meant), "padding_side", None) == "left":
            settings.setdefault("padding_side", "left")
    for key in STALE_KEYS:
        settings.pop(key, None)
    # transformers 4 overwrites the stored flag with this one.
    prefix = any(step.get("add_prefix_space") for step in steps(draft.spec.get("pre_tokenizer")))
    if is_byte_level(draft.spec) and bool(settings.get("add_prefix_space")) != prefix:
        settings["add_prefix_space"] = prefix
