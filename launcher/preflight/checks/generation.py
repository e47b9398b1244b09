"""The ids in config.json and generation_config.json, and generation's other settings."""

from launcher.model.reading import is_id
from launcher.preflight.checks.config import CONFIG, text_config, with_defaults
from launcher.preflight.draft import Draft
from launcher.preflight.findings import Check, Findings, Json
from launcher.preflight.folder import FolderFiles

GENERATION = "generation_config.json"
ID_KEYS = ("bos_token_id", "eos_token_id", "pad_token_id")
# Each with the value at which it does nothing.
SAMPLING = {"temperature": 1.0, "top_p": 1.0, "top_k": 50, "typical_p": 1.0, "min_p": None}
SAMPLING |= {"top_h": None, "epsilon_cutoff": 0.0, "eta_cutoff": 0.0}
BEAMS = {"early_stopping": False, "length_penalty": 1.0}
COUNTS = ("max_new_tokens", "max_length", "num_beams", "num_return_sequences")
OUTPUTS = ("output_attentions", "output_hidden_states", "output_scores", "output_logits")
CACHES = ("static", "offloaded_static", "dynamic", "offloaded", "quantized", "paged", "hybrid")
CACHES_OLD = ("sliding_window", "hybrid_chunked", "offloaded_hybrid", "offloaded_hybrid_chunked")


def check_generation(source: FolderFiles, config: Json, draft: Draft, rows: int) -> Json:
    """Mend the ids in `config`, and return a sound generation config."""
    findings = draft.findings
    stored = source.settings(GENERATION, findings, replaceable=True)
    holder = config if "eos_token_id" in config else text_config(config)
    # A key that is left out takes the model type's default, which need not fit this vocabulary.
    effective = with_defaults(config) | holder
    ids = {key: effective.get(key) for key in ID_KEYS}
    before = dict(ids)
    _check_ids(ids, CONFIG, draft, rows)
    if not stored:
        _check_stops(ids, CONFIG, draft)
    holder.update({key: value for key, value in ids.items() if value != before[key]})

    generation = stored
    if stored:
        _check_ids(generation, GENERATION, draft, rows)
        _check_stops(generation, GENERATION, draft)
    else:  # transformers would derive it from config.json
        legacy = {
            key: config[key] for key in (*SAMPLING, *BEAMS, *COUNTS, "do_sample") if key in config
        }
        generation = {key: value for key, value in (ids | legacy).items() if value is not None}
    _check_flags(generation, GENERATION if stored else CONFIG, findings)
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
    if len(stops) > 1 and eos in stops:  # a list that has EOS was written with care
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
        # The model freezes this row. Generation merely pads with it, which is harmless.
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
    def remove(key: str, problem: str) -> None:
        findings.repair(Check.GENERATION_CONFIG, file, f"{key} {problem}.", values.pop(key), None)

    def active(neutral: Json) -> list[str]:
        return [key for key, value in neutral.items() if values.get(key) not in (None, value)]

    for key in active(dict.fromkeys(COUNTS)):
        if not (is_id(values[key]) and values[key] > 0):
            remove(key, "is not a positive whole number")
    for key in active(SAMPLING):
        if type(values[key]) not in (int, float):
            remove(key, "is not a number")
    if values.get("temperature") is not None and values["temperature"] <= 0:
        remove("temperature", "is not above zero, which means greedy decoding")
        for key in active(SAMPLING | {"do_sample": False}):
            remove(key, "has no effect in greedy decoding")
    if (sampling := active(SAMPLING)) and values.get("do_sample") is not True:
        if values.get("do_sample") is False:
            for key in sampling:
                remove(key, "is set, and do_sample is false")
        else:
            message = f"{sampling[0]} is set, and do_sample is not."
            findings.repair(Check.GENERATION_CONFIG, file, message, None, {"do_sample": True})
            values["do_sample"] = True
    beams = values.get("num_beams") or 1
    if values.get("early_stopping") not in (None, True, False, "never"):
        remove("early_stopping", "is not true, false or never")
    for key in active(BEAMS) if beams == 1 else []:
        remove(key, "is set, and there is only one beam")
    if (values.get("num_return_sequences") or 1) > beams and (
        beams > 1 or not values.get("do_sample")
    ):
        remove("num_return_sequences", "asks for more than the search gives")
    if values.get("cache_implementation") not in (None, *CACHES, *CACHES_OLD):
        remove("cache_implementation", "names no cache")
    if values.get("use_cache") is False:
        for key in active({"cache_implementation": None, "cache_config": None}):
            remove(key, "is set, and use_cache is false")
    if values.get("return_dict_in_generate") is not True:
        for key in active(dict.fromkeys(OUTPUTS, False)):
            remove(key, "is set, and return_dict_in_generate is not")
