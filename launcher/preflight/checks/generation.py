"""The ids in config.json and generation_config.json, and generation's other settings."""

from typing import Any

from launcher.model.config import CONFIG, quietly, text_values
from launcher.model.reading import Json, is_id
from launcher.preflight.checks.config import ID_KEYS
from launcher.preflight.draft import Draft
from launcher.preflight.findings import Check, Findings
from launcher.preflight.folder import FolderFiles

GENERATION = "generation_config.json"
# In config.json these are about the model's forward pass or the file, not about generating.
NOT_INHERITED = ("use_cache", "output_attentions", "output_hidden_states", "transformers_version")


def check_generation(
    source: FolderFiles, values: Json, config: Any, draft: Draft, rows: int
) -> Json:
    """Repair the ids in config.json's `values`, and return a sound generation config."""
    from transformers import GenerationConfig

    stored = source.settings(GENERATION, draft.findings, replaceable=True)
    # A key that is left out takes the class's default, which need not fit this vocabulary.
    ids = {key: getattr(config and config.get_text_config(), key, None) for key in ID_KEYS}
    nested = text_values(values)
    for holder in [values] if nested is values else [nested, values]:  # the outer ids win
        before = ids | {key: holder[key] for key in ID_KEYS if key in holder}
        ids = dict(before)
        _check_ids(ids, CONFIG, draft, rows)
        if not stored and (holder is values or "eos_token_id" not in values):
            _check_stops(ids, CONFIG, draft)
        holder.update({key: value for key, value in ids.items() if value != before[key]})

    generation = stored
    if stored:
        _check_ids(generation, GENERATION, draft, rows)
        _check_stops(generation, GENERATION, draft)
    else:  # transformers would derive it from config.json
        keys = [key for key in GenerationConfig().to_dict() if key not in NOT_INHERITED]
        inherited = {key: values.get(key) for key in keys if not key.startswith("_")} | ids
        generation = {key: value for key, value in inherited.items() if value is not None}
    _check_flags(generation, GENERATION if stored else CONFIG, draft.findings)
    return generation


def _as_list(value: object) -> list:
    return list(value) if isinstance(value, list) else [] if value is None else [value]


def _check_ids(values: Json, file: str, draft: Draft, rows: int) -> None:
    def change(check: Check, key: str, problem: str, new: object) -> None:
        draft.findings.repair(check, file, f"{key} {problem}.", values.get(key), new)
        values[key] = new

    def in_range(id_: object) -> bool:
        return is_id(id_) and id_ < rows

    bos, eos, pad, unk = (draft.id_of(f"{role}_token") for role in ("bos", "eos", "pad", "unk"))
    old = values.get("bos_token_id")
    if old is not None and (not in_range(old) or bos not in (None, old)):
        change(Check.SPECIAL_TOKEN_IDS, "bos_token_id", "is not the tokenizer's BOS", bos)

    stops = _as_list(values.get("eos_token_id"))
    added = {token["id"] for token in draft.added.values()}
    never = {bos, unk} - {eos, *draft.turn_end_ids}
    if len(stops) > 1 and eos in stops:  # a list with EOS in it may name ordinary tokens too
        never, added = never - {unk}, set(range(rows))
    sound = [id_ for id_ in stops if in_range(id_) and id_ in added - never]
    if sound != stops:
        sound = sound or [eos]
        problem = "names a token that does not end a text"
        change(Check.SPECIAL_TOKEN_IDS, "eos_token_id", problem, sound if sound[1:] else sound[0])

    old = values.get("pad_token_id")
    if old is not None and not in_range(old):
        change(Check.PAD_TOKEN, "pad_token_id", "is not the id of a token", pad)
    elif old is not None and file == CONFIG and old != pad:
        # config.json's id becomes the embedding's padding_idx, whose row gets no gradient.
        ordinary = old < draft.end and not any(t["id"] == old for t in draft.added.values())
        if ordinary or old in (eos, *draft.turn_end_ids):
            change(Check.PAD_TOKEN, "pad_token_id", "is a token that the model must learn", pad)


def _check_stops(values: Json, file: str, draft: Draft) -> None:
    old = values.get("eos_token_id")
    stops = list(dict.fromkeys([*_as_list(old), draft.id_of("eos_token"), *draft.turn_end_ids]))
    if missing := [id_ for id_ in stops if id_ not in _as_list(old)]:
        values["eos_token_id"] = stops if stops[1:] else stops[0]
        message = f"Generation does not stop on {', '.join(map(str, map(draft.text_of, missing)))}."
        draft.findings.repair(Check.STOP_TOKEN, file, message, old, values["eos_token_id"])


def _check_flags(values: Json, file: str, findings: Findings) -> None:
    """Keep as many settings as transformers accepts together."""

    def remove(key: str, problem: str) -> None:
        findings.repair(Check.GENERATION_CONFIG, file, f"{key} {problem}.", values.pop(key), None)

    # transformers accepts any temperature here, and fails on it when it generates.
    temperature = values.get("temperature")
    greedy = temperature is not None and not (type(temperature) in (int, float) and temperature > 0)
    if greedy:
        remove("temperature", "is not above zero, which means greedy decoding")
        if values.get("do_sample"):
            remove("do_sample", "has no effect in greedy decoding")
    rejected = _rejected(values)
    unset = values.get("do_sample") is None and not greedy
    if rejected and unset and (sampling := rejected - _rejected(values | {"do_sample": True})):
        message = f"{min(sampling)} is set, and do_sample is not."
        findings.repair(Check.GENERATION_CONFIG, file, message, None, {"do_sample": True})
        values["do_sample"] = True
        rejected -= sampling
    for key in sorted(rejected):
        remove(key, "is invalid, or has no effect beside the other settings")


def _rejected(values: Json) -> set[str]:
    if _is_valid(values):
        return set()
    accepted: Json = {}
    for key in [*values, *values]:  # twice, because one setting can make an earlier one valid
        if key not in accepted and _is_valid(accepted | {key: values[key]}):
            accepted[key] = values[key]
    return values.keys() - accepted.keys()


def _is_valid(values: Json) -> bool:
    from transformers import GenerationConfig

    try:
        with quietly():
            GenerationConfig(**values).validate(strict=True)
    except (ValueError, TypeError, AttributeError):
        return False
    return True
