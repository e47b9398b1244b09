"""A row of any shape, as the messages and tools that chat templates expect."""

import json
from dataclasses import dataclass
from typing import Any

from launcher.data.columns import Columns, plain
from launcher.data.formats.json_rows import DECODER
from launcher.data.limits import MAX_MESSAGES
from launcher.errors import LaunchError

Message = dict[str, Any]

ROLE_NAMES = {
    "system": ("system", "developer"),
    "user": ("user", "human", "prompter"),
    "assistant": ("assistant", "gpt", "chatgpt", "model", "bot", "ai", "bing", "bard"),
    "tool": ("tool", "observation", "function", "functionresponse", "toolresponse", "ipython"),
    "call": ("functioncall", "toolcall"),
}
ROLES = {name: role for role, names in ROLE_NAMES.items() for name in names}


class BadRow(LaunchError):
    """What is wrong with a row. The caller adds the file and line."""


@dataclass(frozen=True, slots=True)
class Conversation:
    messages: list[Message]
    answers: list[int]  # the messages to train on
    tools: list[dict[str, Any]] | None = None


def read_conversation(cells: dict[str, Any], layout: Columns, system: str | None) -> Conversation:
    """`system` is for a row that has no system prompt of its own."""
    parts = {part: cells.get(column) for part, column in layout.items()}
    if "messages" in parts:
        turns = [_message(item) for item in _list(parts["messages"], layout["messages"])]
    else:
        turns = _exchange(parts)
    if len(turns) > MAX_MESSAGES:
        raise BadRow(f"it has {len(turns):,} messages, over the limit of {MAX_MESSAGES:,}.")
    turns = [turn for turn in turns if turn["role"] != "system" or turn["content"].strip()]

    own_system = as_text(parts.get("system"), "system prompt")
    if turns and turns[0]["role"] == "system":
        if own_system.strip() not in ("", turns[0]["content"].strip()):
            raise BadRow(
                f"it has one system prompt in `{layout['system']}` and another in its messages. "
                "Remove one, or set `data.columns: {system: ''}`."
            )
    elif prompt := (own_system if own_system.strip() else system):
        turns.insert(0, {"role": "system", "content": prompt})

    answers = [index for index, turn in enumerate(turns) if turn.pop("trained", False)]
    _link_calls(turns)
    tools = [_tool(tool) for tool in _list(parts.get("tools"), "tools")]
    return Conversation(turns, answers, tools or None)


def as_text(value: Any, what: str) -> str:
    if isinstance(value, str):
        return value
    if isinstance(value, list | dict | bytes):
        raise BadRow(f"the {what} must be text, but is {str(value)[:60]}. Write it as a string.")
    return json.dumps(value) if isinstance(value, bool) else "" if value is None else str(value)


def _exchange(parts: dict[str, Any]) -> list[Message]:
    turns = []
    for item in _list(parts.get("history"), "history"):
        if isinstance(item, dict):
            turns.append(_message(item))
        elif isinstance(item, list) and len(item) == 2:
            turns.append({"role": "user", "content": as_text(item[0], "history")})
            turns.append(_answer(as_text(item[1], "history")))
        else:
            raise BadRow("`history` must be a list of [prompt, answer] pairs.")
    if _are_messages(parts["prompt"]):  # its answers are context, not the completion
        turns += [_message(item) | {"trained": False} for item in parts["prompt"]]
    else:
        pieces = as_text(parts["prompt"], "prompt"), as_text(parts.get("input"), "input")
        turns.append({"role": "user", "content": "\n\n".join(filter(str.strip, pieces))})
    if _are_messages(parts["response"]):
        completion = [_message(item) for item in parts["response"]]
        # Preference data often repeats the prompt at the start of the chosen conversation.
        repeats = _said(completion[: len(turns)]) == _said(turns)
        return turns + completion[len(turns) * repeats :]
    reasoning = as_text(parts.get("reasoning"), "reasoning")
    return [*turns, _answer(as_text(parts["response"], "answer"), reasoning)]


def _said(messages: list[Message]) -> list[tuple[str, str]]:
    return [(message["role"], message["content"]) for message in messages]


def _are_messages(value: Any) -> bool:
    return isinstance(value, list) and all(isinstance(item, dict) for item in value)


def _answer(content: str, reasoning: str = "", calls: list[Any] | None = None) -> Message:
    answer: Message = {"role": "assistant", "content": content, "trained": True}
    if reasoning.strip():
        answer["reasoning_content"] = reasoning
    if calls:
        answer["tool_calls"] = [_call(call) for call in calls]
    return answer


