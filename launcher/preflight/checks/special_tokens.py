"""Special tokens: which they are, that each encodes as one id, and which are added to a text."""

import re

from launcher.model.config import text_values
from launcher.model.reading import Json, is_id
from launcher.preflight.checks.vocabulary import TEKKEN, TOKENIZER_JSON
from launcher.preflight.draft import NAMES_MAP, SETTINGS, Draft
from launcher.preflight.findings import Check, Refused
from launcher.preflight.stock import default_tokens
from launcher.tokenizer.probes import encode_all
from launcher.tokenizer.spec import library_errors, set_wrapping

USUAL = {
    "bos_token": ("<s>", "<bos>", "<|begin_of_text|>", "<|startoftext|>"),
    "eos_token": ("</s>", "<eos>", "<|end_of_text|>", "<|endoftext|>"),
    "unk_token": ("<unk>",),
    "pad_token": (),
}
LLAMA_NAMES = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"}
LLAMA3_BOS = "<|begin_of_text|>"
ESSENTIAL = ("bos_token", "eos_token", "unk_token")
EXTRA = "additional_special_tokens"


def token_text(value: object) -> str | None:
    value = value.get("content") if isinstance(value, dict) else value
    return value if isinstance(value, str) else None


def check_named_tokens(draft: Draft, tokenizer_class: str, config: Json) -> None:
    settings = draft.settings
    names_map = draft.source.settings(NAMES_MAP, draft.findings, replaceable=True)
    # transformers reads the map only for folders older than `added_tokens_decoder`.
    mapped = {} if "added_tokens_decoder" in settings else names_map
    declared = default_tokens(tokenizer_class) | settings | mapped
    others = [
        key for key in declared if key.endswith("_token") and token_text(declared[key]) is not None
    ]
    # True if the settings list every special token, so that a missing one is really unset.
    complete = draft.vocabulary.origin == TOKENIZER_JSON and "eos_token" in declared
    for role in dict.fromkeys([*USUAL, *others]):
        loaded, own = token_text(declared.get(role)), token_text(settings.get(role))
        ids = _ids(config, role)
        new: str | None
        text = own if own in draft.ids and draft.ids.get(loaded or "") not in ids else loaded
        if role == "pad_token" and text and (role in settings or role in mapped):
            new = text  # if it is not in the vocabulary, transformers appends it, and so do we
        elif text in draft.ids and text and not _is_misplaced(draft, role, text):
            new = text
        elif role in ESSENTIAL and (
            role == "eos_token" or text is not None or not (complete or role in declared)
        ):
            new = _recover(draft, role, text, ids, token_text(names_map.get(role)))
        else:
            new = None
        if new != loaded:
            problem = "not set" if loaded is None else "not the model's" if loaded else "empty"
            file = NAMES_MAP if role in mapped else SETTINGS
            draft.findings.repair(Check.SPECIAL_TOKENS, file, f"{role} is {problem}.", loaded, new)
        elif new != own and (own or settings.get(role)):
            message = f"{role} is malformed, or differs from that of {NAMES_MAP}."
            draft.findings.repair(Check.SPECIAL_TOKENS, SETTINGS, message, settings[role], new)
        if new:
            draft.add(new)["special"] = True
        if new or role in declared:
            settings[role] = new
    _check_extra_tokens(draft, mapped)
    draft.close_gaps(SETTINGS)


def _ids(config: Json, role: str) -> list[int]:
    value = text_values(config).get(f"{role}_id", config.get(f"{role}_id"))
    return [id_ for id_ in (value if isinstance(value, list) else [value]) if is_id(id_)]


def _native_names(draft: Draft) -> dict[str, str]:
    if draft.vocabulary.pieces:
        return draft.vocabulary.pieces.named_tokens
    return LLAMA_NAMES if set(LLAMA_NAMES.values()) <= draft.added.keys() else {}


def _is_misplaced(draft: Draft, role: str, text: str) -> bool:
    """Whether `text` is known to have another role, such as </s> declared as BOS."""
    native = _native_names(draft)
    if not draft.vocabulary.pieces and text == "</s>":
        return False  # OPT really uses it as BOS
    return native.get(role, text) != text and text in native.values() and native[role] in draft.ids


def _recover(
    draft: Draft, role: str, text: str | None, ids: list[int], mapped: str | None
) -> str | None:
    """Find a role's token in the vocabulary, special_tokens_map.json or config.json."""
    by_id = [draft.text_of(id_) for id_ in ids]
    special_by_id = [found for found in by_id if found in draft.added]
    for candidate in (_native_names(draft).get(role), mapped, *special_by_id, *USUAL[role]):
        if candidate and candidate in draft.ids:
            return candidate
    # A rank file has no special tokens, and config.json may be all that knows their ids.
    if ids and by_id[0] is None and role != "unk_token":
        return draft.add(text or USUAL[role][-1], ids[0])["content"]
    if role == "eos_token" and not text:
        message = "No file says which token ends a text. Set eos_token."
        raise Refused(Check.SPECIAL_TOKENS, SETTINGS, message)
    return text if role == "eos_token" else None


