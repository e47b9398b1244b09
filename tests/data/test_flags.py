"""Whatever in a row could change what is trained is honoured or refused, never ignored."""

import json
import re

import pyarrow as pa
import pytest
import yaml
from pyarrow import parquet

from launcher.errors import LaunchError
from launcher.tokenizer.template import bundled_template
from tests.data.helpers import (
    answers,
    assistant,
    decode,
    exchanges,
    notes,
    prepare,
    prepare_rows,
    tiny_tokenizer,
    user,
)

CHATML = tiny_tokenizer(bundled_template("chatml"))
PAIR = {"question": "q", "answer": "a"}
OFF = [
    *({"weight": 0}, {"weight": 0.0}, {"loss": False}, {"loss_weight": 0.0}, {"train": False}),
    *({"training": "false"}, {"masked": True}, {"step_loss_mask": 0}, {"Loss Scale": "0"}),
    *({"label": False}, {"calculate_loss": False}, {"ignoreLoss": True}),
    {"metadata": {"source": "web", "train": False}},
]


def test_an_answer_that_is_switched_off_is_context_only(tmp_path):
    wrong = [assistant("41", **flag) for flag in OFF]
    wrong.append(assistant([{"type": "text", "text": "41", "train": False}]))
    right = assistant("42", loss=True, masked=False, label="inform", toxic=False, id=7)
    asked = user("q") | {"loss_weight": 0.0}
    rows = [{"messages": [asked, turn, user("r"), right]} for turn in wrong]
    pairs = [{"input": "q", "output": "41", "output_with_loss": False}]
    rows.append({"conversation": [*pairs, {"input": "r", "output": "42"}]})
    examples = prepare_rows(tmp_path, rows).train
    assert exchanges(examples) == [("q", "41", "r", "42")] * len(rows)
    assert {tuple(answers(examples, index)) for index in range(len(rows))} == {("42<|im_end|>",)}


def test_a_row_that_is_switched_off_is_skipped_and_listed(tmp_path):
    rows = [PAIR | flag for flag in ({"weight": 0}, {"label": False}, {"kto_tag": False})]
    dataset = prepare_rows(tmp_path, [*rows, PAIR | {"label": True, "weight": 1, "images": []}])
    assert dataset.train.origin(0).endswith(":4")
    assert [note.split(": ")[1] for note in notes(dataset)] == ["skipped, switched off"] * 3


def chat(*turns):
    return {"messages": list(turns)}


HALF = [{"type": "text", "text": "a", "train": False}, {"type": "text", "text": "b"}]


@pytest.mark.parametrize(
    ("row", "message"),
    [
        (chat(user("q"), assistant("a", loss_weight=2)), "the loss_weight 2"),
        (chat(user("q"), assistant("a", train_detail=[{"train": False}])), "the train_detail"),
        (chat(user("q"), assistant("a", mask=True)), "the mask True"),
        (chat(user("q"), assistant("a", isTarget=False)), "the isTarget False"),
        (chat(user("q"), assistant("a", excluded="yes")), "the excluded yes"),
        (chat(user("q"), assistant("a")) | {"labels": [False, True]}, "the labels [False"),
        (chat(user("q") | {"attachments": [{"url": "a"}]}, assistant("a")), "media in `attach"),
        (chat(user("q"), assistant("a")) | {"instruction": "Rhyme."}, "`instruction` is not in"),
        ({"segments": [{"label": False, "text": "a"}]}, "cannot tell which columns"),
        (chat(user("q"), assistant("a", loss=True, weight=0)), "one flag that says"),
        (chat(user("q") | {"train": True}, assistant("a")), "Only answers can be trained"),
        (chat(user("q"), assistant(HALF)), "only some parts"),
        (chat(user("q"), assistant("a", channel="analysis")), "has a `channel`"),
        (chat(user("q") | {"images": ["a"]}, assistant("a")), "media in `images`"),
        (chat(user("q"), assistant([2, 3, 5])), "is the list [2, 3, 5]"),
        (chat(user("q"), assistant(["red", "green"])), "is the list ['red'"),
        (chat(user("q"), assistant([{"text": "Rome", "label": "place"}])), "is the list"),
        (chat(user("q"), assistant("", tool_calls=[{"name": "f", "kw": {"a": 1}}])), "has `kw`"),
        (chat(user("q"), assistant("a")) | {"reasoning": "why"}, "`reasoning` is not in its"),
        (chat(user("q")) | {"response": "a"}, "`response` may be that answer"),
    ],
)
def test_what_cannot_be_honoured_is_refused(row, message, tmp_path):
    with pytest.raises(LaunchError, match=f"rows.jsonl:1: .*{re.escape(message)}"):
        prepare_rows(tmp_path, [row])


