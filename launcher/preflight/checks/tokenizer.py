"""The checks of a tokenizer in their order, and those that concern how it is loaded."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from launcher.hub import locate
from launcher.preflight import installed, stock
from launcher.preflight.checks.added_tokens import check_added_tokens
from launcher.preflight.checks.chat_template import check_own_template, choose_template
from launcher.preflight.checks.special_tokens import (
    check_named_tokens,
    check_pad_token,
    check_wrapping,
    keep_whole,
)
from launcher.preflight.checks.vocabulary import (
    FILES,
    MERGES,
    MODEL,
    TOKENIZER_JSON,
    VOCAB,
    read_vocabulary,
)
from launcher.preflight.draft import SETTINGS, Draft
from launcher.preflight.findings import Check, Findings, Json, Refused
from launcher.preflight.folder import FolderFiles
from launcher.preflight.installed import GENERIC
from launcher.preflight.proof import read_back
from launcher.tokenizer.byte_level import BYTE_LEVEL
from launcher.tokenizer.probes import PROBES, differing_share, encode_all
from launcher.tokenizer.spec import build, is_byte_level, steps

if TYPE_CHECKING:
    from launcher.recipe.schema import TokenizerSettings

# Keys that point at the machine a tokenizer was saved on, or at code that is no longer used.
STALE_KEYS = ("auto_map", "tokenizer_file", "vocab_file", "merges_file", "special_tokens_map_file")


def tokenizer_files(path: str | None, model: FolderFiles | None = None) -> FolderFiles:
    """The tokenizer's files: the model's own, another folder's, or one file under our name."""
    model = model or FolderFiles({})
    if path and (file := Path(path).expanduser()).is_file():
        beside = model if SETTINGS in model else FolderFiles.of(file.parent)
        kept = {name: place for name, place in beside.paths.items() if name not in FILES}
        return FolderFiles(kept | _vocabulary_paths(file))
    source = FolderFiles.of(locate(path).folder) if path else model
    others = [
        n
        for n in source.paths
        if n in ("spiece.model", "tiktoken.model") or n.endswith(".tiktoken")
    ]
    if MODEL not in source and others:
        return FolderFiles(source.paths | {MODEL: source.paths[others[0]]})
    return source


def _vocabulary_paths(file: Path) -> dict[str, Path]:
    if file.suffix not in (".json", ".txt", ".bpe"):
        return {MODEL: file}
    if file.suffix == ".json" and not file.name.endswith((VOCAB, "encoder.json")):
        return {TOKENIZER_JSON: file}
    prefix = file.name.removesuffix(VOCAB).removesuffix(MERGES)  # as in gpt2-vocab.json
    names = (
        ("encoder.json", "vocab.bpe")
        if prefix in ("encoder.json", "vocab.bpe")
        else (prefix + VOCAB, prefix + MERGES)
    )
    pair = dict(zip((VOCAB, MERGES), map(file.with_name, names), strict=True))
    return {name: path for name, path in pair.items() if path.exists()}


def check_tokenizer(
    source: FolderFiles, config: Json, findings: Findings, recipe: "TokenizerSettings | None"
) -> Draft:
    settings = source.settings(SETTINGS, findings)
    declared = settings.get("tokenizer_class") or config.get("tokenizer_class")
    declared = str(declared) if declared else None
    model_type = str(config.get("model_type"))
    meant = _meant_class(declared, model_type)
    draft = Draft(source, read_vocabulary(source, meant, settings, findings), settings, findings)

    _check_stored_rules(draft)
    check_added_tokens(draft)
    _check_class(draft, declared, model_type)
    check_named_tokens(draft, stock.class_used(meant, model_type, draft.spec), config)
    keep_whole(draft, [text for text, token in draft.added.items() if token["special"]])
    check_wrapping(draft)
    _pin_class(draft, meant)
    if pieces := draft.vocabulary.pieces:
        compare_with_sentencepiece(draft, [*PROBES, *pieces.probes()], "the probe texts")
    draft.needed_ids.update(id_ for id_ in [draft.id_of("eos_token")] if id_ is not None)

    # A run first does all that `launch repair` does, so that tokens get the same ids either way.
    own = check_own_template(draft, replaced=bool(recipe and recipe.chat_template != "auto"))
    check_pad_token(draft)
    if recipe:
        in_use = {*draft.needed_ids, draft.id_of("bos_token")}
        _add_tokens(draft, recipe.add_tokens)
        choose_template(draft, own, recipe.chat_template)
        draft.chosen_ids = {id_ for id_ in draft.needed_ids if id_ not in in_use}
        check_pad_token(draft)
    return draft


def _meant_class(declared: str | None, model_type: str) -> str:
    if declared is None:
        return stock.class_used(None, model_type)
    spelled = {name.lower(): name for name in stock.DEFAULT_NAMES}
    return spelled.get(declared.lower().removesuffix("fast"), declared)