def _message(item: Any) -> Message:
    if not isinstance(item, dict):
        raise BadRow(f"a message must have a role and content, but one is {str(item)[:60]!r}.")
    fields = {plain(key): value for key, value in item.items() if value is not None}
    name = _first(fields, "role", "from", "speaker")
    role = ROLES.get(plain(str(name)))
    if role is None:
        problem = "no `role`" if name is None else f"the unknown role {name!r}"
        raise BadRow(f"a message has {problem}. Use system, user, assistant or tool.")
    value = _first(fields, "content", "value", "text", "refusal")
    calls = _first(fields, "toolcalls", "functioncall")
    if value is None and not calls and (unread := fields.keys() - {"role", "from", "weight"}):
        raise BadRow(f"a message has no `content`, only {', '.join(sorted(unread))}.")
    if role == "call":
        role, value, calls = "assistant", None, value
    if role == "tool" and isinstance(value, list | dict) and not _are_parts(value):
        value = json.dumps(value, ensure_ascii=False, default=str)
    content, reasoning = _content(value)

    message: Message = {"role": role, "content": content}
    if role == "assistant":
        stated = as_text(_first(fields, "reasoningcontent", "reasoning", "thinking"), "reasoning")
        message = _answer(content, stated or reasoning, _list(calls, "tool_calls"))
        if fields.get("weight", 1) not in (0, 1, "0", "1"):
            raise BadRow(f"a message has the weight {fields['weight']!r}. Use 0 or 1.")
        message["trained"] = fields.get("weight", 1) in (1, "1")
    if role == "tool" and "toolcallid" in fields:
        message["tool_call_id"] = as_text(fields["toolcallid"], "tool_call_id")
    if "name" in fields:
        message["name"] = as_text(fields["name"], "name")
    return message


def _first(fields: dict[str, Any], *names: str) -> Any:
    for name in names:
        if name in fields:
            return fields[name]
    return None


def _are_parts(value: Any) -> bool:
    return _are_messages(value) and all("text" in part and "type" in part for part in value)


def _content(value: Any) -> tuple[str, str]:
    """The text and the reasoning in a message's content."""
    if not isinstance(value, list):
        return as_text(value, "content"), ""
    text = reasoning = ""
    for part in value:
        fields = part if isinstance(part, dict) else {"text": part}
        kind = str(fields.get("type", "text"))
        piece = _first(fields, "text", kind, "content", "value")
        if kind in ("thinking", "reasoning"):
            reasoning += as_text(piece, "reasoning")
        elif kind in ("text", "input_text", "output_text", "refusal") and piece is not None:
            text += as_text(piece, "content")
        else:
            raise BadRow(f"a message has a part of type {kind!r} with no text to train on.")
    return text, reasoning


def _list(value: Any, column: str) -> list[Any]:
    """A list, which a table holds as JSON text."""
    if isinstance(value, str):
        value = _parsed(value, f"`{column}`") if value.strip() else None
    if not isinstance(value, list | dict | None):
        raise BadRow(f"`{column}` must be a list, but is {str(value)[:60]}.")
    return [value] if value and isinstance(value, dict) else list(value or [])


def _parsed(text: str, what: str) -> Any:
    try:
        return DECODER.decode(text)
    except ValueError as error:
        raise BadRow(f"{what} must be JSON, but {text[:60]!r} is not: {error}.") from None


def _function(item: Any, what: str) -> dict[str, Any]:
    function = item.get("function", item) if isinstance(item, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise BadRow(f"{what} must be an object with a `name`, but one is {str(item)[:60]}.")
    return function


def _tool(item: Any) -> dict[str, Any]:
    item = _parsed(item, "a tool") if isinstance(item, str) else item
    return {"type": "function", "function": _function(item, "a tool")}


def _call(item: Any) -> dict[str, Any]:
    function = _function(item, "a tool call")
    arguments = _first(function, "arguments", "parameters", "args") or {}
    if isinstance(arguments, str):
        arguments = _parsed(arguments, "a tool call's arguments")
    called = {"name": function["name"], "arguments": arguments}
    return {"id": as_text(item.get("id"), "id"), "type": "function", "function": called}


def _link_calls(messages: list[Message]) -> None:
    """Some templates tie a result to its call by id or by name, which ShareGPT does not record."""
    waiting: list[dict[str, Any]] = []
    count = 0
    for message in messages:
        if "tool_calls" in message:
            waiting = list(message["tool_calls"])
            for call in waiting:
                count += 1
                call["id"] = call["id"] or f"call{count:05}"  # Mistral wants nine characters
        elif message["role"] == "tool" and waiting:
            wanted = message.get("tool_call_id")
            call = next((call for call in waiting if call["id"] == wanted), waiting[0])
            waiting.remove(call)
            message.setdefault("tool_call_id", call["id"])
            message.setdefault("name", call["function"]["name"])
