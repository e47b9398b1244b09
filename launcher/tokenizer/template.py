"""Chat templates, rendered as transformers renders them, within limits of time and size."""

import json
import time
from collections.abc import Callable, Mapping, Sequence
from datetime import date
from functools import lru_cache, partial, wraps
from importlib.resources import files
from types import CodeType
from typing import Any, NoReturn

import jinja2
from jinja2 import nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.runtime import Context, LoopContext
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.utils import Namespace, missing

from launcher.errors import LaunchError
from launcher.tokenizer.value import Tokenizer, template_file

BUNDLED = ("alpaca", "chatml")
THINKING_SWITCHES = ("enable_thinking", "thinking")  # the second is DeepSeek's
MAX_SOURCE = 2**20  # characters; the longest published templates have about 30,000
MAX_OUTPUT = 2**25  # characters
MAX_SECONDS = 2.0  # of processor time, for one rendering

Message = Mapping[str, Any]


class TemplateRejected(LaunchError):
    """The template does not compile, or will not render these messages."""


class TemplateOverLimit(TemplateRejected):
    """The template ran past a limit, so there is no use in offering it other messages."""


def bundled_template(name: str) -> str:
    return (files("launcher.tokenizer") / "templates" / f"{name}.jinja").read_text("utf-8")


def with_defaults(source: str, kwargs: Mapping[str, Any], *, fixed: bool = False) -> str:
    """The template, with these arguments as its defaults. If `fixed`, a caller cannot change them.

    They stand in one first line, so they reach every program that reads the template.
    """
    line = ""
    for name, value in kwargs.items():
        assignment = f"{{%- set {name} = {_literal(value)} %}}"
        line += (
            assignment if fixed else f"{{%- if {name} is not defined %}}{assignment}{{%- endif %}}"
        )
    # Jinja drops the line break after a block, so the line prints nothing.
    return f"{line}\n{source}" if line else source


def _literal(value: Any) -> str:
    if isinstance(value, dict):
        return "{ " + ", ".join(f"{_literal(k)}: {_literal(v)}" for k, v in value.items()) + " }"
    if isinstance(value, list):
        return f"[{', '.join(map(_literal, value))}]"
    return "none" if value is None else json.dumps(value, ensure_ascii=False)


def with_template_defaults(tokenizer: Tokenizer, kwargs: Mapping[str, Any]) -> Tokenizer:
    """The tokenizer, with `with_defaults` applied to its templates where that changes them."""
    if not tokenizer.chat_template or (
        kwargs.keys() <= set(THINKING_SWITCHES) and _is_default_mode(tokenizer, kwargs)
    ):
        return tokenizer
    files = dict(tokenizer.files)
    for name, source in tokenizer.chat_templates.items():
        files[template_file(name)] = with_defaults(source, kwargs).encode()
    return Tokenizer(files)


def _is_default_mode(tokenizer: Tokenizer, kwargs: Mapping[str, Any]) -> bool:
    template = ChatTemplate(tokenizer.chat_templates["default"], tokenizer.named_tokens)
    render = partial(
        template.render, [{"role": "user", "content": "?"}], add_generation_prompt=True
    )
    return not kwargs or render() == render(kwargs=kwargs)


class ChatTemplate:
    def __init__(self, source: str, named_tokens: Mapping[str, str]):
        if len(source) > MAX_SOURCE:
            raise TemplateOverLimit(f"the chat template is over {MAX_SOURCE:,} characters long")
        self._sandbox = _Sandbox()
        self._variables = {
            **self._sandbox.globals,
            **named_tokens,
            "documents": None,
            "raise_exception": _raise_exception,
            "strftime_now": date.today().strftime,
        }
        try:
            self._template = jinja2.Template.from_code(self._sandbox, _compiled(source), {})
        except jinja2.TemplateSyntaxError as error:
            problem = f"line {error.lineno}: {error.message}"
            raise TemplateRejected(f"the chat template does not compile: {problem}") from None
        except (SyntaxError, RecursionError, ValueError, MemoryError) as error:
            raise TemplateRejected(f"the chat template does not compile: {error}") from None

    def render(
        self,
        messages: Sequence[Message],
        *,
        tools: Sequence[Mapping[str, Any]] | None = None,
        add_generation_prompt: bool = False,
        kwargs: Mapping[str, Any] | None = None,
    ) -> str:
        variables = dict(
            {**self._variables, **kwargs} if kwargs else self._variables,
            messages=[_with_reasoning_aliases(message) for message in messages],
            tools=tools,
            add_generation_prompt=add_generation_prompt,
        )
        self._sandbox.restart_clock()
        context = self._template.new_context(variables, shared=True)
        pieces, length = [], 0
        try:
            for piece in self._template.root_render_func(context):
                pieces.append(piece)
                length += len(piece)
                if length > MAX_OUTPUT:
                    _too_large()
        except TemplateRejected:
            raise
        except MemoryError:
            _too_large()
        except Exception as error:  # noqa: BLE001  A template is a program, and can raise anything.
            raise TemplateRejected(f"the chat template failed: {error}") from None
        return "".join(pieces)


def _with_reasoning_aliases(message: Message) -> Message:
    """Templates read reasoning under two names, and transformers fills in both."""
    for name in ("reasoning_content", "thinking", "reasoning"):
        if message.get(name) is not None:
            return {"thinking": message[name], **message, "reasoning_content": message[name]}
    return message


def _raise_exception(message: str) -> NoReturn:
    raise TemplateRejected(f"the chat template says: {message}")


