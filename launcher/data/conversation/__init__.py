"""A row of any shape, as the messages and tools that chat templates expect."""

from dataclasses import dataclass, field
from typing import Any

from launcher.data.columns import PARTS, UnknownColumns, find_columns, plain, quoted
from launcher.data.conversation.flags import as_switch, is_trained
from launcher.data.conversation.messages import (
    ROLE_FIELDS,
    answer,
    join_answers,
    read_message,
    system_text,
)
from launcher.data.conversation.tools import link_calls, read_tools
from launcher.data.conversation.values import BadRow, Message, as_list, as_text, is_empty, parsed
from launcher.data.limits import MAX_MESSAGES
from launcher.data.reader import MappedRow


@dataclass(frozen=True, slots=True)
class Conversation:
    messages: list[Message]
    answers: list[int]  # the messages to train on
    tools: list[dict[str, Any]] | None = None
    template_kwargs: dict[str, Any] = field(default_factory=dict)  # the row's own


def read_conversation(row: MappedRow, *, needs_answer: bool = True) -> Conversation:
    parts = {part: row.cells.get(column) for part, column in row.columns.items()}
    items = as_list(parts.get("messages"), row.columns.get("messages", ""))
    turns = _messages(items) if "messages" in parts else _exchange(parts, row.columns["prompt"])
    if len(turns) > MAX_MESSAGES:
        raise BadRow(f"it has {len(turns):,} messages, over the limit of {MAX_MESSAGES:,}.")
    listed = as_list(parts.get("tools"), "tools")
    own = [tool for turn in turns for tool in turn.pop("tools", ()) if tool not in listed]
    tools = read_tools(listed + own) if listed or own else []
    turns = join_answers([t for t in turns if t["role"] != "system" or t["content"].strip()])
    if "messages" in parts and turns:
        _check_beside_messages(row, turns, needs_answer)

    own_system = system_text(parts.get("system"))
    if turns and turns[0]["role"] == "system":
        if own_system.strip() not in ("", turns[0]["content"].strip()):
            raise BadRow(
                f"it has one system prompt in `{row.columns['system']}` and another in its "
                "messages. Remove one, or set `data.columns: {system: ''}`."
            )
    elif prompt := (own_system if own_system.strip() else row.system):
        turns.insert(0, {"role": "system", "content": prompt})

    answers = [index for index, turn in enumerate(turns) if turn.pop("trained", False)]
    if any("tool_calls" in turn for turn in turns):
        asked = [item for item in items if isinstance(item, dict) and item.get("role") == "user"]
        link_calls(turns, tools, padded=any(None in item.values() for item in asked))
    return Conversation(turns, answers, tools or None, _template_kwargs(parts, row))


def _check_beside_messages(row: MappedRow, turns: list[Message], needs_answer: bool) -> None:
    """Other parts of an example may stand beside the messages only as copies of what they say."""
    for name in row.unused:
        part, value = PARTS.get(plain(name)), row.cells[name]
        if is_empty(value):
            continue
        ignore = f"`data.columns: {{ignore: {quoted(name)}}}`"
        is_answer = part == "response" or plain(name) == "chosen"
        if is_answer and needs_answer and turns[-1]["role"] == "user":
            raise BadRow(
                f"its last message has no answer, and `{name}` may be that answer. If so, set "
                f"`data.columns: {{prompt: {quoted(row.columns['messages'])}, "
                f"response: {quoted(name)}}}`; if not, {ignore}."
            )
        is_context = part in ("reasoning", "input", "history") or plain(name) == "instruction"
        if is_context and as_switch(value) is None:
            texts = (
                turn.get(key, "") for turn in turns for key in ("content", "reasoning_content")
            )
            if not any(str(value).strip() in text for text in texts):
                raise BadRow(
                    f"`{name}` is not in its messages, so it would not reach the model. "
                    f"Write it into them, or set {ignore}."
                )


