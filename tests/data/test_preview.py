"""`launch preview`."""

import io
import json
import re

import pytest
from rich.console import Console
from typer.testing import CliRunner

from launcher.cli import app
from launcher.commands import preview as command
from launcher.data import display
from launcher.errors import LaunchError
from launcher.tokenizer.template import bundled_template
from tests import tiny
from tests.data.helpers import NAMED, answers, decode, prepare, prepare_rows, stock, write_rows
from tests.data.helpers import tiny_tokenizer as with_template

ROWS = [
    {"question": "river", "answer": "stone [red]\x1b[2J"},
    {"question": "bridge", "answer": ""},
    {"question": "garden", "answer": "window"},
]


@pytest.fixture
def preview(tmp_path, monkeypatch):
    """The model has no weights, since a preview needs none."""
    monkeypatch.chdir(tmp_path)
    model = tmp_path / "model"
    model.mkdir()
    with_template().write(model)
    settings = NAMED | {"tokenizer_class": "PreTrainedTokenizerFast"}
    (model / "tokenizer_config.json").write_text(json.dumps(settings))
    config = tiny.LLAMA_LIKE | {"model_type": "llama", "vocab_size": 320}
    (model / "config.json").write_text(json.dumps(config))
    write_rows(tmp_path / "rows.jsonl", ROWS)
    (tmp_path / "recipe.yaml").write_text("{model: model, output: run, data: {path: rows.jsonl}}")

    def run(*arguments):
        before = sorted(tmp_path.rglob("*"))
        result = CliRunner().invoke(
            app, ["preview", "recipe.yaml", *arguments], catch_exceptions=False
        )
        assert result.exit_code == 0
        assert sorted(tmp_path.rglob("*")) == before
        return result.stdout

    return run


def test_json_has_a_line_per_example_and_nothing_else(preview):
    lines = [json.loads(line) for line in preview("--json").splitlines()]
    assert [line["origin"] for line in lines] == ["rows.jsonl:1", "rows.jsonl:3"]
    ids, labels = lines[1]["input_ids"], lines[1]["labels"]
    assert all(label in (-100, token) for token, label in zip(ids, labels, strict=True))
    assert decode([label for label in labels if label != -100]) == "window<|im_end|>"


def test_people_see_targets_counts_lengths_and_skipped_rows(preview):
    text = preview("--notes")
    assert "<|im_start|>assistant\n⟦stone [red]\\x1b[2J<|im_end|>⟧" in text
    assert "Data: 2 examples" in text
    assert "Tokens per example" in text
    assert "rows.jsonl:2: skipped, empty" in text


def test_evaluation_rows_are_shown_apart(preview):
    sides = [preview("data.eval=0.5", "--json", *flag) for flag in ([], ["--eval"])]
    assert {json.loads(side)["origin"] for side in sides} == {"rows.jsonl:1", "rows.jsonl:3"}
    with pytest.raises(LaunchError, match="holds nothing out"):
        preview("--eval")


def test_large_data_shows_its_first_examples_before_the_rest_is_read(
    preview, tmp_path, capsys, monkeypatch
):
    monkeypatch.setattr(command, "LARGE", 1)
    with write_rows(tmp_path / "rows.jsonl", ROWS * 10).open("a") as file:
        file.write("not JSON")
    with pytest.raises(LaunchError, match=r"rows\.jsonl:31"):
        command.preview(tmp_path / "recipe.yaml", count=2)
    assert re.findall(r"── (\S+):", capsys.readouterr().out) == ["rows.jsonl:1", "rows.jsonl:3"]


def test_a_terminal_gets_colours_instead_of_brackets(tmp_path):
    dataset = prepare_rows(tmp_path, ROWS[2:])
    out = Console(file=io.StringIO(), force_terminal=True, color_system="standard", no_color=False)
    display.show_examples(with_template().backend, [("a", dataset.train.sequences(0))], out)
    assert "\x1b[32mwindow\x1b[0m\x1b[7;32m<|im_end|>" in out.file.getvalue()


def test_the_share_in_common_prefixes_is_what_a_tree_would_save(tmp_path):
    examples = prepare(tmp_path, tiny.tiny_data(tmp_path / "rows.jsonl", 50)).train
    sequences = [tuple(examples.sequences(index)[0].ids) for index in range(len(examples))]
    nodes = {ids[:end] for ids in sequences for end in range(1, len(ids) + 1)}
    expected = 1 - len(nodes) / sum(map(len, sequences))
    assert display.common_prefix_share(examples) == pytest.approx(expected)


@pytest.mark.skipif(not tiny.SHARED.exists(), reason="needs the shared data")
@pytest.mark.parametrize("name", ["alpaca_en_demo.json", "alpaca_zh_demo.json", "gsm8k_test.jsonl"])
def test_public_data_trains_on_its_answers(name, tmp_path):
    path = tiny.SHARED / "data" / name
    text = path.read_text()
    rows = json.loads(text) if text[0] == "[" else map(json.loads, text.splitlines())
    expected = [[row.get("output", row.get("answer")) + "<|im_end|>"] for row in rows][:200]
    examples = prepare(tmp_path, path, with_template(stock("smollm2")), limit=200).train
    assert [answers(examples, index) for index in range(len(examples))] == expected


@pytest.mark.skipif(not tiny.SHARED.exists(), reason="needs the shared data")
@pytest.mark.parametrize(
    "template", [bundled_template("chatml"), stock("qwen2_5")], ids=["chatml", "qwen"]
)
def test_public_tool_calls_need_a_template_that_carries_them(template, tmp_path):
    path = tiny.SHARED / "data" / "glaive_toolcall_en_demo.json"
    with pytest.raises(LaunchError, match="drops tool calls"):
        prepare(tmp_path, path, with_template(stock("smollm2")))
    examples = prepare(tmp_path, path, with_template(template), context=10**5, limit=50).train
    forms = {"gpt": "{}<|im_end|>", "function_call": "<tool_call>\n{}\n</tool_call><|im_end|>"}
    for index, row in enumerate(json.loads(path.read_text())[:50]):
        turns = [turn for turn in row["conversations"] if turn["from"] in forms]
        assert answers(examples, index) == [forms[t["from"]].format(t["value"]) for t in turns]