def _too_large() -> NoReturn:
    raise TemplateOverLimit(f"the chat template makes a value of over {MAX_OUTPUT:,} characters")


def _check_widths(*arguments: Any) -> None:
    if any(isinstance(argument, int) and argument > MAX_SOURCE for argument in arguments):
        _too_large()


def _with_checked_widths(function: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(function)
    def checked(*args: Any, **kwargs: Any) -> Any:
        _check_widths(*args, *kwargs.values())
        return function(*args, **kwargs)

    return checked


def _namespace(*args: Any, **kwargs: Any) -> Namespace:
    values = dict(*args, **kwargs)
    _check_public(*values)
    return Namespace(values)


def _check_public(*names: Any) -> None:
    """Python itself would look such names up on a namespace, as it does `__html__`."""
    if any(str(name).startswith("_") for name in names):
        raise TemplateRejected("the chat template stores a name that starts with an underscore")


def _to_json(
    value: Any,
    ensure_ascii: bool = False,
    indent: int | None = None,
    separators: tuple[str, str] | None = None,
    sort_keys: bool = False,
) -> str:
    """Jinja's own filter escapes HTML and sorts keys, which no model was trained on."""
    return json.dumps(
        value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys
    )


class _GenerationTag(Extension):
    """Accepts transformers' `{% generation %}` blocks, which change no text."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        return nodes.Scope(body, lineno=line)


@lru_cache(maxsize=64)
def _compiled(source: str) -> CodeType:
    """The preflight and the data each open the same template several times."""
    sandbox = _Sandbox()
    return sandbox.compile(_metered(sandbox.parse(source)))


def _metered(tree: nodes.Template) -> nodes.Template:
    """Pass each turn of a loop, and each assigned value, through the sandbox's meter."""

    def meter(value: nodes.Expr) -> nodes.Filter:
        return nodes.Filter(value, "_meter", [], [], None, None, lineno=value.lineno)

    _check_public(*(target.attr for target in tree.find_all(nodes.NSRef)))
    for loop in list(tree.find_all(nodes.For)):
        loop.body.insert(0, nodes.ExprStmt(meter(nodes.Const(0)), lineno=loop.lineno))
        if isinstance(loop.test, nodes.Expr):
            loop.test = meter(loop.test)
    for assignment in list(tree.find_all(nodes.Assign)):
        if isinstance(assignment.node, nodes.Expr):
            assignment.node = meter(assignment.node)
    return tree


class _Sandbox(ImmutableSandboxedEnvironment):
    """Jinja's sandbox keeps a template from Python. This one also bounds its time and memory."""

    intercepted_binops = frozenset(["*", "**"])
    _DICT_ATTRIBUTES = frozenset(dir(dict))
    _TICKS_PER_LOOK = 16  # reading the processor's clock is a system call

    def __init__(self) -> None:
        super().__init__(
            trim_blocks=True,
            lstrip_blocks=True,
            extensions=[_GenerationTag, loopcontrols],
            optimized=False,  # the optimizer would run filters while compiling, off the clock
        )
        self.filters.update(tojson=_to_json, _meter=self._meter)
        for name in ("batch", "center", "indent", "slice"):
            self.filters[name] = _with_checked_widths(self.filters[name])
        # Given the class itself, a template could change a message with `dict.update(message)`.
        plain_dict = lambda *args, **kwargs: dict(*args, **kwargs)  # noqa: E731
        vars(plain_dict)["fromkeys"] = dict.fromkeys
        self.globals.update(dict=plain_dict, namespace=_namespace)
        self.restart_clock()

    def restart_clock(self) -> None:
        self._ticks, self._deadline = 0, 0.0

    def _meter(self, value: Any) -> Any:
        self._ticks += 1
        if self._ticks % self._TICKS_PER_LOOK == 0:
            now = time.thread_time()
            self._deadline = self._deadline or now + MAX_SECONDS
            if now > self._deadline:
                raise TemplateOverLimit(f"the chat template ran for over {MAX_SECONDS:g} seconds")
        if type(value) in (str, list, tuple) and len(value) > MAX_OUTPUT:
            _too_large()
        return value

    def call(self, context: Context, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        if isinstance(getattr(function, "__self__", None), str):  # such as `ljust`
            _check_widths(*args, *kwargs.values())
        return self._meter(super().call(context, function, *args, **kwargs))

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        if isinstance(left, int) and isinstance(right, int):
            bits = left.bit_length() * right if operator == "**" else left.bit_length()
            if max(bits, right.bit_length()) > 2**12:
                _too_large()
        for sequence, times in ((left, right), (right, left)):
            repeated = isinstance(sequence, str | list | tuple) and isinstance(times, int)
            if repeated and len(sequence) * times > MAX_OUTPUT:
                _too_large()
        return super().call_binop(context, operator, left, right)

    def getattr(self, obj: Any, attribute: str) -> Any:
        # `message.role` is most of what a template does, and Jinja gets there by an exception.
        if type(obj) is dict and attribute not in self._DICT_ATTRIBUTES:
            return obj[attribute] if attribute in obj else self.undefined(obj=obj, name=attribute)
        # Neither of these has a public attribute that the sandbox would withhold.
        if type(obj) in (Namespace, LoopContext) and not attribute.startswith("_"):
            value = getattr(obj, attribute, missing)
            return self.undefined(obj=obj, name=attribute) if value is missing else value
        return super().getattr(obj, attribute)
