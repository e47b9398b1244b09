"""Reading YAML within limits, remembering the line of every key.

Scalars stay text, and the schema says what each one is. YAML's own guesses would make `2e-5` a
string, `12:00:00` a number and `no` a boolean.
"""

import json
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml

from launcher.errors import LaunchError

MAX_BYTES = 2**20
MAX_DEPTH = 20
MAX_VALUES = 100_000  # counted after aliases are expanded
NULLS = ("", "~", "null", "Null", "NULL", "None")
ODD_SPACE = re.compile(r"^[\w ]*(:?[\xa0\u3000]|\uff1a)")
BOOLEANS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
FREE_FORM = "chat_template_kwargs"  # the schema cannot say what type a template's argument has
Loader = getattr(yaml, "CBaseLoader", yaml.BaseLoader)
Key = tuple[str | int, ...]


def dotted(key: Key) -> str:
    return ".".join(map(str, key))


def unquoted_value(key: Key, text: str) -> Any:
    """Text or None. Only a template's argument may also be a number or a boolean."""
    if text in NULLS:
        return None
    if FREE_FORM not in key:
        return text
    if re.fullmatch(r"-?(0|[1-9][0-9]{0,17})(\.[0-9]+(e[-+][0-9]+)?)?", text):
        return json.loads(text)
    is_yaml_case = text in (text.lower(), text.title(), text.upper())
    return BOOLEANS.get(text.lower(), text) if is_yaml_case else text


@dataclass
class Document:
    name: str
    value: Any = None
    lines: dict[Key, int] = field(default_factory=dict)
    repeats: list[tuple[int, str]] = field(default_factory=list)
    """The line and a description of each key that is set twice."""


def read_document(path: Path) -> Document:
    try:
        with path.open("rb") as file:
            content = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise LaunchError(f"{path}: cannot be read: {error.strerror}.") from error
    if len(content) > MAX_BYTES:
        raise LaunchError(f"{path}: is larger than 1 MiB, the limit for a recipe. Is it data?")
    return parse_document(content, str(path))


def parse_document(content: bytes | str, name: str, key: Key = ()) -> Document:
    """`key` is where in a recipe the content belongs."""
    document = Document(name)
    try:
        _refuse_deep_nesting(content, name)
        roots = [root for root in yaml.compose_all(content, Loader) if root.value]
    except yaml.MarkedYAMLError as error:
        raise LaunchError(_syntax_message(error, content, name)) from error
    except (yaml.reader.ReaderError, UnicodeEncodeError) as error:
        raise LaunchError(
            f"{name}: is not UTF-8 text ({error.reason}). Save it as UTF-8."
        ) from error
    if len(roots) > 1:
        line = roots[1].start_mark.line + 1
        raise LaunchError(f"{name}:{line}: a second document starts here. Remove the `---`.")
    if roots:
        document.value = _Builder(document).build(roots[0], key, 0)
    return document


def _refuse_deep_nesting(content: bytes | str, name: str) -> None:
    """Events come without recursion, whereas composing a deep document overflows the stack."""
    depth = 0
    for count, event in enumerate(yaml.parse(content, Loader)):
        depth += isinstance(event, yaml.CollectionStartEvent)
        depth -= isinstance(event, yaml.CollectionEndEvent)
        line = event.start_mark.line + 1 if event.start_mark else 1
        _check_limits(name, line, depth, count // 2)


def _check_limits(name: str, line: int, depth: int, values: int) -> None:
    if depth > MAX_DEPTH:
        raise LaunchError(f"{name}:{line}: is nested more than {MAX_DEPTH} deep, the limit.")
    if values > MAX_VALUES:
        raise LaunchError(
            f"{name}:{line}: holds more than {MAX_VALUES:,} values, aliases expanded: the limit."
        )


def _syntax_message(error: yaml.MarkedYAMLError, content: bytes | str, name: str) -> str:
    unclosed = error.context in ("while scanning a simple key", "while scanning a quoted scalar")
    mark = error.context_mark if unclosed else error.problem_mark
    index = mark.line if mark else 0
    text = content if isinstance(content, str) else content.decode(errors="replace")
    lines = text.split("\n")
    line = "".join(lines[index : index + 1])
    odd = [n for n, earlier in enumerate(lines[: index + 1]) if ODD_SPACE.search(earlier)]
    advice = "Check the indentation, write `key: value`, and quote a value that holds `: ` or `[`."
    if "\t" in line:
        advice = "Indent with spaces: YAML allows no tabs."
    elif line.lstrip("\ufeff").startswith("```"):
        advice = "Remove the ``` lines that came with it from a web page or chat."
    elif odd:
        advice = f"Line {odd[-1] + 1} has a no-break space or a full-width colon. Type it again."
    elif "escape" in str(error.problem) or "hexdecimal" in str(error.problem):
        advice = "Use single quotes around a value that holds a backslash."
    return f"{name}:{index + 1}: is not valid YAML: {error.problem}. {advice}"


@dataclass
class _Builder:
    document: Document
    values: int = 0

    def build(self, node: yaml.Node, key: Key, depth: int) -> Any:
        self.values += 1
        _check_limits(self.document.name, node.start_mark.line + 1, depth, self.values)
        if not re.fullmatch(r"tag:yaml.org,2002:\w+", node.tag):
            raise LaunchError(
                f"{self.document.name}:{node.start_mark.line + 1}: YAML tags such as {node.tag} "
                "are not read. Quote a value that starts with `!`."
            )
        if isinstance(node, yaml.ScalarNode):
            return node.value if node.style else unquoted_value(key, node.value)
        if isinstance(node, yaml.SequenceNode):
            items = enumerate(node.value)
            return [self.build(item, (*key, index), depth + 1) for index, item in items]
        return self.mapping(node, key, depth)

    def mapping(self, node: yaml.Node, key: Key, depth: int) -> dict[str, Any]:
        own: dict[str, Any] = {}
        merged: dict[str, Any] = {}
        for name_node, value_node in node.value:
            name, line = name_node.value, name_node.start_mark.line + 1
            if not isinstance(name, str):
                raise LaunchError(
                    f"{self.document.name}:{line}: a key must be a name. Quote a value with braces."
                )
            value = self.build(value_node, (*key, name), depth + 1)
            parents = value if isinstance(value, list) else [value]
            if name == "<<" and all(isinstance(parent, dict) for parent in parents):
                for parent in parents:
                    merged = parent | merged
                continue
            if name in own:
                first = self.document.lines[*key, name]
                problem = f"{dotted((*key, name))}: is already set on line {first}. Keep one."
                self.document.repeats.append((line, problem))
            own[name] = value
            self.document.lines[*key, name] = line
        return merged | own
