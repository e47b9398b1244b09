"""Every shape of row becomes the same conversation."""

import csv
import json
import random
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
    write_rows,
)

CHATML = tiny_tokenizer(bundled_template("chatml"))
SYSTEM = {"role": "system", "content": "s"}
PARTS = [{"type": "text", "text": "q"}, {"type": "text", "text": "r"}]
SHAPES = [
    ({"instruction": "q", "input": "", "output": "a"}, ("q", "a")),
    (
        {"instruction": "q", "input": "i", "output": "a", "text": "x", "prompt": "x"},
        ("q\n\ni", "a"),
    ),
    ({"instruction": "q", "context": "i", "response": "a", "category": "x"}, ("q\n\ni", "a")),
    (
        {"instruction": "q", "output": "a", "system": "s", "history": [["h", "g"]]},
        ("s", "h", "g", "q", "a"),
    ),
    ({"prompt": "q", "completion": [user("q"), assistant("a")]}, ("q", "a")),
    ({"input": "q", "output": "a"}, ("q", "a")),
    ({"prompt": "q", "completion": "a"}, ("q", "a")),
    ({"System Prompt": "s", " Questions": "q", "ANSWER": "a"}, ("s", "q", "a")),
    ({"prompt": "x", "messages": [SYSTEM, user("q"), assistant("a")]}, ("s", "q", "a")),
    ({"input": "q", "reasoning": "off", "messages": [user("q"), assistant("a")]}, ("q", "a")),
    ({"messages": [user(PARTS), assistant("a")]}, ("qr", "a")),
    ({"messages": json.dumps([user("q"), assistant("a")])}, ("q", "a")),
    ([user("q"), assistant("a")], ("q", "a")),
    ({"conversations": {"from": ["human", "gpt"], "value": ["q", "a"]}}, ("q", "a")),
    ({"system": PARTS, "messages": [user("q"), assistant("a")]}, ("qr", "q", "a")),
    ({"system_instruction": "s", "messages": [user("q"), assistant("a")]}, ("s", "q", "a")),
    ({"prompt": "q", "response": "a", "constraint": True, "label": 3}, ("q", "a")),
    (
        {"conversations": [{"From": " Human", "value": "q"}, {"from": "GPT", "Value": "a"}]},
        ("q", "a"),
    ),
]


@pytest.mark.parametrize(("row", "expected"), SHAPES)
def test_the_shape_is_detected(row, expected, tmp_path):
    assert exchanges(prepare_rows(tmp_path, [row]).train) == [expected]


def test_one_file_may_mix_shapes(tmp_path):
    rows, expected = zip(*SHAPES, strict=True)
    assert exchanges(prepare_rows(tmp_path, rows).train) == list(expected)


def test_history_is_trained_but_a_prompts_own_answers_are_not(tmp_path):
    rows = [
        {"instruction": "q", "output": "a", "history": [["h", "g"]]},
        {"prompt": [user("h"), assistant("g"), user("q")], "completion": [assistant("a")]},
        {"messages": [user("h"), assistant("g", weight=0), user("q"), assistant("a", weight=1)]},
    ]
    examples = prepare_rows(tmp_path, rows).train
    assert exchanges(examples) == [("h", "g", "q", "a")] * 3
    assert [len(answers(examples, index)) for index in range(3)] == [2, 1, 1]


def test_the_recipes_system_prompt_fills_only_gaps(tmp_path):
    rows = [{"question": "q", "answer": "a", "system": own} for own in ("own", "", None)]
    found = exchanges(prepare_rows(tmp_path, rows, system="ours").train)
    assert [example[0] for example in found] == ["own", "ours", "ours"]


