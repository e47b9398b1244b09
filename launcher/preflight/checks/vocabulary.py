"""Reading a folder's vocabulary files, checking that they agree, and choosing the one to use."""

import json
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from fnmatch import fnmatch
from typing import TYPE_CHECKING, TypeVar

import tokenizers

from launcher.model.reading import FETCH_AGAIN, Damaged, Json, is_id, parse_json
from launcher.preflight.findings import Check, Findings, Refused
from launcher.preflight.folder import FolderFiles
from launcher.preflight.stock import byte_level_rules
from launcher.tokenizer import byte_level
from launcher.tokenizer.probes import PROBES, encode_all
from launcher.tokenizer.ranks import RankFile, is_rank_file, tekken_spec
from launcher.tokenizer.spec import build, is_byte_level, model_vocabulary

if TYPE_CHECKING:
    from launcher.tokenizer.spm import SentencePieceModel

TOKENIZER_JSON, MODEL, TEKKEN = "tokenizer.json", "tokenizer.model", "tekken.json"
VOCAB, MERGES = "vocab.json", "merges.txt"
FILES = (TOKENIZER_JSON, MODEL, VOCAB, MERGES, TEKKEN)
TOKENIZER_CODE = "tokeniz*.py"  # where a rank file's split rule is
LARGEST_ID = 2**22
ELSEWHERE = "Or name a sound tokenizer in the recipe's `tokenizer.path`."
T = TypeVar("T")


@dataclass(frozen=True)
class Vocabulary:
    spec: Json
    origin: str  # the file that the ids come from
    sound: tuple[str, ...]  # the source's files that may be kept
    pieces: "SentencePieceModel | None"
    backend: tokenizers.Tokenizer | None  # `spec` as it was read, if that has been built


def read_vocabulary(
    source: FolderFiles, classes: list[str], settings: Json, found: Findings
) -> Vocabulary:
    damage: dict[str, str] = {}

    def read(name: str, parse: Callable[[bytes], T]) -> T | None:
        try:
            return parse(source.read(name)) if name in source else None
        except Damaged as error:
            damage[name] = str(error)
        except ValueError as error:
            damage[name] = f"It cannot be read: {str(error).rstrip('.')}."
        return None

    spec, backend = read(TOKENIZER_JSON, _parse_spec) or (None, None)
    model = read(MODEL, _parse_model)
    vocab, merges = read(VOCAB, _parse_vocab), read(MERGES, byte_level.parse_merges)
    origin = TOKENIZER_JSON
    if spec:
        source.check_encoding(TOKENIZER_JSON, found)
    elif not model and (spec := read(TEKKEN, _parse_tekken)):
        origin = TEKKEN
        message = "It is the only sound vocabulary, and few tools read it."
        found.repair(Check.CONVERTED_VOCABULARY, TEKKEN, message, None, TOKENIZER_JSON)
    elif model and (spec := read(MODEL, lambda _: _convert(model, source))):
        origin = MODEL
        message = "It is the only sound vocabulary, and each reader converts it in its own way."
        found.repair(Check.CONVERTED_VOCABULARY, MODEL, message, None, TOKENIZER_JSON)
    elif vocab and merges is not None:
        origin, spec = VOCAB, _join_pair(vocab, merges)
        if not _salvage_rules(source, spec):
            spec |= _rules_of_pair(classes, settings)
    else:
        raise _nothing_to_read(source, damage)

    if origin == TOKENIZER_JSON and model:
        _compare(MODEL, model.ordinary, spec)
    if origin != VOCAB and vocab:
        _compare(VOCAB, vocab, spec)
    if origin == TOKENIZER_JSON and merges is not None and merges != byte_level.merges_of(spec):
        damage[MERGES] = "Its merges are not those of tokenizer.json."
    for name, reason in damage.items():
        rebuilt = name == TOKENIZER_JSON or (name in (VOCAB, MERGES) and is_byte_level(spec))
        outcome = f"rebuilt from {origin}" if rebuilt else "left out"
        found.repair(Check.DAMAGED_VOCABULARY, name, reason, "damaged", outcome)
    sound = tuple(name for name in FILES if name in source and name not in damage)
    return Vocabulary(spec, origin, sound, None if isinstance(model, RankFile) else model, backend)


def _parse_spec(content: bytes) -> tuple[Json, tokenizers.Tokenizer]:
    spec = parse_json(content)
    return spec, _build_checked(spec)


def _parse_tekken(content: bytes) -> Json:
    _build_checked(spec := tekken_spec(parse_json(content)))
    return spec


def _convert(model: "SentencePieceModel | RankFile", source: FolderFiles) -> Json:
    if not isinstance(model, RankFile):
        return model.spec()
    code = [source.read(name) for name in source.paths if fnmatch(name, TOKENIZER_CODE)]
    if spec := model.spec(code):
        _build_checked(spec)
        return spec
    message = (
        "A tiktoken file does not store how text is split before merging, and a wrong rule gives "
        "wrong ids. Put the model's tokenization_*.py beside it: its one `pat_str` is read, and "
        f"nothing is run. {ELSEWHERE}"
    )
    raise Refused(Check.MISSING_VOCABULARY, source.paths[MODEL].name, message)


