"""Rendering equals transformers', inside a sandbox."""

from datetime import date
from unittest.mock import Mock

import pytest
from transformers.utils.chat_template_utils import render_jinja_template

from launcher.tokenizer import template
from launcher.tokenizer.template import (
    BUNDLED,
    ChatTemplate,
    TemplateOverLimit,
    TemplateRejected,
    bundled_template,
)
from tests.data.helpers import NAMED, assistant, stock, user

CALL = {"id": "call00001", "function": {"name": "f", "arguments": {"b": "<é>", "a": 1}}}
TOOLS = [{"type": "function", "function": {"name": "f", "description": "<é>", "parameters": {}}}]
CHAT = [
    user("q"),
    assistant("", tool_calls=[CALL], reasoning="r"),
    {"role": "tool", "content": "t", "tool_call_id": "call00001"},
    assistant("a"),
]


@pytest.mark.parametrize("name", ["qwen3", "qwen3_training", "llama3_2", "gptoss", "chatml"])
def test_tools_and_reasoning_render_as_in_transformers(name):
    source = bundled_template(name) if name in BUNDLED else stock(name)
    # Early releases of transformers 5 do not fill in the other names for reasoning.
    chat = [CHAT[0], CHAT[1] | {"reasoning_content": "r", "thinking": "r"}, *CHAT[2:]]
    (expected,), _ = render_jinja_template([chat], tools=TOOLS, chat_template=source, **NAMED)
    assert ChatTemplate(source, NAMED).render(CHAT, tools=TOOLS) == expected


def test_the_alpaca_prompt():
    alpaca = ChatTemplate("{{ bos_token }}" + bundled_template("alpaca"), NAMED)
    assert alpaca.render([user("q"), assistant("a")]) == (
        "<|begin|>Below is an instruction that describes a task. Write a response that "
        "appropriately completes the request.\n\n### Instruction:\nq\n\n### Response:\na<|im_end|>"
    )


def test_a_template_can_print_the_date(monkeypatch):
    monkeypatch.setattr("launcher.tokenizer.template.date", Mock(today=lambda: date(2020, 1, 2)))
    assert ChatTemplate("{{ strftime_now('%d %Y') }}", {}).render([]) == "02 2020"


@pytest.mark.parametrize(
    "source",
    [
        "{{ messages.__class__.__name__ }}",
        "{{ messages.append(1) }}",
        "{{ messages[0].update(role=1) }}",
        "{{ dict.update(messages[0], role=1) }}",
        "{% for m in messages %}{{ loop._iterable.x }}{% endfor %}",
        "{{ namespace(__html__=1) }}",
        "{% include 'other.jinja' %}",
        "{% if %}",
        "{{ " + "(" * 5000 + " }}",
        "{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}",
    ],
    ids=lambda source: source[:40],
)
def test_a_template_cannot_reach_python_or_change_the_data(source):
    messages = [user("q")]
    with pytest.raises(TemplateRejected):
        ChatTemplate(source, {}).render(messages)
    assert messages == [user("q")]


@pytest.mark.parametrize(
    "source",
    [
        "{% set r = range(99999) %}{% for a in r %}{% for b in r %}{% endfor %}{% endfor %}",
        "{% macro f(n) %}{% if n %}{{ f(n - 1) ~ f(n - 1) }}{% endif %}{% endmacro %}{{ f(60) }}",
    ],
)
def test_a_template_that_runs_on_is_stopped(source, monkeypatch):
    monkeypatch.setattr(template, "MAX_SECONDS", 0.05)
    with pytest.raises(TemplateOverLimit, match="ran for over"):
        ChatTemplate(source, {}).render([])
