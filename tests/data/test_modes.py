"""Thinking modes and `chat_template_kwargs`."""

import pytest
from transformers.utils.chat_template_utils import render_jinja_template

from launcher.data import encode_prompt
from launcher.errors import LaunchError
from launcher.tokenizer.template import with_defaults, with_template_defaults
from tests import tiny
from tests.data.helpers import answers, decode, prepare_rows, stock, tiny_tokenizer, trained, user

PLAIN = {"question": "q", "answer": "a"}
REASONED = PLAIN | {"reasoning": "r"}
STRIPPING = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content.split('</think>')[-1] }}"
    "<|im_end|>{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n<think>\n{% endif %}"
)


def turns(dataset):
    """Each example as what its prompt adds after the role's name, and its target."""
    runs = [trained(dataset.train.sequences(index)[0])[0] for index in range(len(dataset.train))]
    return [(context.rpartition("assistant\n")[2], target) for context, target in runs]


def test_reasoning_that_a_finished_turn_drops_is_trained_after_the_prompt(tmp_path):
    typed = ["<think>\nr\n</think>\n\na", "<think>r</think>a", "r\n</think>\n\na"]
    rows = [REASONED, *(PLAIN | {"answer": answer} for answer in typed), PLAIN]
    assert turns(prepare_rows(tmp_path, rows, tiny_tokenizer(STRIPPING))) == [
        *[("<think>\n", "r\n</think>\n\na<|im_end|>")] * 4,
        ("<think>\n", "\n</think>\n\na<|im_end|>"),
    ]


def test_each_row_gets_its_mode_and_most_rows_decide_the_runs(tmp_path):
    tokenizer = tiny_tokenizer(stock("qwen3_5_nothink"))
    dataset = prepare_rows(tmp_path, [REASONED, PLAIN, REASONED], tokenizer)
    assert turns(dataset)[:2] == [
        ("<think>\n", "r\n</think>\n\na<|im_end|>"),
        ("<think>\n\n</think>\n\n", "a<|im_end|>"),
    ]
    assert dataset.template_kwargs == {"enable_thinking": True}

    saved = with_template_defaults(tokenizer, dataset.template_kwargs)
    (sequence,) = dataset.train.sequences(0)
    assert encode_prompt(saved, [user("q")]) == sequence.ids[: sequence.targets.argmax()].tolist()
    assert turns(prepare_rows(tmp_path, [REASONED, PLAIN, REASONED], saved)) == turns(dataset)
    assert with_template_defaults(tokenizer, {"enable_thinking": False}) is tokenizer


def test_a_row_overrides_the_recipe_which_overrides_the_fitting_mode(tmp_path):
    off = {"enable_thinking": False}
    rows = [PLAIN, PLAIN | {"chat_template_kwargs": off}, PLAIN | {"enable_thinking": False}]
    rows.append(PLAIN | {"chat_template_kwargs": '{"enable_thinking": false}'})
    tokenizer = tiny_tokenizer(stock("qwen3"))
    dataset = prepare_rows(tmp_path, rows, tokenizer, kwargs={"enable_thinking": True})
    assert turns(dataset) == [
        ("", "<think>\n\n</think>\n\na<|im_end|>"),
        *[("<think>\n\n</think>\n\n", "a<|im_end|>")] * 3,
    ]


@pytest.mark.parametrize(
    ("name", "kwargs"),
    [
        ("qwen3", {"enable_thinking": False}),
        ("gemma4_v5", {"enable_thinking": False}),
        ("deepseekv4_1_flash", {"thinking_mode": "chat"}),
        ("mistral_medium_3_5", {"reasoning_effort": "none"}),
    ],
)
def test_reasoning_with_thinking_turned_off_is_refused(name, kwargs, tmp_path):
    with pytest.raises(LaunchError, match=r"rows.jsonl:1: it has reasoning, but .* thinking off"):
        prepare_rows(tmp_path, [REASONED], tiny_tokenizer(stock(name)), kwargs=kwargs)


def test_gemma_4_gets_reasoning_in_its_own_channel_under_its_header(tmp_path):
    rows = [REASONED, PLAIN | {"answer": "<think>r</think>a"}]
    examples = prepare_rows(tmp_path, rows, tiny_tokenizer(stock("gemma4"), ("<turn|>",))).train
    for index in (0, 1):
        assert answers(examples, index, tiny_tokenizer(stock("gemma4"), ("<turn|>",))) == [
            "<|channel>thought\nr\n<channel|>a<turn|>"
        ]
        assert "<|think|>" in decode(examples.sequences(index)[0].ids)


def test_arguments_that_cannot_act_are_named_or_refused(tmp_path):
    dataset = prepare_rows(tmp_path, [PLAIN], kwargs={"enable_thinkng": False})
    assert "enable_thinkng: the template does not use it" in dataset.summary["left_out"][0]
    with pytest.raises(LaunchError, match="`messages` cannot be set"):
        prepare_rows(tmp_path, [PLAIN], kwargs={"messages": []})


def test_saved_defaults_reach_transformers_as_values_and_stay_text():
    kwargs = {"a": 'é "%}{{ 1 }}\\\n', "b": [None, {"c": {"d": 1.5}}], "e": False}
    source = "{{ [a, b, e] | tojson }}" + tiny.TEMPLATE

    def render(template, **options):
        return render_jinja_template([[user("q")]], chat_template=template, **options)[0]

    assert render(with_defaults(source, kwargs)) == render(source, **kwargs)
    assert render(with_defaults(source, kwargs), e=True) == render(source, **kwargs | {"e": True})
    assert render(with_defaults(source, kwargs, fixed=True), e=True) == render(source, **kwargs)