def _check_stored_rules(draft: Draft) -> None:
    spec = draft.spec
    for part, key in ((spec, "truncation"), (spec, "padding"), (spec["model"], "dropout")):
        if part.get(key):
            message = f"It stores {key}, which applies to every text."
            draft.findings.repair(Check.STORED_RULES, TOKENIZER_JSON, message, part[key], None)
            part[key] = None
    if is_byte_level(spec) and not spec.get("decoder"):
        spec["decoder"] = dict(BYTE_LEVEL)
        message = "It has no decoder, so spaces would be decoded as Ġ."
        draft.findings.repair(Check.STORED_RULES, TOKENIZER_JSON, message, None, "ByteLevel")


def _check_class(draft: Draft, declared: str | None, model_type: str) -> None:
    findings, settings = draft.findings, draft.settings
    if declared and (not stock.is_known(declared) or settings.get("auto_map")):
        message = f"{declared} is not a class of transformers."
        if settings.get("auto_map"):
            message = f"{declared} is the folder's own code, which the vocabulary does not need."
        findings.repair(Check.UNKNOWN_CLASS, SETTINGS, message, declared, GENERIC)
    elif declared and declared.endswith("Backend"):
        message = f"transformers 4 has no {declared}."
        findings.repair(Check.NOT_PORTABLE, SETTINGS, message, declared, GENERIC)

    name = stock.class_used(declared, model_type, draft.spec)
    draft.overruled = name != GENERIC and model_type in installed.overruling_types()
    if draft.vocabulary.origin != TOKENIZER_JSON:
        return
    if name == GENERIC:
        # The newest transformers makes this exception. Older ones give garbage.
        if declared and declared.startswith("LlamaTokenizer") and is_byte_level(draft.spec):
            message = f"{declared} is for SentencePiece, and tokenizer.json is byte-level."
            findings.repair(Check.REBUILT_FROM_CLASS, SETTINGS, message, declared, GENERIC)
        return
    share = _drift(draft, name)
    harm = "and fails on it." if share == 1 else f"and {share:.1%} of probe tokens get other ids."
    if share and draft.overruled:
        message = (
            f"For a {model_type} model AutoTokenizer always uses {name}'s rules, {harm} "
            f"Load the tokenizer with {GENERIC}."
        )
        findings.note(Check.REBUILT_FROM_CLASS, SETTINGS, message)
    elif share:
        message = f"{name} replaces the rules of tokenizer.json, {harm}"
        findings.repair(Check.REBUILT_FROM_CLASS, SETTINGS, message, declared or name, GENERIC)


def _drift(draft: Draft, name: str) -> float:
    """How far the class's ids are from the file's."""
    specials = [text for text, token in draft.added.items() if token["special"]]
    texts = [*PROBES, *(f"before{text}after {text} more" for text in specials[:2])]
    expected = encode_all(draft.backend, texts)
    if (spec := stock.rebuilt(draft.spec, name, draft.settings)) is not None:
        try:
            return differing_share(encode_all(build(spec), texts), expected)
        except ValueError:
            return 1.0
    found = read_back(draft.source.paths[TOKENIZER_JSON].parent, texts).get("ids")
    return differing_share(found, expected) if found else 1.0


def _pin_class(draft: Draft, meant: str) -> None:
    """Name the one class that every version reads as stored, and state what the old one implied."""
    settings = draft.settings
    if settings.get("tokenizer_class") != GENERIC:
        settings["tokenizer_class"] = GENERIC
        settings.setdefault("model_input_names", ["input_ids", "attention_mask"])
        if meant in stock.SENTENCEPIECE_CLASSES:
            settings.setdefault("padding_side", "left")
    for key in STALE_KEYS:
        settings.pop(key, None)
    # transformers 4 overwrites the stored flag with this one.
    prefix = any(step.get("add_prefix_space") for step in steps(draft.spec.get("pre_tokenizer")))
    if is_byte_level(draft.spec) and bool(settings.get("add_prefix_space")) != prefix:
        settings["add_prefix_space"] = prefix


def compare_with_sentencepiece(draft: Draft, texts: Sequence[str], what: str) -> None:
    pieces = draft.vocabulary.pieces
    if not pieces or draft.vocabulary.origin != MODEL:
        return
    plain = [text for text in texts if not any(token in text for token in draft.added)]
    expected = [pieces.processor.encode(text) for text in plain]
    try:
        share = differing_share(encode_all(draft.backend, plain), expected)
    except ValueError as error:
        message = f"Its normalizer is corrupt: {error}. Download it again."
        raise Refused(Check.DAMAGED_VOCABULARY, MODEL, message) from error
    if share:
        message = f"On {what}, {share:.2%} of tokens differ from SentencePiece's."
        draft.findings.note(Check.INEXACT_CONVERSION, MODEL, message)


def _add_tokens(draft: Draft, texts: Sequence[str]) -> None:
    for text in texts:
        if not text:
            message = "A token is empty. Remove it from the list."
            raise Refused(Check.ADDED_TOKEN_IDS, "tokenizer.add_tokens", message)
        draft.needed_ids.add(draft.add(text, special=False)["id"])
    keep_whole(draft, list(texts))