def _template_kwargs(parts: dict[str, Any], row: MappedRow) -> dict[str, Any]:
    value = parts.get("chat_template_kwargs")
    if isinstance(value, str) and not is_empty(value):
        value = parsed(value, "`chat_template_kwargs`")
    value = {} if is_empty(value) else value
    if not isinstance(value, dict):
        raise BadRow(f"`chat_template_kwargs` must be a mapping, but is {str(value)[:60]}.")
    if "enable_thinking" in row.unused and not is_empty(switch := row.cells["enable_thinking"]):
        if as_switch(switch) is None:
            raise BadRow(f"`enable_thinking` must be true or false, but is {str(switch)[:60]}.")
        value = {"enable_thinking": as_switch(switch)} | value
    return {name: item for name, item in value.items() if item is not None}


def _messages(items: list[Any]) -> list[Message]:
    """Each item is a message, a [prompt, answer] pair, or an object with a prompt and an answer."""
    turns = []
    for item in _as_records(items):
        if isinstance(item, list) and len(item) == 2 and not any(map(_is_nested, item)):
            item = {"prompt": item[0], "response": item[1]}
        if not isinstance(item, dict):
            raise BadRow(
                "a conversation is a list of messages or a list of [prompt, answer] pairs, "
                f"but it holds {str(item)[:60]!r}."
            )
        has_role = "role" in item or any(plain(key) in ROLE_FIELDS for key in item)
        turns += read_message(item) if has_role else _pair(item)
    return turns


def _as_records(items: list[Any]) -> list[Any]:
    """The `datasets` library may store messages as {"role": [...], "content": [...]}."""
    match items:
        case [dict(lists)] if lists and all(isinstance(value, list) for value in lists.values()):
            if len(set(map(len, lists.values()))) == 1:
                records = zip(*lists.values(), strict=True)
                return [dict(zip(lists, record, strict=True)) for record in records]
    return items


def _is_nested(value: Any) -> bool:
    return isinstance(value, list | dict)


def _pair(item: dict[str, Any]) -> list[Message]:
    """One exchange of a conversation, as xtuner writes it."""
    try:
        columns = find_columns(item, {})
    except UnknownColumns:
        columns = {}
    if "response" not in columns:
        return read_message(item)  # which says what is missing
    parts = {part: item[column] for part, column in columns.items()}
    turns = _exchange(parts, columns["prompt"])
    others = {name: value for name, value in item.items() if name not in columns.values()}
    if is_trained(others, "an exchange") is False:
        turns = [turn | {"trained": False} for turn in turns]
    system = {"role": "system", "content": system_text(parts.get("system"))}
    return [system | {"tools": as_list(parts.get("tools"), "tools")}, *turns]


def _exchange(parts: dict[str, Any], prompt_column: str) -> list[Message]:
    turns = _messages(as_list(parts.get("history"), "history"))
    prompt, extra = parts["prompt"], as_text(parts.get("input"), "input")
    if (
        isinstance(prompt, str)
        and prompt[:2] == "[{"
        and PARTS.get(plain(prompt_column)) == "messages"
    ):
        prompt = as_list(prompt, prompt_column)
    if _are_messages(prompt):  # its answers are context, not the completion
        if extra.strip():
            raise BadRow("it has an input, but its prompt is a list of messages. Join the two.")
        turns += [message | {"trained": False} for message in _messages(prompt)]
    else:
        pieces = as_text(prompt, "prompt"), extra
        turns.append({"role": "user", "content": "\n\n".join(filter(str.strip, pieces))})
    reasoning = as_text(parts.get("reasoning"), "reasoning")
    if not _are_messages(parts.get("response")):
        return [*turns, answer(as_text(parts.get("response"), "answer"), reasoning)]
    completion = _messages(parts["response"])
    if reasoning.strip() and completion:
        completion[-1].setdefault("reasoning_content", reasoning)
    # Preference data often repeats the prompt at the start of the chosen conversation.
    repeats = _said(completion[: len(turns)]) == _said(turns)
    return turns + completion[len(turns) * repeats :]


def _said(messages: list[Message]) -> list[tuple[str, str]]:
    return [(message["role"], message["content"]) for message in messages]


def _are_messages(value: Any) -> bool:
    return isinstance(value, list) and all(isinstance(item, dict) for item in value)
