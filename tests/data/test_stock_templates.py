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
    target_spans,
    tokenizer_of,
    user,
)

NAMES = sorted(path.stem for path in TRL_TEMPLATES.glob("*.jinja") if "_training" not in path.stem)
NAMED = {"bos_token": "<|begin|>", "eos_token": "</s>"}
TAG = r"</?[|｜]?[\w▁]+[|｜]?>|\[/?[A-Z_]+\]"
# Each answer also stands in its own question, and in the next one.
CHAT = [user("Say Paris"), assistant("Paris"), user("Not Paris: Rome"), assistant("Rome")]

# They read only lists of parts, so that a plain message comes out empty.
VISION_ONLY = ("idefics2", "idefics3", "llava_next", "smolvlm")
# How a twin's targets differ from ours, apart from white space around them.
TWIN_DIFFERENCES = {
    # It also trains the EOS that the template prints after the last end of turn.
    r"phi3.*|phi4_mini.*": lambda text: text.removesuffix("</s>"),
    # It trains earlier answers as history shows them. We train each as it is generated.
    r"gptoss": lambda text: text.replace("<|end|>", "<|return|>"),
    r"olmo3.*": lambda text: text.replace("<|im_end|>", "</s>"),
}


def tokenizer_for(source):
    """Every tag that the template prints is one token, as in its model's tokenizer."""
    backend = tokenizers.Tokenizer.from_str(tiny.tokenizer_json())
    backend.post_processor = None
    backend.add_special_tokens(sorted({*re.findall(TAG, source), "</s>"}))
    backend.add_tokens(["\n\n"])  # which can span the end of a prompt and the start of its answer
    return tokenizer_of(backend.to_str(), source, NAMED)


def rendered(source, messages, **options):
    return render_jinja_template([messages], chat_template=source, **NAMED, **options)


def answer_text(text):
    """Twins train an empty reasoning block even where the prompt supplies it."""
    return re.sub(r"\s|</?think>", "", text)


def test_the_templates_are_there():
    assert len(NAMES) > 100


def inference_prompt(source, messages, thinking, **options):
    """What transformers gives, with thinking switched on or off in each family's spelling."""
    if "enable_thinking" in source:
        options["enable_thinking"] = thinking
    elif "thinking is defined" in source and "set thinking = false" in source:
        options["thinking"] = thinking
    elif thinking and "[MODEL_SETTINGS]" in source:
        options["reasoning_effort"] = "high"
    (prompt,), _ = rendered(source, messages, add_generation_prompt=True, **options)
    return prompt


def contexts_and_targets(examples, index, tokenizer):
    """For each answer, the ids before it and its own text."""
    for sequence in examples.sequences(index):
        for start, end in target_spans(sequence):
            yield sequence.ids[:start].tolist(), decode(sequence.ids[start:end], tokenizer)


def with_reasoning(messages, *, only_last=False):
    return [
        turn
        | {
            "reasoning_content": f"Hence {turn['content']}.",
            "thinking": f"Hence {turn['content']}.",
        }
        if turn["role"] == "assistant" and (turn is messages[-1] or not only_last)
        else turn
        for turn in messages
    ]


@pytest.mark.parametrize("name", NAMES)
def test_each_target_follows_the_prompt_that_inference_gives(name, tmp_path):
    source = stock(name)
    tokenizer = tokenizer_for(source)
    if name in VISION_ONLY:
        with pytest.raises(LaunchError, match="chat template"):
            prepare_rows(tmp_path, [{"messages": CHAT}], tokenizer)
        return
    chats = [CHAT]
    if re.search(r"think|thought|THINK|reasoning_content", source):
        typed = [CHAT[0], assistant("<think>\nHence Paris.\n</think>\n\nParis")]
        chats += [with_reasoning(CHAT), with_reasoning(CHAT, only_last=True), typed]
    rows = [{"messages": chat} for chat in chats]
    examples = prepare_rows(tmp_path, rows, tokenizer, context=50_000).train

    for number, chat in enumerate(chats):
        found = list(contexts_and_targets(examples, number, tokenizer))
        assert len(found) == len(chat) // 2
        for index, (context, target) in zip((1, 3), found, strict=False):
            prompt = inference_prompt(source, chat[:index], thinking=chat is not CHAT)
            assert decode(context, tokenizer) == prompt
            assert context == tokenizer.backend.encode(prompt).ids
            opening, answer, closing = target.rpartition(CHAT[index]["content"])
            assert answer
            assert re.fullmatch(rf"\s*({TAG})+", closing)
            assert ("Hence" in opening) == ("Hence" in str(chat[index]))
            # A reasoning block is opened at most once, and closed before the answer.
            turn = prompt.rpartition(CHAT[index - 1]["content"])[2] + opening
            assert turn.count("<think>") <= turn.count("</think>") <= 1
            if chat is CHAT:
                assert re.sub(TAG, "", opening).strip() in ("", "final", "to=user")

    twin = TRL_TEMPLATES / f"{name}_training.jinja"
    if twin.exists():
        (text,), (spans,) = rendered(twin.read_text(), CHAT, return_assistant_tokens_mask=True)
        theirs = "".join(text[start:end] for start, end in spans)
        for pattern, accounted in TWIN_DIFFERENCES.items():
            theirs = accounted(theirs) if re.fullmatch(pattern, name) else theirs
        assert answer_text("".join(answers(examples, 0, tokenizer))) == answer_text(theirs)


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
