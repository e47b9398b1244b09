"""Reasoning models: whether a row needs thinking on, and how a template writes reasoning."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from launcher.data.conversation.values import BadRow, Message
from launcher.tokenizer.template import THINKING_SWITCHES, TemplateRejected

Kwargs = dict[str, Any]

THINK = "<think>", "</think>"
TAG_PAIRS = (THINK, ("<|channel>thought", "<channel|>"))  # the second is Gemma 4's
QUESTION, REASONING, ANSWER = "Qz7question", "Qz7reasoning", "Qz7answer"
THINKING_IS_OFF = (
    "it has reasoning, but its prompt turns thinking off. Turn thinking on in "
    "`chat_template_kwargs`, for the recipe or for this row, or remove the reasoning."
)


def tags_in(source: str) -> tuple[str, str] | None:
    """The tags that open and close reasoning under a template, if it names any that we know."""
    return next((pair for pair in TAG_PAIRS if pair[0] in source or pair[1] in source), None)


def typed_apart(message: Message, tags: tuple[str, str] | None, *, opened: bool = False) -> Message:
    """Move a block that is typed at the start of an answer into `reasoning_content`.

    Where the prompt has `opened` the block, the answer may leave its opening tag out.
    """
    if message["role"] != "assistant" or "reasoning_content" in message:
        return message
    for opener, closer in (THINK, tags or THINK):
        before, found, after = message["content"].lstrip().partition(closer)
        if found and (opened or before.startswith(opener)):
            reasoning = before.removeprefix(opener).strip()
            extra = {"reasoning_content": reasoning} if reasoning else {}
            return message | {"content": after.lstrip()} | extra
    return message


def thinking_mode(prompt: Callable[[Kwargs], str], stated: Kwargs, has_reasoning: bool) -> Kwargs:
    """The template's arguments for a row: those `stated`, plus thinking on or off if unstated."""
    switches = [
        name
        for name in THINKING_SWITCHES
        if prompt(stated | {name: True}) != prompt(stated | {name: False})
    ]
    if chosen := [name for name in switches if name in stated]:
        if has_reasoning and not stated[chosen[0]]:
            raise BadRow(THINKING_IS_OFF)
        return stated
    if switches:
        return stated | {switches[0]: has_reasoning}
    # Mistral's switch is an effort, which is "none" unless it is asked for.
    usual, high = prompt(stated), stated | {"reasoning_effort": "high"}
    if has_reasoning and "none" in usual and prompt(high) == usual.replace("none", "high"):
        if "reasoning_effort" in stated:
            raise BadRow(THINKING_IS_OFF)
        return high
    return stated


@dataclass(frozen=True)
class ReasoningStyle:
    """What a template, in one mode, does with an answer's reasoning."""

    tags: tuple[str, str] | None
    between: str | None  # what it prints between reasoning and answer; None if it drops reasoning
    keeps_typed: bool  # whether a typed `<think>` block can stay in the answer as it is
    opens: bool  # whether a first prompt ends inside the block

    @classmethod
    def probe(cls, render: Callable[..., str], tags: tuple[str, str] | None) -> "ReasoningStyle":
        asked = [{"role": "user", "content": QUESTION}]

        def finished(**answer: str) -> str:
            try:
                return render([*asked, {"role": "assistant", **answer}])
            except TemplateRejected:
                return ""

        prompt = render(asked, prompt=True)
        own = finished(content=ANSWER, reasoning_content=REASONING)
        between = found[1] if (found := re.search(f"{REASONING}(.*){ANSWER}", own, re.S)) else None
        opens = bool(tags and prompt.rstrip().endswith(tags[0]))
        if tags != THINK:
            return cls(tags, between, not tags and between is None, opens)
        typed = finished(content=f"<think>\n{REASONING}\n</think>\n\n{ANSWER}")
        once = typed.partition(QUESTION)[2].count(THINK[1]) == 1 and REASONING in typed
        return cls(tags, between, once and typed.startswith(prompt) and not opens, opens)

    def is_open(self, prompt: str) -> bool:
        return self.tags is not None and prompt[-64:].rstrip().endswith(self.tags[0])

    def block(self, prompt: str, reasoning: str) -> str:
        """What the model must write between this prompt and its answer."""
        if self.tags is None or not (reasoning or self.is_open(prompt)):
            return ""
        opener, closer = self.tags
        if prompt.endswith(THINK[0]):  # DeepSeek and OLMo put no line breaks around the block
            return reasoning + (self.between or closer)
        closing = self.between or (f"\n{closer}\n\n" if self.tags == THINK else f"\n{closer}")
        opening = "" if self.is_open(prompt) else opener + "\n" * closing.startswith("\n")
        return opening + reasoning + closing

    def closes(self, text: str) -> bool:
        return self.tags is not None and self.tags[1] in text

    def is_closed(self, prompt: str) -> bool:
        return self.tags is not None and prompt[-64:].rstrip().endswith(self.tags[1])
