"""Making sure that a chat template prints all of a conversation.

Templates silently drop what they do not know. So each new arrangement of roles and fields
is rendered once with a label in every field, and every label must come out.
"""

import json
import re
from collections.abc import Callable
from functools import lru_cache, reduce
from typing import Any

from launcher.data.conversation import Conversation
from launcher.data.conversation.values import Message
from launcher.data.tokens.encode import Passage
from launcher.data.tokens.markers import BREAK
from launcher.data.tokens.turns import Turns, sample_tool
from launcher.tokenizer.template import TemplateOverLimit, TemplateRejected

# Of each message: its role, whether it is trained, has text, has reasoning, and its calls.
Outline = tuple[tuple[str, bool, bool, bool, int], ...]
Respelling = Callable[[Conversation], Conversation]

DESCRIPTIONS = {
    "system": "the system prompt",
    "user": "a user's message",
    "assistant": "the text of an answer",
    "tool": "tool results",
}
OUTLINE_LENGTH = 24  # messages; a longer conversation is checked in stretches
_WORD = re.compile(r"\w+")
_TAG = re.compile(r"</?\w+>|\[/?[A-Z]+\]")


class Dropped(TemplateRejected):
    """The template renders the conversation, but not all of it."""


class FaithfulTurns:
    """Passages that are known to hold everything in their conversation."""

    def __init__(self, turns: Turns):
        self.turns = turns
        self._respellings = lru_cache(maxsize=4096)(self._find_respellings)

    def passages(self, chat: Conversation, too_long: Callable[[str], bool]) -> list[Passage]:
        needed = {
            r for outline in _outlines(chat) for r in self._respellings(outline, bool(chat.tools))
        }
        spoken = chat
        for respell in needed:
            spoken = respell(spoken)
        passages = self.turns.passages(spoken, too_long)
        for index, target in zip(chat.answers, _targets(passages), strict=False):
            _check_answer(chat.messages[index]["content"], target)
        return passages

    def _find_respellings(self, outline: Outline, has_tools: bool) -> tuple[Respelling, ...]:
        """How tool calls must be written for the template to print all of this outline."""
        chat, labels = _labelled(outline, has_tools)
        errors = []
        for choice in ((), (_as_strings,), (_with_named_ids,), (_as_strings, _with_named_ids)):
            try:
                self._check(reduce(lambda chat, respell: respell(chat), choice, chat), labels)
            except TemplateOverLimit:
                raise
            except TemplateRejected as error:
                errors.append(error)
            else:
                return choice
        dropped = [error for error in errors if isinstance(error, Dropped)]
        raise min(dropped, key=lambda error: len(str(error)), default=errors[0])  # the least lost

    def _check(self, chat: Conversation, labels: list[tuple[int, str, str]]) -> None:
        passages = self.turns.passages(chat, lambda _: False)
        targets = dict(zip(chat.answers, _targets(passages), strict=True))
        everything = "".join(passage.text for passage in passages)
        dropped = {
            what: None
            for index, label, what in labels
            if label not in targets.get(index, everything)
        }
        if dropped:
            raise Dropped(f"the chat template drops {' and '.join(dropped)}")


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


def _with_named_ids(chat: Conversation) -> Conversation:
    """Kimi prints a call by its id alone, which must therefore be `functions.NAME:NUMBER`."""
    messages, ids, count = [], dict[str, str](), 0
    for message in chat.messages:
        if "tool_calls" in message:
            calls = []
            for call in message["tool_calls"]:
                name = call["function"]["name"]
                is_named = re.search(rf"(^|\.){re.escape(name)}:\d+$", call["id"])
                ids[call["id"]] = call["id"] if is_named else f"functions.{name}:{count}"
                calls.append(call | {"id": ids[call["id"]]})
                count += 1
            message = message | {"tool_calls": calls}
        elif message.get("tool_call_id") in ids:
            message = message | {"tool_call_id": ids[message["tool_call_id"]]}
        messages.append(message)
    return Conversation(messages, chat.answers, chat.tools)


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
