"""The checks of a tokenizer in their order."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from launcher.hub import locate
from launcher.model.reading import Json
from launcher.preflight import stock
from launcher.preflight.checks.added_tokens import check_added_tokens
from launcher.preflight.checks.chat_template import check_own_template, choose_template
from launcher.preflight.checks.special_tokens import (
    check_bos_and_eos,
    check_named_tokens,
    check_pad_token,
    keep_whole,
)
from launcher.preflight.checks.tokenizer_class import check_class, pin_class
from launcher.preflight.checks.vocabulary import (
    FILES,
    MERGES,
    MODEL,
    TEKKEN,
    TOKENIZER_CODE,
    TOKENIZER_JSON,
    VOCAB,
    read_vocabulary,
)
from launcher.preflight.draft import SETTINGS, Draft
from launcher.preflight.findings import Check, Findings, Refused
from launcher.preflight.folder import FolderFiles
from launcher.tokenizer.byte_level import BYTE_LEVEL
from launcher.tokenizer.probes import PROBES, differing_share, encode_all
from launcher.tokenizer.spec import is_byte_level

if TYPE_CHECKING:
    from launcher.recipe.schema import TokenizerSettings

OTHER_MODEL_NAMES = re.compile(r"(spiece|tiktoken)\.model|.*\.tiktoken")


def tokenizer_files(path: str | None, model: FolderFiles | None = None) -> FolderFiles:
    """The tokenizer's files: the model's own, another folder's, or one vocabulary file."""
    model = model or FolderFiles({})
    if path and (file := Path(path).expanduser()).is_file():
        beside = model if SETTINGS in model else FolderFiles.of(file.parent)
        kept = {name: place for name, place in beside.paths.items() if name not in FILES}
        code = {path.name: path for path in file.parent.glob(TOKENIZER_CODE)}
        return FolderFiles(kept | code | _vocabulary_paths(file))
    source = FolderFiles.of(locate(path).folder) if path else model
    others = [name for name in source.paths if OTHER_MODEL_NAMES.fullmatch(name)]
    if MODEL not in source and others:
        return FolderFiles(source.paths | {MODEL: source.paths[others[0]]})
    return source


def _vocabulary_paths(file: Path) -> dict[str, Path]:
    if file.suffix not in (".json", ".txt", ".bpe"):
        return {MODEL: file}
    if file.suffix == ".json" and "tekken" in file.name:
        return {TEKKEN: file}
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
    meant = stock.respelled(declared) if declared else stock.class_used(None, config)
    # The classes that may know how a bare vocab.json splits text, best first.
    classes = [] if settings.get("auto_map") else [meant, stock.class_used(None, config)]
    draft = Draft(source, read_vocabulary(source, classes, settings, findings), settings, findings)

    _check_stored_rules(draft)
    check_added_tokens(draft)
    check_class(draft, declared, config)
    check_named_tokens(draft, stock.class_used(meant, config, draft.spec), config)
    keep_whole(draft, [text for text, token in draft.added.items() if token["special"]])
    check_bos_and_eos(draft)
    pin_class(draft, meant)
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