@pytest.mark.parametrize(
    "row",
    [
        {"id": 1, "Frage": "q", "die Antwort": "a"},
        {"question": "q", "answer": "a", "solution": "b"},
        {"question": "q", "text": "a"},
    ],
)
def test_the_line_that_an_ambiguous_file_suggests_works(row, tmp_path):
    with pytest.raises(LaunchError) as refusal:
        prepare_rows(tmp_path, [row])
    *_, found, _, line = str(refusal.value).splitlines()
    assert all(column in found for column in row)
    assert exchanges(prepare_rows(tmp_path, [row], **yaml.safe_load(line)).train) == [("q", "a")]


def test_columns_can_be_mapped_in_part_or_turned_off(tmp_path):
    rows = [{"instruction": "q", "input": "i", "output": "a", "Best Reply": "b", "text": "t"}]
    mapped = prepare_rows(tmp_path, rows, columns={"output": "best reply", "input": ""})
    assert exchanges(mapped.train) == [("q", "b")]
    assert mapped.summary["files"][0]["ignored"] == ["input", "output", "text"]
    assert answers(prepare_rows(tmp_path, rows, columns={"text": "text"}).train) == ["t<|im_end|>"]


def test_a_mapping_serves_the_files_that_it_fits(tmp_path):
    paths = [
        write_rows(tmp_path / "a.jsonl", [{"q": "1", "a": "2"}]),
        write_rows(tmp_path / "b.jsonl", [{"question": "3", "answer": "4"}]),
    ]
    columns = {"prompt": "q", "response": "a"}
    assert exchanges(prepare(tmp_path, paths, columns=columns).train) == [("1", "2"), ("3", "4")]
    with pytest.raises(LaunchError, match="no file that was read has a column named typo"):
        prepare(tmp_path, paths[1], eval=str(paths[1]), columns={"response": "typo"})


def call(name, arguments):
    return {"id": name, "type": "function", "function": {"name": name, "arguments": arguments}}


def test_tool_calls_read_alike_from_every_form(tmp_path):
    tools = [{"name": "f", "parameters": {"x": 1}}, {"name": "g", "parameters": {"y": 2}}]
    calls = [call("f", {"x": "é"}), call("g", {"y": 2})]
    results = [{"role": "tool", "content": text} for text in ('{"ok": 1}', "2")]
    row = {"tools": tools, "messages": [user("q"), assistant(None, tool_calls=calls), *results]}
    row["messages"].append(assistant("a"))
    as_text = [call(c["id"], json.dumps(c["function"]["arguments"])) for c in calls]
    openai = {
        "tools": [{"type": "function", "function": tool} for tool in tools],
        "messages": [user("q"), assistant("", tool_calls=as_text), *row["messages"][2:]],
    }
    sharegpt = {
        "tools": json.dumps(tools),
        "conversations": [
            {"from": "human", "value": "q"},
            {"from": "function_call", "value": json.dumps([c["function"] for c in calls])},
            {"from": "observation", "value": {"ok": 1}},
            {"from": "observation", "value": 2},
            {"from": "gpt", "value": "a"},
        ],
    }
    write_rows(tmp_path / "in" / "a.jsonl", [row, openai, sharegpt])
    parquet.write_table(pa.Table.from_pylist([row]), tmp_path / "in" / "b.parquet")
    with (tmp_path / "in" / "c.csv").open("w") as file:
        csv.writer(file).writerows([row, map(json.dumps, row.values())])

    examples = prepare(tmp_path, tmp_path / "in/*", CHATML).train
    assert len(examples) == 5
    assert len({decode(examples.sequences(index)[0].ids) for index in range(5)}) == 1
    assert answers(examples) == [
        '<tool_call>\n{"name": "f", "arguments": {"x": "é"}}\n</tool_call>\n'
        '<tool_call>\n{"name": "g", "arguments": {"y": 2}}\n</tool_call><|im_end|>',
        "a<|im_end|>",
    ]


