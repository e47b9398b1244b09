"""The tutorial's own files, commands and Python, on a tiny model in place of SmolLM2."""

import json
import re
import shlex
import shutil
from pathlib import Path

import pytest
import yaml

from tests.export.helpers import lively_model
from tests.pipeline.driver import metrics
from tests.pipeline.in_process import launch_here

DOCS = Path(__file__).parents[2] / "docs"


def blocks(language):
    return re.findall(
        rf"^```{language}\n(.*?)^```", (DOCS / "tutorial.md").read_text(), re.S | re.M
    )


def test_from_a_csv_of_labels_to_an_adapter_that_outlives_its_run(tmp_path, launch, capsys):
    [recipe] = map(yaml.safe_load, blocks("yaml"))
    recipe["model"] = str(lively_model(tmp_path / "model"))
    recipe["train"] |= {"learning_rate": 0.02, "precision": "fp32"}
    (tmp_path / "tickets.yaml").write_text(yaml.safe_dump(recipe))
    (tmp_path / "new.csv").write_text(blocks("csv")[-1])
    shutil.copy(DOCS / "tickets.csv", tmp_path)
    run, scores, steps = tmp_path / "runs/tickets", [], []
    for line in "".join(blocks("sh")).splitlines():
        program, *arguments = shlex.split(line)
        if program == "rm":
            assert launch("chat", run / "best", "--prompt", "Hello")[0] == 0
            shutil.rmtree(tmp_path / arguments[-1])
        elif arguments[0] == "tickets.yaml":
            assert launch_here(*arguments[1:], recipe=arguments[0]) == 0
            steps.append(len(metrics(run)))
        else:
            status, printed, error = launch(*arguments)
            assert status == 0, error
        if arguments[0] == "eval":
            assert re.search(r"billing +\d+ +0\.00", printed)
            scores.append(json.loads((run / "evaluation.json").read_text()))
            in_training = json.loads((run / "eval.jsonl").read_text().splitlines()[-1])["loss"]
            assert scores[-1]["tuned"]["loss"] == pytest.approx(in_training, rel=1e-4)

    assert steps == [score["step"] for score in scores] == [45, 60]
    assert scores[0]["base"] == scores[1]["base"]
    assert scores[0]["base"]["exact_match"] == 0
    assert scores[1]["tuned"]["loss"] < scores[1]["base"]["loss"] / 2
    lines = [json.loads(line) for line in (tmp_path / "labels.jsonl").read_text().splitlines()]
    assert [line["origin"] for line in lines] == ["new.csv:2", "new.csv:3"]
    assert printed == lines[0]["answer"] + "\n"
    exec(blocks("python")[0], {})
    assert lines[0]["answer"].startswith(capsys.readouterr().out.rstrip("\n"))
