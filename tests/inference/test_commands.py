"""`launch generate` and `launch eval`, as they are typed."""

import json
import random
import shutil

import pytest
import torch

from launcher.inference.evaluation import label_scores
from launcher.inference.generation import Generator
from tests.export.helpers import TURN_END, edit_json, load, make_run
from tests.inference.helpers import greedy, wordy_model
from tests.tiny import sentence

SYSTEM = {"role": "system", "content": "quiet harbour in winter"}
QUESTIONS = [sentence(random.Random(seed)) for seed in range(40)]
GENERATE = ("generate", "run", "--data", "rows.jsonl", "--out", "out.jsonl", "--max-tokens", 4)


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))


def read_rows(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def asking(question):
    return [SYSTEM, {"role": "user", "content": question}]


@pytest.fixture
def adapted(tmp_path):
    write_rows(tmp_path / "rows.jsonl", [{"prompt": question} for question in QUESTIONS])
    return make_run(wordy_model(tmp_path / "source"), tmp_path / "run", system=SYSTEM["content"])


def test_generate_answers_each_row_in_order(tmp_path, launch, adapted):
    questions = [*QUESTIONS[:4], "x" * 600]
    write_rows(tmp_path / "rows.jsonl", [{"prompt": question} for question in questions])
    status, printed, error = launch(*GENERATE)
    assert (status, printed) == (0, "")
    *lines, too_long = read_rows(tmp_path / "out.jsonl")
    for number, line in enumerate(lines, 1):
        ids, tokenizer = greedy(adapted, tmp_path / "run/final", asking(questions[number - 1]), 4)
        assert line.pop("origin").endswith(f"rows.jsonl:{number}")
        assert line == {"answer": tokenizer.decode(ids), "finished": False}
    assert too_long["answer"] is None
    assert "rows.jsonl:5" in error


def test_a_stopped_job_keeps_its_answers_and_carries_on(tmp_path, launch, adapted, monkeypatch):
    launch(*GENERATE)
    out = tmp_path / "out.jsonl"
    whole = out.read_bytes()
    assert "already exists" in launch(*GENERATE)[2]
    out.unlink()
    extend = Generator.extend

    def stop_once_written(self, answers, *arguments, **options):
        if out.stat().st_size:
            raise KeyboardInterrupt
        extend(self, answers, *arguments, **options)

    with monkeypatch.context() as patch:
        patch.setattr(Generator, "extend", stop_once_written)
        assert launch(*GENERATE)[0] == 130
    assert 0 < len(read_rows(out)) < len(QUESTIONS)
    out.write_bytes(whole[: out.stat().st_size + 9])  # as a kill within a line leaves it
    assert "already exists" in launch(*GENERATE, "--system", "another")[2]
    assert "Carrying on" in launch(*GENERATE)[2]
    assert out.read_bytes() == whole
    assert not list(tmp_path.glob(".*"))


def test_generate_does_not_write_over_its_data(tmp_path, launch, adapted):
    before = (tmp_path / "rows.jsonl").read_bytes()
    assert launch(*GENERATE[:4], "--out", "rows.jsonl")[0] == 2
    assert (tmp_path / "rows.jsonl").read_bytes() == before


@torch.no_grad()
def stock_loss(model, tokenizer, chats):
    losses = []
    for chat in chats:
        prompt = tokenizer.apply_chat_template(chat[:-1], add_generation_prompt=True)["input_ids"]
        ids = torch.tensor(tokenizer.apply_chat_template(chat)["input_ids"][:-1])  # less "\n"
        logits = model(input_ids=ids[None]).logits[0, :-1]
        each = torch.nn.functional.cross_entropy(logits, ids[1:], reduction="none")
        losses += each[len(prompt) - 1 :]
    return float(sum(losses) / len(losses))


def test_eval_gives_the_stock_losses_and_counts_whole_answers(tmp_path, launch, adapted):
    final, answers = tmp_path / "run/final", []
    ids, tokenizer = greedy(adapted, final, asking(QUESTIONS[0]), 3)
    edit_json(final / "generation_config.json", eos_token_id=[TURN_END, ids[2]])
    right = tokenizer.decode(ids[: ids.index(ids[2])])
    for question, answer in [(0, right), (0, right + " river"), (1, "<b>stone"), (2, "garden")]:
        answers.append([*asking(QUESTIONS[question]), {"role": "assistant", "content": answer}])
    write_rows(tmp_path / "rows.jsonl", [{"messages": chat[1:]} for chat in answers])
    status, printed, _ = launch("eval", "run", "--data", "rows.jsonl", "--json")
    found = json.loads(printed)
    assert (status, found["examples"], found["tuned"]["exact_match"]) == (0, 4, 0.25)
    for name, model in {"base": load(tmp_path / "run/base"), "tuned": adapted}.items():
        assert found[name]["loss"] == pytest.approx(stock_loss(model, tokenizer, answers), rel=1e-5)
    losses = [case["loss"] for case in found["worst"]]
    assert losses == sorted(losses, reverse=True)
    page = (tmp_path / "run/report.html").read_text()
    assert "25.0%" in page and "&lt;b&gt;stone" in page

    shutil.copytree(final, tmp_path / "alone")
    assert (
        json.loads(
            launch(
                "eval", "alone", "--data", "rows.jsonl", "--json", "--system", SYSTEM["content"]
            )[1]
        )
        == found
    )
    assert "--data PATH" in launch("eval", "alone")[2]
    table = launch("eval", "run/base", "--data", "rows.jsonl")[1]
    assert "Exact match" in table and "Base" not in table


def test_scores_by_label():
    pairs = [("a", "a"), ("a", "a"), ("a", "b"), ("b", "b"), ("b", None), ("c", "other")]
    assert label_scores(pairs) == {
        "a": {"examples": 3, "precision": 1.0, "recall": 2 / 3, "f1": 0.8},
        "b": {"examples": 2, "precision": 0.5, "recall": 0.5, "f1": 0.5},
        "c": {"examples": 1, "precision": 0.0, "recall": 0.0, "f1": 0.0},
    }
    assert label_scores([(question, None) for question in QUESTIONS]) is None