def test_reasoning_reads_alike_from_every_form(tmp_path):
    parts = [{"type": "thinking", "thinking": "r"}, {"type": "text", "text": "a"}]
    turns = [assistant("a", reasoning_content="r"), assistant("a", thinking="r"), assistant(parts)]
    rows = [{"messages": [user("q"), turn]} for turn in turns]
    rows.append({"question": "q", "reasoning": "r", "answer": "a"})
    rows.append({"messages": [user("q"), assistant("", reasoning="r"), assistant("a")]})
    found = exchanges(prepare_rows(tmp_path, rows, CHATML).train)
    assert found == [("q", "<think>\nr\n</think>\n\na")] * 5


def test_every_row_that_is_not_taken_as_it_stands_is_listed(tmp_path):
    rows = [
        {"question": "q"},
        {"question": "q", "answer": "a"},
        {"question": "q", "answer": " \n"},
        {"question": None, "answer": "a"},
        {},
        {"question": "q", "answer": "a"},
    ]
    chats = [
        {"messages": [user("r"), assistant("b"), user("unanswered")]},
        {"messages": [assistant("hello"), user("s"), assistant("c")]},
    ]
    paths = [write_rows(tmp_path / "rows.jsonl", rows), write_rows(tmp_path / "chats.jsonl", chats)]
    dataset = prepare(tmp_path, paths)
    assert exchanges(dataset.train) == [("q", "a"), ("q", "a"), ("r", "b"), ("hello", "s", "c")]
    assert notes(dataset) == [
        "rows.jsonl:1: skipped, empty: it has no answer to train on",
        "rows.jsonl:3: skipped, empty: it has no answer to train on",
        "rows.jsonl:4: skipped, empty: it has no prompt",
        "rows.jsonl:5: skipped, empty: it has no answer to train on",
        "chats.jsonl:1: unused turn: its last message has no answer",
        "chats.jsonl:2: unused turn: an answer is empty, or has nothing before it",
        "rows.jsonl:6: duplicate: same as rows.jsonl:2",
    ]


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"messages": [{"role": "narrator", "content": "x"}]}, "the unknown role 'narrator'"),
        ({"messages": [{"role": "user", "body": "x"}]}, "no `content`, only body"),
        ({"messages": [user([{"type": "image_url"}])]}, "a part of type 'image_url'"),
        ({"messages": [user("q"), assistant("a", weight=0.5)]}, "the weight 0.5"),
        ({"messages": [assistant("", tool_calls=[call("f", "{")])]}, "arguments must be JSON"),
        ({"messages": [SYSTEM], "system": "t"}, "one system prompt in `system` and another"),
        ({"question": "q", "answer": ["a", "b"]}, "the answer must be text"),
        ({"question": "q", "answer": "a", "history": ["h"]}, "list of [prompt, answer] pairs"),
    ],
)
def test_a_row_that_cannot_be_read_is_refused_with_its_line(row, message, tmp_path):
    with pytest.raises(LaunchError, match=f"rows.jsonl:2: .*{re.escape(message)}"):
        prepare_rows(tmp_path, [{"text": "fine"}, row])


def test_no_value_in_any_field_gives_a_traceback(tmp_path):
    rng, outcomes = random.Random(0), set()
    odd = [None, "", "x", 0, 1.5, True, [], [None], [[]], ["x"], [{}], {}, {"x": 1}, "[1]", "null"]

    def mutated(value):
        if rng.random() < 0.07:
            return rng.choice(odd)
        if isinstance(value, dict):
            return {key: mutated(item) for key, item in value.items()}
        return list(map(mutated, value)) if isinstance(value, list) else value

    turns = [user(PARTS), assistant("a", weight=1, reasoning="r", tool_calls=[call("f", "{}")])]
    turns += [{"role": "tool", "content": "t", "tool_call_id": "f", "name": "f"}, assistant("b")]
    seeds = [{"messages": turns, "tools": [{"name": "f"}]}, SHAPES[3][0]]
    for _ in range(100):
        try:
            prepare_rows(tmp_path, [mutated(rng.choice(seeds))], CHATML)
            outcomes.add("read")
        except LaunchError:
            outcomes.add("refused")
    assert outcomes == {"read", "refused"}
