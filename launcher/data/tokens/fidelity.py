"""Making sure that a chat template prints all of a conversation.

Templates drop what they do not know without a word. So each new arrangement of roles and fields
is rendered once with a label in every field, and every label must come out.
"""

import json
import re
from collections.abc import Callable
from functools import lru_cache
from typing import Any

from launcher.data.conversation import Conversation, Message
from launcher.data.tokens.encode import Passage
from launcher.data.tokens.markers import BREAK
from launcher.data.tokens.turns import Turns, sample_tool
from launcher.tokenizer.template import TemplateOverLimit, TemplateRejected

# Of each message: its role, whether it is trained, has text, has reasoning, and its calls.
Outline = tuple[tuple[str, bool, bool, bool, int], ...]
Dialect = Callable[[Conversation], Conversation]

DESCRIPTIONS = {
    "system": "the system prompt",
    "user": "a user's message",
    "assistant": "the text of an answer",
    "tool": "tool results",
}
OUTLINE_LENGTH = 24  # messages; a longer conversation is checked in stretches
_WORD = re.compile(r"\w+")
_TAG = re.compile(r"</?\w+>|\[/?[A-Z]+\]")
_TYPED_REASONING = re.compile(r"\s*<think>(.*?)</think>(.*)", re.DOTALL)


class Dropped(TemplateRejected):
    """The template renders the conversation, but not all of it."""


class FaithfulTurns:
    """Passages that are known to hold everything in their conversation."""

    def __init__(self, turns: Turns):
        self._turns = turns
        self._dialect = lru_cache(maxsize=4096)(self._find_dialect)

    def passages(self, chat: Conversation, too_long: Callable[[str], bool]) -> list[Passage]:
        if any("</think>" in chat.messages[index]["content"] for index in chat.answers):
            chat = _with_reasoning_apart(chat) if self._turns.doubles_reasoning else chat
        dialects = {self._dialect(outline, bool(chat.tools)) for outline in _outlines(chat)}
        spoken = _as_strings(chat) if _as_strings in dialects else chat
        passages = self._turns.passages(spoken, too_long)
        for index, target in zip(chat.answers, _targets(passages), strict=False):
            _check_answer(chat.messages[index]["content"], target)
        return passages

    def _find_dialect(self, outline: Outline, has_tools: bool) -> Dialect:
        chat, labels = _labelled(outline, has_tools)
        try:
            self._check(chat, labels)
        except TemplateOverLimit:
            raise
        except TemplateRejected as first:
            try:
                self._check(_as_strings(chat), labels)
            except TemplateRejected as second:
                raise (second if isinstance(second, Dropped) else first) from None
            return _as_strings
        return _as_given

    def _check(self, chat: Conversation, labels: list[tuple[int, str, str]]) -> None:
        passages = self._turns.passages(chat, lambda _: False)
        targets = dict(zip(chat.answers, _targets(passages), strict=True))
        everything = "".join(passage.text for passage in passages)
        dropped = {
            what: None
            for index, label, what in labels
            if label not in targets.get(index, everything)
        }
        if dropped:
            raise Dropped(f"the chat template drops {' and '.join(dropped)}")


def _as_given(chat: Conversation) -> Conversation:
    return chat


def _as_strings(chat: Conversation) -> Conversation:
    """Tool calls as OpenAI's API sends them, which some templates insist on."""

    def converted(call: dict[str, Any]) -> dict[str, Any]:
        arguments = json.dumps(call["function"]["arguments"], ensure_ascii=False)
        return call | {"function": call["function"] | {"arguments": arguments}}

    messages = [
        message
        | {"content": message["content"] or None}
        | {"tool_calls": [converted(call) for call in message["tool_calls"]]}
        if "tool_calls" in message
        else message
        for message in chat.messages
    ]
    return Conversation(messages, chat.answers, chat.tools)


def _with_reasoning_apart(chat: Conversation) -> Conversation:
    def converted(message: Message) -> Message:
        typed = message["role"] == "assistant" and _TYPED_REASONING.match(message["content"])
        if not typed or "reasoning_content" in message:
            return message
        return message | {"reasoning_content": typed[1].strip(), "content": typed[2].lstrip()}

    return Conversation(list(map(converted, chat.messages)), chat.answers, chat.tools)


def _outlines(chat: Conversation) -> set[Outline]:
    outlines, trained = set(), set(chat.answers)
    stretch: list[tuple[str, bool, bool, bool, int]] = []
    for index, message in enumerate(chat.messages):
        role = message["role"]
        if len(stretch) >= OUTLINE_LENGTH and role == "user" and stretch[-1][1]:
            outlines.add(tuple(stretch))
            stretch = []
        has_text, calls = bool(message["content"].strip()), len(message.get("tool_calls", ()))
        stretch.append((role, index in trained, has_text, "reasoning_content" in message, calls))
    return outlines | {tuple(stretch)}


def _labelled(outline: Outline, has_tools: bool) -> tuple[Conversation, list[tuple[int, str, str]]]:
    """A conversation of this outline, and each label with its message and what it stands for."""
    labels: list[tuple[int, str, str]] = []

    def label(index: int, what: str) -> str:
        labels.append((index, f"Qz{len(labels):06}z", what))  # also a valid id for a call
        return labels[-1][1]

    messages, waiting = [], list[Message]()
    for index, (role, trained, has_text, has_reasoning, calls) in enumerate(outline):
        message: Message = {"role": role, "content": ""}
        if has_text:
            message["content"] = label(index, DESCRIPTIONS[role])
        if has_reasoning and trained:
            message["reasoning_content"] = label(index, "reasoning")
        if calls:
            message["tool_calls"] = [
                {
                    "id": f"c{index:04}{number:04}",
                    "type": "function",
                    "function": {
                        "name": label(index, "tool calls"),
                        "arguments": {"key": label(index, "tool calls")},
                    },
                }
                for number in range(calls)
            ]
            waiting = list(message["tool_calls"])
        if role == "tool" and waiting:
            call = waiting.pop(0)
            message |= {"tool_call_id": call["id"], "name": call["function"]["name"]}
        messages.append(message)
    tools = [sample_tool(label(-1, "the list of tools"))] if has_tools else None
    answers = [index for index, entry in enumerate(outline) if entry[1]]
    return Conversation(messages, answers, tools), labels


def _targets(passages: list[Passage]) -> list[str]:
    return [passage.text[start:end] for passage in passages for start, end in passage.spans]


def _check_answer(content: str, target: str) -> None:
    """Some templates cut an answer by what it says, such as everything before `</think>`."""
    if content.strip() in target:
        return
    printed = iter(_WORD.findall(_TAG.sub(" ", target)))
    for word in _WORD.findall(_TAG.sub(" ", content)):
        if word not in printed:
            start = content[:60].replace(BREAK, "")
            raise Dropped(f"the chat template drops part of the answer {start!r}")
