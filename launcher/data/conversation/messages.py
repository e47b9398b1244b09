"""One message in any tool's spelling, as the messages that chat templates expect."""

import json
from dataclasses import dataclass, field
from typing import Any

from launcher.data.columns import plain
from launcher.data.conversation.flags import is_trained
from launcher.data.conversation.tools import read_call
from launcher.data.conversation.values import BadRow, Message, as_list, as_text, first_of, is_empty

ROLE_NAMES = {
    "system": ("system", "developer"),
    "user": ("user", "human", "prompter"),
    "assistant": ("assistant", "gpt", "chatgpt", "model", "bot", "ai", "bing", "bard"),
    "tool": ("tool", "observation", "function", "functionresponse", "toolresponse", "ipython"),
    "call": ("functioncall", "toolcall"),
}
ROLES = {name: role for role, names in ROLE_NAMES.items() for name in names}
ROLE_FIELDS = ("role", "from", "speaker")
TEXT_PARTS = ("text", "input_text", "output_text", "refusal")
_READ = {*ROLE_FIELDS, "content", "value", "text", "name"}


@dataclass
class _Content:
    text: str = ""
    reasoning: str = ""
    calls: list[Any] = field(default_factory=list)
    results: list[Message] = field(default_factory=list)
    flags: set[bool | None] = field(default_factory=set)


def answer(content: str, reasoning: str = "", *, trained: bool = True) -> Message:
    message: Message = {"role": "assistant", "content": content, "trained": trained}
    return message | {"reasoning_content": reasoning} if reasoning.strip() else message


def read_message(item: dict[str, Any]) -> list[Message]:
    """Several messages if it holds tool results, which Anthropic puts in a user's message."""
    fields = {plain(key): value for key, value in item.items() if value is not None}
    name = first_of(fields, *ROLE_FIELDS)
    role = ROLES.get(plain(str(name)))
    if role is None:
        problem = "no `role`" if name is None else f"the unknown role {name!r}"
        raise BadRow(f"a message has {problem}. Use system, user, assistant or tool.")
    value = first_of(fields, "content", "value", "text", "refusal")
    if fields.keys() <= _READ - {"name"} and isinstance(value, str) and role != "call":
        return [answer(value) if role == "assistant" else {"role": role, "content": value}]

    flag = is_trained(item, "a message")
    calls = first_of(fields, "toolcalls", "functioncall", "functioncalls")
    reasoning = as_text(first_of(fields, "reasoningcontent", "reasoning", "thinking"), "reasoning")
    tools = first_of(fields, "tools", "functions")
    unread = fields.keys() - {*ROLE_FIELDS, "weight"}
    if value is None and not (calls or reasoning or tools) and unread:
        raise BadRow(f"a message has no `content`, only {', '.join(sorted(unread))}.")
    if fields.get("channel", "final") not in ("final", ""):
        raise BadRow("a message has a `channel`. Give reasoning as `reasoning_content`.")
    if role == "call":
        role, value, calls = "assistant", None, value
    if role == "tool" and isinstance(value, list | dict) and not _are_text_parts(value):
        value = json.dumps(value, ensure_ascii=False, default=str)
    content = _content(value)
    calls = content.calls + as_list(calls, "tool_calls")
    flags = {flag if part is None else part for part in content.flags or [None]}

    message: Message = {"role": role, "content": content.text}
    if role == "assistant":
        if False in flags and len(flags) > 1:
            raise BadRow("only some parts of an answer are to be trained. Train all or none.")
        message = answer(content.text, reasoning or content.reasoning, trained=False not in flags)
        if calls:
            message["tool_calls"] = list(map(read_call, calls))
    elif True in flags:
        raise BadRow(f"a {role} message is flagged for training. Only answers can be trained.")
    elif calls:
        raise BadRow(f"a {role} message has tool calls. Only an answer can have them.")
    if role == "tool" and "toolcallid" in fields:
        message["tool_call_id"] = as_text(fields["toolcallid"], "tool_call_id")
    if "name" in fields:
        message["name"] = as_text(fields["name"], "name")
    if not is_empty(tools):
        message["tools"] = as_list(tools, "tools")
    return content.results + [message] * bool(content.text or not content.results)


def join_answers(messages: list[Message]) -> list[Message]:
    """Reasoning, text and calls that come as separate messages are one turn.

    Apart, they would teach the model to stop after each.
    """
    joined: list[Message] = []
    for message in messages:
        if not (joined and _continues(joined[-1], message)):
            joined.append(message)
            continue
        turn = joined[-1]
        if turn["trained"] != message["trained"]:
            raise BadRow("reasoning, its answer and its calls are one turn. Train all or none.")
        if "tool_calls" in message:
            turn["tool_calls"] = turn.get("tool_calls", []) + message["tool_calls"]
        for key in ("content", "reasoning_content"):
            if message.get(key):
                turn[key] = "\n\n".join(filter(None, [turn.get(key), message[key]]))
    return joined


def _continues(turn: Message, message: Message) -> bool:
    if not turn["role"] == message["role"] == "assistant":
        return False
    has_answered = turn["content"].strip() or "tool_calls" in turn
    return "tool_calls" in message or ("reasoning_content" in turn and not has_answered)


def system_text(value: Any) -> str:
    """A system prompt, which Anthropic and Bedrock give as a list of text parts."""
    return _content(value).text if isinstance(value, list) else as_text(value, "system prompt")


def _are_text_parts(value: Any) -> bool:
    parts = value if isinstance(value, list) else []
    return bool(parts) and all(isinstance(p, dict) and p.get("type") == "text" for p in parts)


def _content(value: Any) -> _Content:
    if not isinstance(value, list):
        return _Content(as_text(value, "content"))
    content = _Content()
    for item in value:
        part = {k: v for k, v in item.items() if v is not None} if isinstance(item, dict) else {}
        if "type" not in part and part.keys() != {"text"}:
            raise BadRow(
                f"a message's content is the list {str(value)[:60]}, whose items are not parts "
                'such as {"type": "text", "text": "..."}. To train on a list, write it as a string.'
            )
        kind = str(part.get("type", "text"))
        piece = first_of(part, "text", kind, "content", "value")
        if kind in ("thinking", "reasoning"):
            content.reasoning += as_text(piece, "reasoning")
        elif kind in TEXT_PARTS and piece is not None:
            content.text += as_text(piece, "content")
        elif kind in ("tool_call", "tool_use", "function_call"):
            content.calls += [part] if piece is None else as_list(piece, kind)
        elif kind == "tool_result":
            result = {
                "role": "tool",
                "content": piece or "",
                "tool_call_id": part.get("tool_use_id"),
            }
            content.results += read_message(result)
        else:
            raise BadRow(f"a message has a part of type {kind!r}. Only text can be trained on.")
        content.flags.add(is_trained(part, "a message"))
    return content
