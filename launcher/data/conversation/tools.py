"""Tool definitions and tool calls, in the form that transformers gives to chat templates."""

from typing import Any

from launcher.data.conversation.values import BadRow, Message, as_text, first_of, is_empty, parsed

_CALL_FIELDS = {"name", "id", "call_id", "type", "index", "function"}
_ARGUMENTS = ("arguments", "parameters", "args", "input")


class _StatedArguments(dict[str, Any]):
    """Arguments that came as JSON text, where a null cannot be Arrow's padding."""


def read_tools(items: list[Any]) -> list[dict[str, Any]]:
    items = [parsed(item, "a tool") if isinstance(item, str) else item for item in items]
    functions = [_function(item, "a tool") for item in items]
    # A schema holds a null only as a default or a constant. Any other shows that Arrow padded it.
    if _without_nulls(functions, keep=("default", "const")) != functions:
        functions = _without_nulls(functions)
    return [{"type": "function", "function": function} for function in functions]


def read_call(item: Any) -> dict[str, Any]:
    function = _function(item, "a tool call")
    arguments = first_of(function, *_ARGUMENTS)
    if arguments is None:
        for name in function.keys() - _CALL_FIELDS:
            if not is_empty(function[name]):
                raise BadRow(f"a tool call has `{name}`, but no `arguments`.")
    if arguments and isinstance(arguments, str):
        arguments = parsed(arguments, "a tool call's arguments")
        arguments = _StatedArguments(arguments) if isinstance(arguments, dict) else arguments
    called = {"name": function["name"], "arguments": arguments or {}}
    return {"id": as_text(item.get("id"), "id"), "type": "function", "function": called}


def link_calls(messages: list[Message], tools: list[dict[str, Any]], *, padded: bool) -> None:
    """Give each call an id, tie each result to its call, and drop Arrow's padding.

    Arrow gives every call the arguments of all the others, as nulls. Without the tool's schema,
    a null counts as padding only if the messages themselves are `padded`.
    """
    schemas = {tool["function"]["name"]: tool["function"].get("parameters") for tool in tools}
    waiting: list[dict[str, Any]] = []
    count = 0
    for message in messages:
        if "tool_calls" in message:
            waiting = list(message["tool_calls"])
            for call in waiting:
                count += 1
                call["id"] = call["id"] or f"call{count:05}"  # Mistral wants nine characters
                function = call["function"]
                if not isinstance(function["arguments"], _StatedArguments):
                    schema = schemas.get(function["name"])
                    function["arguments"] = _unpadded(function["arguments"], schema, padded)
        elif message["role"] == "tool" and waiting:
            wanted = message.get("tool_call_id")
            call = next((call for call in waiting if call["id"] == wanted), waiting[0])
            waiting.remove(call)
            message.setdefault("tool_call_id", call["id"])
            message.setdefault("name", call["function"]["name"])


def _function(item: Any, what: str) -> dict[str, Any]:
    function = (item.get("function") or item) if isinstance(item, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise BadRow(f"{what} must be an object with a `name`, but one is {str(item)[:60]}.")
    return function


def _without_nulls(value: Any, keep: tuple[str, ...] = ()) -> Any:
    if isinstance(value, dict):
        return {k: _without_nulls(v, keep) for k, v in value.items() if v is not None or k in keep}
    return [_without_nulls(item, keep) for item in value] if isinstance(value, list) else value


def _unpadded(value: Any, schema: Any, padded: bool) -> Any:
    schema = schema if isinstance(schema, dict) else {}
    if isinstance(value, list):
        return [_unpadded(item, schema.get("items"), padded) for item in value]
    if not isinstance(value, dict):
        return value
    # Some data sets list a tool's parameters directly, with no `properties` around them.
    declared = schema.get("properties", None if "type" in schema else schema or None)
    if not isinstance(declared, dict):
        return _without_nulls(value) if padded else value
    return {
        name: _unpadded(item, declared.get(name), padded)
        for name, item in value.items()
        if item is not None or name in declared
    }
