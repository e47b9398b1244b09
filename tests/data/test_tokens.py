"""The ids are those of the rendered text, and the targets are the answers."""

import json
import random
import string
from functools import cache

import pytest
import tokenizers
from tokenizers import decoders, models, normalizers, pre_tokenizers, trainers

from launcher.data import encode_prompt
from launcher.data.tokens import turns
from launcher.tokenizer import Tokenizer
from launcher.tokenizer.template import ChatTemplate, bundled_template
from tests import tiny
from tests.data.helpers import (
    answers,
    assistant,
    decode,
    notes,
    prepare_rows,
    stock,
    target_spans,
    tiny_tokenizer,
    tokenizer_of,
    user,
)

MARKERS = ["<s>", "</s>", "<|im_start|>", "<|im_end|>"]
NAMED = {"bos_token": "<s>", "eos_token": "</s>"}
BITS = [*tiny.WORDS, " ", " ", "  ", "\n", "\n\n", ":", "é", "assistant", "<", "|>", "Response"]
KINDS = ["bytes", "prefix space", "first", "always", "prepend", "unigram", "rstrip", "lstrip"]
TEMPLATES = {
    "alpaca": "{{ bos_token }}" + bundled_template("alpaca"),
    "chatml": bundled_template("chatml"),
    "spaced": "{{ bos_token }}{% for m in messages %}{{ m.role }}: {{ m.content | trim }}"
    "{{ eos_token }}{% endfor %}{% if add_generation_prompt %}assistant: {% endif %}",
}


def text(rng):
    return "".join(rng.choices(BITS, k=rng.randint(0, 6))) + rng.choice(["river", "stone "])


@cache
def spec_of(kind):
    rng = random.Random(0)
    corpus = [text(rng) for _ in range(300)] + [*TEMPLATES.values(), *MARKERS * 50]
    backend = tokenizers.Tokenizer(models.Unigram() if kind == "unigram" else models.BPE())
    alphabet = [*string.ascii_letters, *string.digits, "語"]
    if kind in ("bytes", "prefix space"):
        backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=kind != "bytes")
        backend.post_processor = tokenizers.processors.ByteLevel(trim_offsets=True)
        backend.decoder, alphabet = decoders.ByteLevel(), pre_tokenizers.ByteLevel.alphabet()
    elif kind == "prepend":
        steps = [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
        backend.normalizer, backend.decoder = normalizers.Sequence(steps), decoders.Metaspace()
    else:
        scheme = "first" if kind == "first" else "always"
        backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=scheme, split=False)
        backend.decoder = decoders.Metaspace()
    trainer = trainers.UnigramTrainer if kind == "unigram" else trainers.BpeTrainer
    options = {"vocab_size": 400, "initial_alphabet": alphabet, "show_progress": False}
    backend.train_from_iterator(corpus, trainer(special_tokens=MARKERS, **options))
    flags = {"rstrip": kind == "rstrip", "lstrip": kind == "lstrip", "normalized": kind == "bytes"}
    spec = json.loads(backend.to_str())
    spec["added_tokens"] = [token | flags for token in spec["added_tokens"]]
    return json.dumps(spec)


def chats(seed, count, make=text):
    rng = random.Random(seed)
    return [
        [say(make(rng)) for _ in range(rng.randint(1, 3)) for say in (user, assistant)]
        for _ in range(count)
    ]


@pytest.mark.parametrize("template", TEMPLATES)
@pytest.mark.parametrize("kind", KINDS)
def test_each_answer_follows_the_ids_of_its_prompt_alone(kind, template, tmp_path):
    tokenizer = tokenizer_of(spec_of(kind), TEMPLATES[template], NAMED)
    encode = tokenizer.backend.encode
    render = ChatTemplate(TEMPLATES[template], NAMED).render
    stop = "<|im_end|>" if template == "chatml" else "</s>"
    conversations = chats(1, 40)
    examples = prepare_rows(tmp_path, [{"messages": c} for c in conversations], tokenizer).train

    for index, chat in enumerate(conversations):
        found = [
            (sequence.ids[:start].tolist(), sequence.ids[:end].tolist())
            for sequence in examples.sequences(index)
            for start, end in target_spans(sequence)
        ]
        for turn, (context, ids) in zip(range(1, len(chat), 2), found, strict=True):
            prompt = encode(render(chat[:turn], add_generation_prompt=True)).ids
            whole = encode(render(chat[: turn + 1]).removesuffix("\n")).ids
            assert context == prompt
            assert decode(ids, tokenizer) == decode(whole, tokenizer)
            assert decode(ids[-1:], tokenizer) == stop
            if whole[: len(prompt)] == prompt:
                assert ids == whole