@pytest.mark.parametrize(
    "column",
    [
        *({"images": ["kite.jpg"]}, {"Audio Path": "a"}, {"videos": [["a"]]}, {"scan": "b.PNG"}),
        *({"clip": {"bytes": "a"}}, {"weight": 2.5}, {"choices": ["a", "b"]}),
        *({"label": 0}, {"tool_calls": [{"name": "f"}]}, {"thumbnail": "a.png?size=2"}),
    ],
)
def test_a_column_that_matters_is_refused_until_it_is_ignored_by_name(column, tmp_path):
    with pytest.raises(LaunchError, match=r"rows\.jsonl:1: ") as refusal:
        prepare_rows(tmp_path, [PAIR | column])
    settings = yaml.safe_load(re.search(r"`data\.(columns: .*)`", str(refusal.value))[1])
    assert exchanges(prepare_rows(tmp_path, [PAIR | column], **settings).train) == [("q", "a")]


def test_a_label_beside_a_text_is_its_answer(tmp_path):
    rows = [{"id": 1, "text": "My parcel never came", "label": "delivery", "notes": "n"}]
    found = exchanges(prepare_rows(tmp_path, rows, system="Sort it.").train)
    assert found == [("Sort it.", "My parcel never came", "delivery")]


@pytest.mark.parametrize("other", ["category", "summary", "score", "topic_id", "valid", "system"])
def test_another_column_beside_a_text_is_asked_about(other, tmp_path):
    rows = [{"text": "t", other: "x", "url": "u"}]
    with pytest.raises(LaunchError, match=f"could be a prompt whose answer is `{other}`"):
        prepare_rows(tmp_path, rows)
    assert answers(prepare_rows(tmp_path, rows, columns={"text": "text"}).train) == ["t<|im_end|>"]


def test_a_label_does_not_switch_off_plain_text(tmp_path):
    rows = [{"text": "a", "label": 0}, {"text": "b", "label": False}]
    assert len(prepare_rows(tmp_path, rows, columns={"text": "text"}).train) == 2


def test_plain_text_has_no_place_for_a_system_prompt(tmp_path):
    with pytest.raises(LaunchError, match="no place for a system prompt"):
        prepare_rows(tmp_path, [{"text": "t", "source": "web"}], system="s")


PAIRS = [{"system": "s", "input": "h", "output": "g"}, {"input": "q", "output": "a"}]


def test_pairs_stand_wherever_messages_may(tmp_path):
    rows = [
        PAIRS,
        {"conversation": PAIRS},
        {"messages": json.dumps(PAIRS)},
        {"system": "s", "dialog": [{"human": "h", "assistant": "g"}, ["q", "a"]]},
        {"history": PAIRS[:1], "question": "q", "answer": "a"},
    ]
    assert exchanges(prepare_rows(tmp_path, rows).train) == [("s", "h", "g", "q", "a")] * 5


def test_pairs_under_an_unknown_name_are_not_torn_into_rows(tmp_path):
    with pytest.raises(LaunchError, match="cannot tell which columns"):
        prepare_rows(tmp_path, [{"turns": PAIRS}] * 2)
    examples = prepare_rows(tmp_path, [{"turns": PAIRS}], columns={"messages": "turns"}).train
    assert exchanges(examples) == [("s", "h", "g", "q", "a")]


