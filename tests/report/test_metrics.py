import io
import json
import math
import sys
from types import SimpleNamespace
from unittest.mock import MagicMock

import pytest
from rich.console import Console

from launcher.errors import LaunchError
from launcher.recipe.schema import ReportSettings
from launcher.report import progress, trackers
from launcher.report.metrics import Reporter, StepMetrics, read_evaluations, read_metrics
from launcher.run.folder import RunFolder


def metrics(step, loss=2.0):
    return StepMetrics(step, loss, 1.0, 1e-4, 1000, 400, 900, 2.0, 3 * 2**30)


def report(folder, steps, resumed=0, total=10, **settings):
    run = RunFolder(folder)
    with Reporter(run, ReportSettings(**settings), resumed_step=resumed, total_steps=total) as log:
        for step in steps:
            log.step(metrics(step, loss=step + resumed / 10))
    return run


def test_each_step_is_in_the_file_at_once_and_is_strict_json(tmp_path):
    run = RunFolder(tmp_path)
    with Reporter(run, ReportSettings(), resumed_step=0, total_steps=3) as log:
        for step, loss in enumerate([1.5, math.nan, math.inf], 1):
            log.step(metrics(step, loss))
            assert run.metrics.read_text().count("\n") == step
    lines = run.metrics.read_text().splitlines()
    rows = [json.loads(line, parse_constant=pytest.fail) for line in lines]
    assert [row["loss"] for row in rows] == [1.5, None, None]


def test_a_kill_at_any_byte_leaves_each_step_once_after_resuming(tmp_path):
    whole = report(tmp_path, range(1, 4)).metrics.read_bytes()
    for cut in range(whole.index(b'{"step": 3') - 1, len(whole), 7):
        (tmp_path / "metrics.jsonl").write_bytes(whole[:cut])
        run = report(tmp_path, [3, 4], resumed=2)
        rows = map(json.loads, run.metrics.read_text().splitlines())
        assert [row["loss"] for row in rows] == [1, 2, 3.2, 4.2]
    assert len(read_metrics(report(tmp_path, [], resumed=1))) == 1


def test_evaluations_are_replaced_and_never_repeated(tmp_path):
    run = RunFolder(tmp_path)
    with Reporter(run, ReportSettings(), resumed_step=0, total_steps=9) as log:
        for step, loss in [(0, 1000.0), (2, 3.0), (4, 2.0)]:
            log.evaluation(step, loss)
    with Reporter(run, ReportSettings(), resumed_step=2, total_steps=9) as log:
        log.evaluation(2, math.log(8))
    rows = [(row["step"], row["perplexity"]) for row in read_evaluations(run)]
    assert rows == [(0, None), (2, pytest.approx(8))]


def test_a_log_gets_plain_lines(tmp_path, capsys):
    report(tmp_path, range(2, 11), resumed=1, every=4)
    out, err = capsys.readouterr()
    assert out == ""
    assert [line.split()[1] for line in err.splitlines()] == ["2/10", "4/10", "8/10", "10/10"]
    assert err.splitlines()[1] == "step 4/10  loss 4.1000  500 tokens/s  3.0 GiB  0:00:12 left"


def test_a_terminal_gets_one_line_that_is_redrawn(tmp_path, monkeypatch):
    screen = io.StringIO()
    terminal = Console(file=screen, force_terminal=True, force_interactive=True, width=80)
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr(progress, "console", terminal)
    report(tmp_path, range(1, 6))
    assert "step 5/10  loss 5.0000  500 tokens/s  3.0 GiB  0:00:10 left" in screen.getvalue()
    assert screen.getvalue().count("\n") == 1


def test_tensorboard_is_opt_in_and_forgets_steps_that_are_trained_again(tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    report(tmp_path, [1])
    assert [path.name for path in tmp_path.iterdir()] == ["metrics.jsonl"]
    report(tmp_path, [1, 2, 3], tensorboard=True)
    report(tmp_path, [2], resumed=1, tensorboard=True)
    events = EventAccumulator(str(tmp_path / "tensorboard")).Reload().Scalars("train/loss")
    assert [(event.step, round(event.value, 3)) for event in events] == [(1, 1), (2, 2.1)]


def test_a_resumed_run_continues_its_wandb_run(tmp_path, monkeypatch):
    wandb = SimpleNamespace(init=MagicMock(), Settings=dict)
    monkeypatch.setitem(sys.modules, "wandb", wandb)
    monkeypatch.setattr("launcher.imports.find_spec", lambda name: True)
    report(tmp_path, [1], wandb="project")
    report(tmp_path, [2], resumed=1, wandb="project")
    first, second = wandb.init.call_args_list
    assert first.kwargs["id"] == second.kwargs["id"]
    assert wandb.init.return_value.log.call_args.args[0]["train/loss"] == 2.1


def test_a_tracker_that_is_not_installed_is_named(monkeypatch):
    monkeypatch.setattr("launcher.imports.find_spec", lambda name: None)
    with pytest.raises(LaunchError, match="pip install wandb"):
        trackers.check_trackers(ReportSettings(wandb="project"))
