"""Masks under every model's template that TRL ships, against transformers and TRL's own masks."""

import re

import pytest
import tokenizers
from transformers.utils.chat_template_utils import render_jinja_template

from launcher.errors import LaunchError
from tests import tiny
from tests.data.helpers import (
    TRL_TEMPLATES,
    answers,
    assistant,
    decode,
    prepare_rows,
    stock,
    tokenizer_of,
    trained,
    user,
)

NAMES = sorted(path.stem for path in TRL_TEMPLATES.glob("*.jinja") if "_training" not in path.stem)
NAMED = {"bos_token": "<|begin|>", "eos_token": "</s>"}
TAG = r"</?[|｜]?[\w▁]+[|｜]?>|\[/?[A-Z_]+\]"
# Each answer also stands in its own question, and in the next one.
CHAT = [user("Say Paris"), assistant("Paris"), user("Not Paris: Rome"), assistant("Rome")]

# They read only lists of parts, so that a plain message comes out empty.
VISION_ONLY = ("idefics2", "idefics3", "llava_next", "smolvlm")
# Their prompt opens a reasoning block that an answer without reasoning does not have.
OPENS_REASONING = (
    r"deepseek_r1_distill|deepseekv3|glm4_7|glm5|lfm2_2_5_v[35]|nemotron.*|olmo3_think.*"
)
# How a twin's targets differ from ours, apart from white space around them.
TWIN_DIFFERENCES = {
    # It also trains the EOS that the template prints after the last end of turn.
    r"phi3.*|phi4_mini.*": lambda text: text.removesuffix("</s>"),
    # It also trains the <think> that the prompt supplies.
    r"nemotron.*": lambda text: text.replace("<think>", ""),
    # It trains earlier answers as history shows them. We train each as it is generated.
    r"deepseekv4.*": lambda text: "</think>" + text,
    r"gptoss": lambda text: text.replace("<|end|>", "<|return|>"),
    r"olmo3.*": lambda text: text.replace("<|im_end|>", "</s>"),
}


def tokenizer_for(source):
    """Every tag that the template prints is one token, as in its model's tokenizer."""
    backend = tokenizers.Tokenizer.from_str(tiny.tokenizer_json())
    backend.post_processor = None
    backend.add_special_tokens(sorted({*re.findall(TAG, source), "</s>"}))
    return tokenizer_of(backend.to_str(), source, NAMED)


def rendered(source, messages, **options):
    return render_jinja_template([messages], chat_template=source, **NAMED, **options)


def without_space(text):
    return "".join(text.split())


def test_the_templates_are_there():
    assert len(NAMES) > 100


@pytest.mark.parametrize("name", NAMES)
def test_each_answer_and_its_end_are_the_targets(name, tmp_path):
    source = stock(name)
    tokenizer = tokenizer_for(source)
    rows = [{"messages": CHAT[:2]}, {"messages": CHAT}]
    if name in VISION_ONLY:
        with pytest.raises(LaunchError, match="chat template"):
            prepare_rows(tmp_path, rows, tokenizer, context=50_000)
        return
    examples = prepare_rows(tmp_path, rows, tokenizer, context=50_000).train
    found = [run for sequence in examples.sequences(1) for run in trained(sequence, tokenizer)]
    assert trained(examples.sequences(0)[0], tokenizer) == found[:1]
    assert len(found) == 2

    for index, (context, target) in zip((1, 3), found, strict=True):
        opening, answer, closing = target.partition(CHAT[index]["content"])
        assert answer
        assert re.fullmatch(rf"\s*({TAG})+", closing)
        assert re.sub(TAG, "", opening).strip() in ("", "final", "to=user")
        (prompt,), _ = rendered(source, CHAT[:index], add_generation_prompt=True)
        if re.fullmatch(OPENS_REASONING, name):
            assert prompt.rstrip() in (context, context + "<think>")
        else:
            assert context == prompt

    twin = TRL_TEMPLATES / f"{name}_training.jinja"
    if twin.exists():
        (text,), (spans,) = rendered(twin.read_text(), CHAT, return_assistant_tokens_mask=True)
        theirs = without_space("".join(text[start:end] for start, end in spans))
        ours = without_space("".join(target for _, target in found))
        for pattern, accounted in TWIN_DIFFERENCES.items():
            if re.fullmatch(pattern, name):
                assert ours != theirs
                theirs = accounted(theirs)
        assert ours == theirs