def tool(name, *parameters):
    properties = {key: {"type": "string"} for key in parameters}
    return {"name": name, "parameters": {"type": "object", "properties": properties}}


def called(name, **arguments):
    return {"name": name, "arguments": arguments}


def printed(*calls):
    return "\n".join(f"<tool_call>\n{json.dumps(call)}\n</tool_call>" for call in calls)


def test_text_and_calls_are_one_turn_in_every_form(tmp_path):
    calls = [called("tide", port="Brill"), called("tide", port="Oster")]
    results = [{"role": "tool_response", "content": text} for text in "12"]
    factory = [{"type": "tool_call", "value": json.dumps(call)} for call in calls]
    anthropic = [{"type": "tool_use", "name": "tide", "input": c["arguments"]} for c in calls]
    text = {"type": "text", "text": "Both."}
    forms = [
        [assistant("Both.", tool_calls=calls), *results],
        [
            assistant("Both."),
            *({"role": "tool_call", "content": json.dumps(c)} for c in calls),
            *results,
        ],
        [assistant("Both."), assistant(None, tool_calls=calls), *results],
        [assistant([text, *factory]), *results],
        [
            assistant([text, *anthropic]),
            user([{"type": "tool_result", "content": n} for n in "12"]),
        ],
    ]
    examples = prepare_rows(
        tmp_path, [chat(user("q"), *f, assistant("a")) for f in forms], CHATML
    ).train
    assert answers(examples) == [f"Both.\n{printed(*calls)}<|im_end|>", "a<|im_end|>"]
    assert exchanges(examples) == exchanges(examples)[:1] * len(forms)


def test_arrows_padding_is_not_trained_but_a_real_null_is(tmp_path):
    rows = [
        {"tools": [tool(name, key)]}
        | chat(user("q"), assistant("", tool_calls=[called(name, **{key: "x"})]))
        for name, key in (("tide", "port"), ("stock", "item"))
    ]
    table = pa.Table.from_pylist(rows)
    parquet.write_table(table, tmp_path / "rows.parquet")
    assert table.to_pylist() != rows

    def texts(dataset):
        return [decode(dataset.train.sequences(index)[0].ids) for index in (0, 1)]

    clean = texts(prepare_rows(tmp_path, rows, CHATML))
    assert texts(prepare_rows(tmp_path, table.to_pylist(), CHATML)) == clean
    assert texts(prepare(tmp_path, tmp_path / "rows.parquet", CHATML)) == clean
    toolless = [{"messages": row["messages"]} for row in table.to_pylist()]
    assert "null" not in "".join(texts(prepare_rows(tmp_path, toolless, CHATML)))

    call = called("tide", port="Brill", day=None)
    row = {"tools": [tool("tide", "port", "day")]} | chat(
        user("q"), assistant("", tool_calls=[call])
    )
    assert answers(prepare_rows(tmp_path, [row], CHATML).train) == [printed(call) + "<|im_end|>"]


BY_ID = (
    "{% for m in messages %}<|im_start|>{{ m.role }}{{ m.tool_call_id }}\n{{ m.content }}"
    "{% for c in m.tool_calls or [] %}{{ c.id }}{{ c.function.arguments | tojson }}{% endfor %}"
    "<|im_end|>{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


@pytest.mark.parametrize(
    ("given", "trained"),
    [
        ("functions.tide:3", "functions.tide:3"),
        ("call_9", "functions.tide:0"),
        (None, "functions.tide:0"),
    ],
)
def test_a_template_that_prints_only_a_calls_id_gets_one_that_names_it(given, trained, tmp_path):
    call = {"id": given, "function": called("tide")}
    result = {"role": "tool", "content": "t", "tool_call_id": given}
    row = chat(user("q"), assistant(None, tool_calls=[call]), result, assistant("a"))
    examples = prepare_rows(tmp_path, [row], tiny_tokenizer(BY_ID)).train
    assert answers(examples) == [trained + "{}<|im_end|>", "a<|im_end|>"]
    assert f"tool{trained}\nt" in decode(examples.sequences(0)[0].ids)
