"""The chat template: its markers are tokens, it writes one BOS, and we know what ends a turn."""

import re
from contextlib import suppress
from pathlib import Path

from launcher.model.reading import Damaged, read_bytes
from launcher.preflight.checks.special_tokens import keep_whole
from launcher.preflight.draft import SETTINGS, Draft
from launcher.preflight.findings import Check, Refused
from launcher.tokenizer.probes import encode_all
from launcher.tokenizer.value import NAMED_TEMPLATES, PROCESSOR_TEMPLATE, TEMPLATE, chat_templates

QUESTION, ANSWER = "Which way?", "To the north."
DIALOGUE = [{"role": "user", "content": QUESTION}, {"role": "assistant", "content": ANSWER}]
MARKER = re.compile(r"<[|｜][^\s<>|｜]{1,64}[|｜]>|<(?:start|end)_of_turn>")
# These are single tokens in every model that uses them. Others, like <|user|>, may be plain text.
ALWAYS_TOKENS = re.compile(r"<\|?(im_(start|end|sep)|eot_id|\w+_header_id|\w+_of_turn)\|?>")
PRINTS_BOS = re.compile(r"\{\{-?\s*bos_token\s*-?\}\}")


def check_own_template(draft: Draft, *, replaced: bool) -> str | None:
    """Check the folder's template, and return it. One that is to be `replaced` may be broken."""
    source = draft.source
    names = [n for n in source.paths if n == TEMPLATE or n.startswith(f"{NAMED_TEMPLATES}/")]
    file = names[-1] if names else SETTINGS
    try:
        try:
            draft.templates = {name: _without_bom(source.read(name)) for name in names}
            _read_processor_template(draft)
            templates = chat_templates(draft.templates, draft.settings)
            if not all(isinstance(text, str) for text in templates.values()):
                raise TypeError
        except (Damaged, UnicodeError, TypeError, KeyError) as error:
            reason = error if isinstance(error, Damaged) else "The chat template is not text."
            raise _broken(file, str(reason)) from error
        if template := templates.get("default"):
            template = _check(draft, TEMPLATE if TEMPLATE in names else SETTINGS, template)
    except Refused:
        if replaced:
            return None
        raise
    return template


def _read_processor_template(draft: Draft) -> None:
    """Older multimodal models keep a template for their processor, and may have no other."""
    stored = draft.source.settings(PROCESSOR_TEMPLATE, draft.findings)
    if not isinstance(template := stored.get("chat_template"), str):
        return
    if chat_templates(draft.templates, draft.settings).get("default", template) == template:
        _store(draft, template)  # processors read this file too
    else:
        draft.processor_template = draft.source.read(PROCESSOR_TEMPLATE)


def _without_bom(content: bytes) -> bytes:
    """Drop an editor's byte-order mark, which the template would print in every prompt."""
    return content.decode("utf-8-sig").encode()


def _broken(file: str, reason: str) -> Refused:
    remedy = "Correct it, or set `tokenizer.chat_template` to alpaca, chatml or a .jinja file."
    return Refused(Check.CHAT_TEMPLATE, file, f"{reason} {remedy}")


def choose_template(draft: Draft, own: str | None, choice: str) -> None:
    """Install the template that a run trains with, so that inference gets the same prompts."""
    from launcher.tokenizer.template import BUNDLED, bundled_template

    if choice == "auto" and own:
        template, choice = own, TEMPLATE if draft.templates else SETTINGS
    else:
        choice = "alpaca" if choice == "auto" else choice
        try:
            template = (
                bundled_template(choice)
                if choice in BUNDLED
                else _without_bom(read_bytes(Path(choice).expanduser())).decode()
            )
        except (Damaged, UnicodeError) as error:
            reason = "It is neither a bundled template nor a readable UTF-8 file."
            raise _broken(choice, reason) from error
        draft.templates.clear()
        draft.processor_template = None
        draft.settings.pop("chat_template", None)
        _store(draft, template)
        template = _check(draft, choice, template)
        message = "The recipe chooses the template." if own else "The model has no template."
        draft.findings.note(Check.CHAT_TEMPLATE, TEMPLATE, message, own and "its own", choice)
    if _lacks_bos(draft, template):
        _store(draft, "{{- bos_token }}" + template)


