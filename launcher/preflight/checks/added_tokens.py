"""Added tokens are declared in up to three files. Bring them into tokenizer.json, at their ids."""

import re

from launcher.model.reading import Json, is_id
from launcher.preflight.checks.vocabulary import MODEL, TOKENIZER_JSON
from launcher.preflight.draft import ADDED, SETTINGS, Draft
from launcher.preflight.findings import Check, Refused
from launcher.tokenizer.spec import MATCHING_FLAGS, model_vocabulary


def check_added_tokens(draft: Draft) -> None:
    _check_stored(draft)
    owners = {id_: text for text, id_ in draft.ids.items()}
    gap_file = draft.vocabulary.origin
    for file, id_, text, flags in _declarations(draft):
        if text not in draft.ids and id_ in owners and _rename(draft, owners[id_], text):
            owners[id_] = text
        if draft.ids.get(text, id_) != id_ or owners.get(id_, text) != text:
            message = f"It gives {text!r} the id {id_}, which {draft.vocabulary.origin} does not."
            draft.findings.repair(Check.ADDED_TOKEN_IDS, file, message, id_, draft.ids.get(text))
            if text not in draft.ids:
                continue
        if text not in draft.ids:
            owners[id_], gap_file = text, file
        _declare(draft, file, id_, text, flags)
    if gaps := draft.close_gaps(gap_file):
        message = f"No token has the id {gaps[0]}, so the added tokens after it would move down."
        filled = f"placeholders at {len(gaps)} unused ids"
        draft.findings.repair(Check.ADDED_TOKEN_IDS, gap_file, message, None, filled)


def _check_stored(draft: Draft) -> None:
    """The tokenizers library ignores an added token's id if its text is in the vocabulary."""
    model = model_vocabulary(draft.spec)
    taken = set(model.values())
    draft.spec["added_tokens"] = list(draft.added.values())
    for text, token in draft.added.items():
        clashes = text not in model and token["id"] in taken
        id_ = draft.end if clashes else draft.ids[text]
        if id_ != token["id"]:
            message = f"The added token {text!r} is listed at an id that it would not get."
            draft.findings.repair(Check.ADDED_TOKEN_IDS, TOKENIZER_JSON, message, token["id"], id_)
            token["id"] = draft.ids[text] = id_
            draft.end = max(draft.end, id_ + 1)
        taken.add(id_)


def _declarations(draft: Draft) -> list[tuple[str, int, str, Json]]:
    decoder = draft.settings.get("added_tokens_decoder") or {}
    replaceable = bool(decoder) or draft.vocabulary.origin == TOKENIZER_JSON
    legacy = draft.source.settings(ADDED, draft.findings, replaceable=replaceable)
    declared: list[tuple[str, int, str, Json]] = []
    for key, token in decoder.items() if isinstance(decoder, dict) else [("", None)]:
        numbered = key.isascii() and key.isdecimal() and len(key) < 10
        if not (numbered and isinstance(token, dict) and isinstance(token.get("content"), str)):
            message = f"added_tokens_decoder is malformed at {key!r}. Download the file again."
            raise Refused(Check.DAMAGED_SETTINGS, SETTINGS, message)
        declared.append((SETTINGS, int(key), token["content"], token))
    for text, id_ in legacy.items():
        if not is_id(id_):
            raise Refused(Check.DAMAGED_SETTINGS, ADDED, f"{text!r} has no id. Correct the file.")
        declared.append((ADDED, id_, text, {}))
    return [declaration for declaration in declared if declaration[2]]


def _rename(draft: Draft, old: str, new: str) -> bool:
    """Rename a SentencePiece placeholder, such as <unused0>, as the settings ask."""
    pieces = draft.vocabulary.pieces
    if not pieces or draft.vocabulary.origin != MODEL or old in pieces.named_tokens.values():
        return False
    id_, vocab = draft.ids[old], draft.spec["model"]["vocab"]
    placeholder = old not in pieces.ordinary or re.fullmatch(r"[<\[][\w|]{5,}[>\]]", old)
    if not placeholder or id_ >= len(pieces.pieces) or pieces.processor.is_byte(id_):
        return False
    if isinstance(vocab, dict):
        vocab[new] = vocab.pop(old)
        if old in pieces.ordinary:
            merges = draft.spec["model"]["merges"]
            merges[:] = [merge for merge in merges if old not in (*merge, "".join(merge))]
    else:
        vocab[id_][0] = new
    draft.ids[new] = draft.ids.pop(old)
    if old in draft.added:
        draft.spec["added_tokens"].remove(draft.added.pop(old))
    draft.add(new)
    return True


def _declare(draft: Draft, file: str, id_: int, text: str, flags: Json) -> None:
    pieces, converted = draft.vocabulary.pieces, draft.vocabulary.origin == MODEL
    matching = {flag: flags[flag] is True for flag in MATCHING_FLAGS if flag in flags}
    if text not in draft.added:
        if pieces and text in pieces.user_defined and not flags.get("special"):
            return  # it is one id already, and an added token would be followed by a dummy prefix
        token = draft.add(text, id_, special=flags.get("special") is True)
        token.update(matching | ({"normalized": False} if converted else {}))
        return
    token = draft.added[text]
    stored = {flag: token[flag] for flag in matching}
    if stored != matching and draft.vocabulary.origin == TOKENIZER_JSON:
        message = f"It matches {text!r} by other rules than tokenizer.json does."
        draft.findings.repair(Check.ADDED_TOKEN_IDS, file, message, matching, stored)