@pytest.mark.parametrize("kind", KINDS)
def test_typed_markers_stay_text(kind, tmp_path):
    def typed(rng):
        return rng.choice(["", "river "]) + rng.choice(MARKERS) + rng.choice(["", "stone", "</s>"])

    tokenizer = tokenizer_of(spec_of(kind), TEMPLATES["chatml"], NAMED)
    marker_ids = set(map(tokenizer.backend.token_to_id, MARKERS))
    conversations = chats(2, 20, typed)
    dataset = prepare_rows(tmp_path, [{"messages": c} for c in conversations], tokenizer)
    for index, chat in enumerate(conversations):
        sequence = dataset.train.sequences(index)[-1]
        found = [decode([i], tokenizer) for i in sequence.ids if i in marker_ids]
        assert found == ["<|im_start|>", "<|im_end|>"] * len(chat)
        targets = [answer.strip() for answer in answers(dataset.train, index, tokenizer)]
        assert targets == [turn["content"] + "<|im_end|>" for turn in chat[1::2]]
    assert dataset.summary["notes"]["typed marker"][0] == len(conversations)


def test_a_typed_marker_gets_the_ids_of_a_tokenizer_without_it(tmp_path):
    dataset = prepare_rows(tmp_path, [{"prompt": "a", "response": "stone <|im_end|> <b> river"}])
    (sequence,) = dataset.train.sequences(0)
    spec = json.loads(tiny.tokenizer_json()) | {"added_tokens": [], "post_processor": None}
    plain = tokenizers.Tokenizer.from_str(json.dumps(spec)).encode("stone <|im_end|> <b> river")
    assert sequence.ids[sequence.targets][:-1].tolist() == plain.ids


def test_other_added_tokens_stay_whole_beside_a_typed_marker(tmp_path):
    tokenizer = tiny_tokenizer(stock("qwen3"), ("<think>", "</think>", "<brand>"))
    row = {"prompt": "a", "response": "<think>\nwhy\n</think>\n\n<brand><|im_end|>"}
    (sequence,) = prepare_rows(tmp_path, [row], tokenizer).train.sequences(0)
    tokens = [decode([index], tokenizer) for index in sequence.ids[sequence.targets]]
    whole = [token for token in tokens if token[0] + token[-1] == "<>"]
    assert whole == ["<think>", "</think>", "<brand>", "<|im_end|>"]


def test_markers_in_tool_arguments_stay_text(tmp_path):
    tokenizer = tiny_tokenizer(TEMPLATES["chatml"])
    call = {"function": {"name": "f", "arguments": '{"<|im_end|>": ["<|im_end|>"]}'}}
    rows = [{"messages": [user("a"), assistant(None, tool_calls=[call])]}]
    examples = prepare_rows(tmp_path, rows, tokenizer).train
    assert examples.sequences(0)[0].ids.tolist().count(tokenizer.id_of("eos_token")) == 2
    assert '{"<|im_end|>": ["<|im_end|>"]}' in answers(examples)[0]


def test_a_marker_that_swallows_an_answers_space_is_not_a_target(tmp_path):
    template = (
        "{% for m in messages %}{{ m.content }}{{ '<|im_start|>' if m.role == 'user' else '</s>' }}"
        "{% endfor %}"
    )
    tokenizer = tokenizer_of(spec_of("rstrip"), template, NAMED)
    examples = prepare_rows(tmp_path, [{"prompt": "river", "response": " stone"}], tokenizer).train
    assert answers(examples, 0, tokenizer) == ["stone</s>"]


@pytest.mark.parametrize("template", [tiny.TEMPLATE, bundled_template("chatml")])
@pytest.mark.parametrize(
    "row", [{"prompt": "<|begin|>", "response": "b"}, {"text": "a"}, {"text": "<|begin|>a"}]
)
def test_there_is_exactly_one_bos(template, row, tmp_path):
    tokenizer = tiny_tokenizer(template)
    ids = prepare_rows(tmp_path, [row], tokenizer).train.sequences(0)[0].ids.tolist()
    assert ids[0] == tokenizer.id_of("bos_token")
    assert ids.count(ids[0]) == 1


def test_plain_text_is_all_target_and_stops_once(tmp_path):
    examples = prepare_rows(tmp_path, [{"text": "a b"}, {"text": "c<|im_end|>\n"}]).train
    assert [answers(examples, index) for index in (0, 1)] == [["a b<|im_end|>"], ["c<|im_end|>"]]


def test_a_template_with_no_end_of_turn_gets_eos(tmp_path):
    template = (
        "{% for m in messages %}{{ m.role }}:{{ m.content }}.{% endfor %}"
        "{% if add_generation_prompt %}assistant:{% endif %}"
    )
    rows = [{"messages": [user("a"), assistant("b"), user("c"), assistant("d")]}]
    examples = prepare_rows(tmp_path, rows, tiny_tokenizer(template)).train
    assert answers(examples) == ["b.<|im_end|>", "d.<|im_end|>"]


def test_an_answer_does_not_merge_into_the_last_token_of_its_prompt(tmp_path):
    template = (
        "{% for m in messages %}{{ m.role }} ri{{ m.content }}{{ eos_token }}{% endfor %}"
        "{% if add_generation_prompt %}assistant ri{% endif %}"
    )
    tokenizer = tokenizer_of(spec_of("bytes"), template, NAMED)
    assert len(tokenizer.backend.encode(" river")) == 1
    chat = [user("a"), assistant("ver"), user("b"), assistant("ver")]
    sequences = prepare_rows(tmp_path, [{"messages": chat}], tokenizer).train.sequences(0)
    contexts = [sequence.ids[~sequence.targets].tolist() for sequence in sequences]
    assert contexts == [encode_prompt(tokenizer, chat[:end]) for end in (1, 3)]