def _store(draft: Draft, template: str) -> None:
    """transformers ignores the settings' templates once there is a file, so all move to files."""
    for name, text in chat_templates({}, draft.settings if not draft.templates else {}).items():
        if re.fullmatch(r"[\w-]+", str(name)) and name != "default":
            draft.templates[f"{NAMED_TEMPLATES}/{name}.jinja"] = text.encode()
    draft.settings.pop("chat_template", None)
    draft.templates[TEMPLATE] = template.encode()


def _render(draft: Draft, template: str, file: str = TEMPLATE) -> tuple[str, str] | None:
    """A finished dialogue and a prompt; None if the template wants messages of another kind."""
    from launcher.tokenizer.template import ChatTemplate, TemplateOverLimit, TemplateRejected

    named = {k: v for k, v in draft.settings.items() if k.endswith("_token") and isinstance(v, str)}
    try:
        compiled = ChatTemplate(template, named)
    except TemplateRejected as error:
        raise _broken(file, f"{str(error).capitalize()}.") from error
    for opening in ([], [{"role": "system", "content": "Be brief."}]):
        try:
            prompt = compiled.render(opening + DIALOGUE[:1], add_generation_prompt=True)
            whole = compiled.render(opening + DIALOGUE)
            (prompt + whole).encode()
            return whole, prompt
        except UnicodeError as error:
            raise _broken(file, "It prints half of a surrogate pair, which is not text.") from error
        except TemplateOverLimit as error:
            raise _broken(file, f"{str(error).capitalize()}.") from error
        except TemplateRejected:
            continue
    return None


def _lacks_bos(draft: Draft, template: str) -> bool:
    bos, rendered = draft.settings.get("bos_token"), _render(draft, template)
    adds_bos = bos and draft.backend.encode("").tokens[:1] == [bos]
    return bool(adds_bos and rendered and not rendered[1].lstrip().startswith(str(bos)))


def _check(draft: Draft, file: str, template: str) -> str:
    rendered = _render(draft, template, file)
    if rendered is None or ANSWER not in rendered[0]:
        message = "It does not render a plain question and answer, so its markers are unchecked."
        draft.findings.note(Check.CHAT_TEMPLATE, file, message)
        return template
    text, tail = "\n".join(rendered), rendered[0].rpartition(ANSWER)[2].lstrip()
    opens_tail = MARKER.match(tail)
    ends_in_token = any(token.strip() and token in tail for token in draft.added)
    for marker in dict.fromkeys(MARKER.findall(text)):
        meant = marker in draft.ids or ALWAYS_TOKENS.fullmatch(marker)
        if marker not in draft.added and (meant or (opens_tail and not ends_in_token)):
            problem = "is not matched whole" if marker in draft.ids else "is not in the vocabulary"
            id_ = draft.add(marker)["id"]
            draft.findings.repair(Check.MARKER_SPLIT, file, f"{marker} {problem}.", None, id_)

    printed = [token for token in draft.added if token.strip() and token in text]
    keep_whole(draft, [token for token in printed if token[0] in "<["])
    added = {token["id"]: token for token in draft.added.values() if token["content"].strip()}
    whole, closing = encode_all(draft.backend, [text, tail])
    draft.marker_ids |= added.keys() & whole
    draft.needed_ids |= draft.marker_ids
    closing = [id_ for id_ in closing if id_ in added]
    draft.turn_end_ids += ([id_ for id_ in closing if added[id_]["special"]] or closing)[:1]
    return _check_bos(draft, file, template, rendered[1])


def _check_bos(draft: Draft, file: str, template: str, prompt: str) -> str:
    bos = draft.settings.get("bos_token")
    if bos and prompt.startswith(bos * 2):
        with suppress(Refused):
            repaired = PRINTS_BOS.sub("{{- '' }}", template, count=1)
            if (rendered := _render(draft, repaired)) and rendered[1] == prompt.removeprefix(bos):
                _store(draft, repaired)
                draft.findings.repair(Check.BOS_COUNT, file, "The template writes BOS twice.", 2, 1)
                return repaired
        draft.findings.note(Check.BOS_COUNT, file, "The template writes BOS twice. Remove one.")
    elif file in (SETTINGS, TEMPLATE) and _lacks_bos(draft, template):
        message = "The chat template omits BOS, which this tokenizer expects. Training will add it."
        draft.findings.note(Check.BOS_COUNT, file, message)
    return template