def _build_checked(spec: Json) -> tokenizers.Tokenizer:
    backend = build(spec)
    if backend.get_vocab_size(with_added_tokens=False) == 0 or not isinstance(spec["model"], dict):
        raise Damaged("Its vocabulary is empty.")
    spec.setdefault("added_tokens", [])
    if not all(isinstance(token, dict) and token["content"] for token in spec["added_tokens"]):
        raise Damaged("An added token is empty.")
    _check_ids(model_vocabulary(spec))
    backend.no_padding()
    encode_all(backend, PROBES)
    return backend


def _parse_model(content: bytes) -> "SentencePieceModel | RankFile":
    if is_rank_file(content):
        ranks = RankFile.parse(content)
        _check_ids(ranks.ordinary)
        return ranks
    from launcher.tokenizer.spm import SentencePieceModel

    return SentencePieceModel.parse(content)


def _parse_vocab(content: bytes) -> dict[str, int]:
    vocab = parse_json(content)
    _check_ids(vocab)
    json.dumps(vocab, ensure_ascii=False).encode()  # half a surrogate pair is a ValueError
    return vocab


def _check_ids(vocab: Json) -> None:
    if not vocab or not all(is_id(id_) and id_ < LARGEST_ID for id_ in vocab.values()):
        raise Damaged(f"Its ids are not all whole numbers below {LARGEST_ID:,}.")
    if len(set(vocab.values())) < len(vocab):
        raise Damaged("Two of its tokens share an id.")


def _join_pair(vocab: dict[str, int], merges: byte_level.Merges) -> Json:
    if "Ġ" not in vocab:
        message = f"It is not byte-level, so it needs the tokenizer.json beside it. {ELSEWHERE}"
        raise Refused(Check.MISSING_VOCABULARY, VOCAB, message)
    made = {left + right for left, right in merges}
    if stray := [
        text for merge in merges for text in (*merge, "".join(merge)) if text not in vocab
    ]:
        message = f"It uses {stray[0]!r}, which vocab.json lacks. {FETCH_AGAIN}"
        raise Refused(Check.FOREIGN_VOCABULARY, MERGES, message)
    for text in vocab.keys() - made:
        halves = ((text[:cut], text[cut:]) for cut in range(1, min(len(text), 256)))
        if text[:1] not in "<[" and any(left in vocab and right in vocab for left, right in halves):
            message = f"It is cut short: no merge makes the token {text!r}. {FETCH_AGAIN}"
            raise Refused(Check.DAMAGED_VOCABULARY, MERGES, message)
    return byte_level.from_pair(vocab, merges)


def _rules_of_pair(classes: list[str], settings: Json) -> Json:
    for name in classes:
        if rules := byte_level_rules(name, settings):
            return rules
    message = (
        "No file says how text is split before merging, and a wrong rule gives wrong ids. Set "
        "tokenizer_class in tokenizer_config.json: GPT2Tokenizer has GPT-2's rule."
    )
    raise Refused(Check.MISSING_VOCABULARY, VOCAB, f"{message} {ELSEWHERE}")


def _salvage_rules(source: FolderFiles, spec: Json) -> bool:
    """The rules come first in a tokenizer.json, so one that is cut short usually still has them."""
    head = source.contents.get(TOKENIZER_JSON, b"").partition(b'"model":')[0]
    with suppress(Damaged, ValueError):
        rules = parse_json(head + b'"model": null}') | {"model": spec["model"]}
        _build_checked(salvaged := spec | rules)
        spec.update(salvaged)
        return True
    return False


def _compare(name: str, ids: dict[str, int], spec: Json) -> None:
    """Publishers rename a few unused tokens in one file only, so a few may be absent."""
    added = {token["content"]: token["id"] for token in spec["added_tokens"]}
    truth = added | model_vocabulary(spec)
    moved = [text for text, id_ in ids.items() if truth.get(text, id_) != id_ and text not in added]
    absent = ids.keys() - truth.keys()
    if moved or len(absent) > len(ids) / 100:
        text = moved[0] if moved else min(absent)
        message = (
            f"It disagrees with tokenizer.json on {len(moved) + len(absent):,} tokens: {text!r} is "
            f"{ids[text]} here and {truth.get(text, 'absent')} there. "
            "Remove the file that does not belong to this model."
        )
        raise Refused(Check.FOREIGN_VOCABULARY, name, message)


def _nothing_to_read(source: FolderFiles, damage: dict[str, str]) -> Refused:
    for name, reason in damage.items():
        message = f"{reason} No other vocabulary is sound. {FETCH_AGAIN} {ELSEWHERE}"
        return Refused(Check.DAMAGED_VOCABULARY, name, message)
    for name, partner in ((MERGES, VOCAB), (VOCAB, MERGES)):
        if partner in source:
            message = f"It is missing, and {partner} is not enough. {FETCH_AGAIN} {ELSEWHERE}"
            return Refused(Check.MISSING_VOCABULARY, name, message)
    message = (
        "There is no tokenizer.json, tokenizer.model, tekken.json, or vocab.json with merges.txt. "
        f"Copy one from where the model came. {ELSEWHERE}"
    )
    return Refused(Check.MISSING_VOCABULARY, TOKENIZER_JSON, message)