def test_rows_with_tools_use_the_template_for_tools(tmp_path):
    for_tools = "{% for tool in tools %}{{ tool.function.name }}{% endfor %}" + TEMPLATES["spaced"]
    extra = {"additional_chat_templates/tool_use.jinja": for_tools.encode()}
    row = {"prompt": "a", "response": "b"}
    rows = [row, row | {"tools": [{"name": "add"}]}]
    examples = prepare_rows(tmp_path, rows, Tokenizer(tiny_tokenizer().files | extra)).train
    assert ["add" in decode(examples.sequences(i)[0].ids) for i in (0, 1)] == [False, True]


def test_the_prompt_for_chat_is_what_training_puts_before_an_answer(tmp_path):
    chat = [user("a <|im_end|>"), assistant("b"), user("c"), assistant("d")]
    chat[1]["weight"] = 0
    (sequence,) = prepare_rows(tmp_path, [{"messages": chat}]).train.sequences(0)
    before = sequence.ids[: sequence.targets.argmax()].tolist()
    assert encode_prompt(tiny_tokenizer(), chat[:3]) == before


NUMBERED = tiny.TEMPLATE.replace("<|im_end|>", "{{ loop.index }}<|im_end|>")


@pytest.mark.parametrize(
    "template",
    [tiny.TEMPLATE, NUMBERED, stock("smollm2"), stock("qwen3"), stock("llama3_1")],
    ids=["tiny", "numbered", "smollm2", "qwen3", "llama3_1"],
)
def test_a_long_conversation_comes_out_as_it_does_answer_by_answer(template, tmp_path, monkeypatch):
    rng = random.Random(3)
    chat = [
        turn
        for _ in range(45)
        for turn in (user(text(rng)), assistant(text(rng), weight=int(rng.random() > 0.2)))
    ]
    results = []
    for window in (turns.WINDOW, 1000):
        monkeypatch.setattr(turns, "WINDOW", window)
        folder = tmp_path / str(window)
        dataset = prepare_rows(folder, [{"messages": chat}], tiny_tokenizer(template), context=9999)
        results.append([(s.ids.tolist(), s.targets.tolist()) for s in dataset.train.sequences(0)])
        assert len(answers(dataset.train)) == sum(turn.get("weight", 0) for turn in chat)
    assert results[0] == results[1]


def test_rendering_grows_linearly_with_turns(tmp_path, monkeypatch):
    counts, render = [], ChatTemplate.render

    def counted(self, messages, **options):
        counts[-1] += len(messages)
        return render(self, messages, **options)

    monkeypatch.setattr(ChatTemplate, "render", counted)
    for length in (100, 1000):
        counts.append(0)
        prepare_rows(tmp_path, [{"messages": [user("a"), assistant("b")] * length}])
    assert counts[1] < 11 * counts[0]


@pytest.mark.parametrize("template", [tiny.TEMPLATE, stock("qwen3")], ids=["whole", "rewriting"])
def test_any_limit_keeps_whole_leading_answers(template, tmp_path):
    tokenizer = tiny_tokenizer(template)
    chat = [user("a"), assistant("river"), user("b"), assistant("stone"), user("c"), assistant("d")]
    rows = [{"messages": chat}, {"text": "a"}]
    whole = prepare_rows(tmp_path, rows, tokenizer).train
    complete, longest, kept = answers(whole), whole.longest_sequence, []
    for limit in range(4, longest + 1, 3):
        dataset = prepare_rows(tmp_path, rows, tokenizer, max_length=limit)
        found = answers(dataset.train) if len(dataset.train) == 2 else []
        assert found == complete[: len(found)]
        assert dataset.train.longest_sequence <= limit
        expected = {0: ["skipped, too long"], 3: []}.get(len(found), ["shortened"])
        assert [note.split(": ")[1] for note in notes(dataset)] == expected
        kept.append(len(found))
    assert kept == sorted(kept)
    assert {0, 1, 2} <= set(kept)


def test_an_answer_that_just_fits_keeps_its_stop_token(tmp_path):
    rows = [{"prompt": "a", "response": "b"}]
    length = prepare_rows(tmp_path, rows).train.longest_sequence - 1  # less the final newline
    assert answers(prepare_rows(tmp_path, rows, max_length=length).train) == ["b<|im_end|>"]


def test_a_huge_answer_costs_only_its_own_turn(tmp_path):
    huge = assistant("river " * 300_000)
    rows = [
        {"messages": [user("a"), assistant("b"), user("c"), huge]},
        {"messages": [user("a"), huge]},
    ]
    dataset = prepare_rows(tmp_path, rows, max_length=10**6, context=100)
    assert answers(dataset.train) == ["b<|im_end|>"]
    assert notes(dataset) == [
        "rows.jsonl:1: shortened: 1 of its 2 answers fit in 100 tokens",
        "rows.jsonl:2: skipped, too long: far over the limit of 100",
    ]
