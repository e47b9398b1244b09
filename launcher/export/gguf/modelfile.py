"""An Ollama Modelfile. Ollama's templates are Go's, so the model's Jinja one is translated.

The translation is by observation: render chats of marker texts, take what stands between the
markers, and check that those pieces rebuild a longer chat exactly.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from launcher.tokenizer import Tokenizer
from launcher.tokenizer.template import ChatTemplate, TemplateRejected

SYSTEM = "Zq0system"
TURNS = ["Zq1question", "Zq2answer", "Zq3question", "Zq4answer", "Zq5question"]
UNTRANSLATED = (
    "The chat template has no equal in Ollama's template language, so the Modelfile has none. "
    "Add a TEMPLATE before you use it. llama.cpp reads the original from the GGUF file."
)
SYSTEM_MOVED = (
    "In Ollama a system prompt stands before the first question; "
    "the model's template puts it elsewhere in a chat of several turns."
)


@dataclass(frozen=True)
class Delimiters:
    """The fixed text around the messages of a chat."""

    start: str  # where there is no system prompt
    before_system: str
    after_system: str
    after_question: str
    after_answer: str
    after_last_question: str

    def render(self, system: str | None, turns: Sequence[str]) -> str:
        text = self.before_system + system + self.after_system if system else self.start
        for position, turn in enumerate(turns[:-1]):
            text += turn + (self.after_answer if position % 2 else self.after_question)
        return text + turns[-1] + self.after_last_question


def modelfile(
    gguf_name: str, tokenizer: Tokenizer, stop_ids: Sequence[int], system: str | None
) -> tuple[str, list[str]]:
    """The file's text, and notes on where Ollama will differ from training."""
    lines = [f"FROM ./{gguf_name}"]
    notes: list[str] = []
    if tokenizer.chat_template is not None:
        delimiters, notes = observe_delimiters(tokenizer)
        lines += [f"# {note}" for note in notes]
        if delimiters:
            lines.append(f'TEMPLATE """{_go_template(delimiters, system)}"""')
    for stop in map(tokenizer.backend.id_to_token, stop_ids):
        if stop and stop.isprintable() and '"' not in stop:  # a Modelfile has no escapes
            lines.append(f'PARAMETER stop "{stop}"')
    return "\n".join(lines) + "\n", notes


def observe_delimiters(tokenizer: Tokenizer) -> tuple[Delimiters | None, list[str]]:
    template = ChatTemplate(tokenizer.chat_template or "", tokenizer.named_tokens)
    bos = tokenizer.named_tokens["bos_token"] if tokenizer.adds_bos else ""  # Ollama adds it

    def render(system: str | None, count: int) -> str:
        messages = [{"role": "system", "content": system}] if system else []
        for position, turn in enumerate(TURNS[:count]):
            messages.append({"role": "assistant" if position % 2 else "user", "content": turn})
        try:
            return template.render(messages, add_generation_prompt=True).removeprefix(bos)
        except TemplateRejected:
            return ""

    between = re.split("|".join(TURNS), render(None, 3))
    if len(between) != 4:
        return None, [UNTRANSLATED]
    start, *after = between
    around = render(SYSTEM, 1).partition(TURNS[0])[0].split(SYSTEM)
    has_system = len(around) == 2  # where the template has no such role, it leads the question
    delimiters = Delimiters(start, *(around if has_system else (start, "\n\n")), *after)
    if any(delimiters.render(None, TURNS[:count]) != render(None, count) for count in (1, 3, 5)):
        return None, [UNTRANSLATED]
    moved = has_system and delimiters.render(SYSTEM, TURNS) != render(SYSTEM, len(TURNS))
    return delimiters, [SYSTEM_MOVED] if moved else []


def _go_template(delimiters: Delimiters, system: str | None) -> str:
    def show(text: str) -> str:
        return "{{ " + _go_string(text) + " }}"

    lines = [
        "{{- $system := " + (f"or .System {_go_string(system)}" if system else ".System") + " }}",
        "{{- if $system }}"
        + (show(delimiters.before_system) + "{{ $system }}" + show(delimiters.after_system)),
        "{{- else }}" + show(delimiters.start),
        "{{- end }}",
        "{{- range $i, $message := .Messages }}",
        "{{- $last := eq (len (slice $.Messages $i)) 1 }}",
        '{{- if eq .Role "assistant" }}{{ .Content }}',
        "{{- if not $last }}" + show(delimiters.after_answer) + "{{ end }}",
        '{{- else if ne .Role "system" }}{{ .Content }}',
        "{{- if $last }}" + show(delimiters.after_last_question),
        "{{- else }}" + show(delimiters.after_question) + "{{ end }}",
        "{{- end }}",
        "{{- end }}",
    ]
    return "\n".join(lines)


def _go_string(text: str) -> str:
    """A literal with no quote inside it, so that it can end neither an action nor the TEMPLATE."""

    def escape(character: str) -> str:
        if character == "\n":
            return r"\n"
        if character.isprintable() and character not in '"\\':
            return character
        return f"\\u{ord(character):04x}" if ord(character) < 2**16 else f"\\U{ord(character):08x}"

    return '"' + "".join(map(escape, text)) + '"'