def prepared(name, tmp_path, row):
    tokenizer = tokenizer_for(stock(name))
    examples = prepare_rows(tmp_path, [row], tokenizer, context=50_000).train
    texts = [decode(sequence.ids, tokenizer) for sequence in examples.sequences(0)]
    return texts, answers(examples, 0, tokenizer)


def test_reasoning_is_trained_but_left_out_of_history(tmp_path):
    turns = [user("a"), assistant("b", reasoning="why b"), user("c"), assistant("d", thinking="so")]
    texts, targets = prepared("qwen3", tmp_path, {"messages": turns})
    assert targets == [
        "<think>\nwhy b\n</think>\n\nb<|im_end|>",
        "<think>\nso\n</think>\n\nd<|im_end|>",
    ]
    assert ["why b" in text for text in texts] == [True, False]


def test_typed_reasoning_does_not_get_a_second_block(tmp_path):
    turns = [user("a"), assistant("<think>\nwhy\n</think>\n\nb")]
    (text,), targets = prepared("qwen3_8", tmp_path, {"messages": turns})
    assert targets == ["why\n</think>\n\nb<|im_end|>"]
    assert text.endswith("assistant\n<think>\nwhy\n</think>\n\nb<|im_end|>\n")


def test_typed_reasoning_that_the_template_cuts_is_refused(tmp_path):
    turns = [user("why"), assistant("<think>why</think>b")]
    with pytest.raises(LaunchError, match=r"rows.jsonl:1: .* drops part of the answer .*chatml"):
        prepared("deepseek_r1_distill", tmp_path, {"messages": turns})


def test_a_system_prompt_that_only_the_prompt_shows_is_kept(tmp_path):
    row = {"system": "Be brief.", "messages": CHAT}
    texts, _ = prepared("mistral_nemo", tmp_path, row)
    assert texts == [
        "<|begin|>[INST]Be brief.\n\nSay Paris[/INST]Paris</s>",
        "<|begin|>[INST]Say Paris[/INST]Paris</s>[INST]Be brief.\n\nNot Paris: Rome[/INST]Rome</s>",
    ]


TOOL_ROW = {
    "tools": [{"name": "add", "description": "Adds.", "parameters": {"properties": {}}}],
    "conversations": [
        {"from": "human", "value": "One and one?"},
        {"from": "function_call", "value": '{"name": "add", "arguments": {"a": 1}}'},
        {"from": "observation", "value": "2"},
        {"from": "gpt", "value": "Two."},
    ],
}


@pytest.mark.parametrize(
    ("name", "call"),
    [
        ("qwen2_5", '<tool_call>\n{"name": "add", "arguments": {"a": 1}}\n</tool_call><|im_end|>'),
        ("llama3_1", '{"name": "add", "parameters": {"a": 1}}<|eot_id|>'),
        ("mistral_nemo", '"arguments": {"a": 1}, "id": "call00001"}]</s>'),
        ("glm4moe", "<arg_value>1</arg_value>\n</tool_call><|observation|>"),
        ("gptoss", '<|message|>{"a": 1}<|call|>'),
    ],
)
def test_a_tool_call_is_a_target_and_its_result_is_not(name, call, tmp_path):
    _, (first, second) = prepared(name, tmp_path, TOOL_ROW)
    assert first.endswith(call)
    assert "Two." in second
    assert "2" not in first + second


def test_a_template_that_wants_arguments_as_text_gets_them(tmp_path):
    _, targets = prepared("deepseekv3_v4", tmp_path, TOOL_ROW | {"tools": None})
    assert '```json\n{"a": 1}\n```' in targets[0]


@pytest.mark.parametrize(
    ("name", "row", "problem"),
    [
        ("smollm2", TOOL_ROW, "drops tool calls and the list of tools"),
        ("phi3", TOOL_ROW, "tool results"),
        ("qwen2_5", {"messages": [user("a"), assistant("b", reasoning="c")]}, "drops reasoning"),
        ("gemma", {"system": "s", "messages": CHAT}, "System role not supported"),
        ("mistral", {"messages": [user("a"), *CHAT]}, "must alternate"),
    ],
)
def test_what_a_template_would_lose_is_refused_with_the_remedy(name, row, problem, tmp_path):
    with pytest.raises(LaunchError, match=rf"rows.jsonl:1: .*{problem}.*chat_template=chatml"):
        prepared(name, tmp_path, row)