def _check_extra_tokens(draft: Draft, mapped: Json) -> None:
    settings = draft.settings
    lists = [
        values.get(key) for values in (settings, mapped) for key in (EXTRA, "extra_special_tokens")
    ]
    texts = [token_text(token) for tokens in lists if isinstance(tokens, list) for token in tokens]
    extra = list(dict.fromkeys(text for text in texts if text))
    named = settings.get("extra_special_tokens")
    if isinstance(named, dict):
        named = {role: text for role, token in named.items() if (text := token_text(token))}
        settings["extra_special_tokens"] = named
    elif settings.pop("extra_special_tokens", None) is not None:
        message = "extra_special_tokens is a list, where transformers 4 expects a mapping."
        draft.findings.repair(Check.NOT_PORTABLE, SETTINGS, message, "extra_special_tokens", EXTRA)
    if extra or EXTRA in settings:
        settings[EXTRA] = extra
    for text in (*extra, *(named.values() if isinstance(named, dict) else ())):
        draft.add(text)


def keep_whole(draft: Draft, texts: list[str]) -> None:
    """Clear `normalized` and `single_word` where they split a token that follows a word."""
    backend = draft.backend
    for text in texts:
        token = draft.added[text]
        flags = {flag: True for flag in ("normalized", "single_word") if token[flag]}
        if flags and token["id"] not in encode_all(backend, [f"word{text}word"])[0]:
            cleared = dict.fromkeys(flags, False)
            token.update(cleared)
            message = f"{text} splits into pieces when it directly follows text."
            draft.findings.repair(Check.MARKER_SPLIT, TOKENIZER_JSON, message, flags, cleared)


def check_bos_and_eos(draft: Draft) -> None:
    """Plain encoding starts with one BOS if the model uses one, and does not end with EOS."""
    settings, stored = draft.settings, draft.vocabulary.origin == TOKENIZER_JSON
    bos, eos = settings.get("bos_token"), settings.get("eos_token")
    try:
        with library_errors():
            encoding = draft.backend.encode("a")
    except ValueError as error:
        message = f"Its post-processor is broken: {error}. Download it again."
        raise Refused(Check.DAMAGED_VOCABULARY, TOKENIZER_JSON, message) from error
    mask = encoding.special_tokens_mask
    start = mask.index(0) if 0 in mask else len(mask)
    before = encoding.tokens[:start]
    after = [
        text for text, added in zip(encoding.tokens[start:], mask[start:], strict=True) if added
    ]

    wanted = settings.get("add_bos_token")
    if not isinstance(wanted, bool):
        # These formats do not say, and the Llama and Mistral models that use them expect BOS.
        vocabulary = draft.vocabulary
        by_convention = bool(vocabulary.pieces) or vocabulary.origin == TEKKEN or bos == LLAMA3_BOS
        wanted = bos in before or (by_convention and not stored)
    first = [bos] if bos and wanted else []
    new_before = first + [text for text in before if text != bos and text in draft.ids]
    new_after = [text for text in after if text != eos and text in draft.ids]
    if first and before == new_before[1:] + first:
        new_before = before
    old_ids, new_ids = encoding.ids[:start], [draft.ids[text] for text in new_before]
    if stored and old_ids != new_ids:
        message = f"Plain encoding starts with {before}, where the model expects {new_before}."
        draft.findings.repair(Check.BOS_COUNT, TOKENIZER_JSON, message, old_ids, new_ids)
    if after != new_after or settings.get("add_eos_token"):
        file = TOKENIZER_JSON if after != new_after else SETTINGS
        draft.findings.repair(
            Check.EOS_APPENDED, file, f"{eos} is appended to every text.", True, False
        )
    if old_ids != new_ids or after != new_after:
        set_wrapping(draft.spec, new_before, new_after)
    if "add_bos_token" in settings or not stored:
        settings["add_bos_token"] = bool(first)
    if "add_eos_token" in settings:
        settings["add_eos_token"] = False


def check_pad_token(draft: Draft) -> None:
    pad = draft.settings.get("pad_token")
    ends = {draft.id_of("eos_token"), *draft.turn_end_ids}
    if not pad or draft.ids[pad] not in ends:
        return
    taken = ends | draft.marker_ids | {draft.id_of("bos_token")}
    free = [
        text for text, token in draft.added.items() if token["special"] and token["id"] not in taken
    ]
    hints = (r"[^a-z]pad(ding)?[^a-z]", r"unk", r"reserved|unused|extra", r"end_?of_?text")
    named = (text for hint in hints for text in free if re.search(hint, text, re.I))
    draft.settings["pad_token"] = new = next(named, None)
    message = f"pad_token is {pad}, which also ends a text or a turn."
    draft.findings.repair(Check.PAD_TOKEN, SETTINGS, message, pad, new)
