"""The held-out loss during a run, `best/`, stopping early, and making a run longer."""

import pytest
import torch

from launcher.run.checkpoints import saved_steps
from launcher.run.folder import RunFolder
from launcher.run.ownership import read_manifest
from tests.train.harness import changed, lines_of, plain_recipe, stop_after, train_here
from tests.train.reference import examples_of, outcome_of_run, stock_model, summed_loss


def with_held_out_rows(folder, **settings):
    recipe = plain_recipe(folder, data={"eval": str(folder / "held.jsonl")}, **settings)
    text = (folder / "data.jsonl").read_text().replace("river", "stream").replace('"}]', '."}]')
    (folder / "held.jsonl").write_text(text)
    return recipe


def stock_loss(recipe, folder):
    examples = list(examples_of(changed(recipe, data={"path": recipe.data.eval})))
    model = stock_model(recipe, folder)
    total = sum(summed_loss(model, *example).item() for example in examples)
    return total / sum(int((labels != -100).sum()) for _, labels in examples)


def evaluations(recipe):
    return {row["step"]: row["loss"] for row in lines_of(recipe.output / "eval.jsonl")}


def test_each_loss_is_the_stock_loss_and_best_has_the_lowest(tmp_path):
    train = {"learning_rate": 0.03, "max_steps": 13, "eval_every": 2}
    recipe = with_held_out_rows(tmp_path, method="full", train=train)
    train_here(recipe)
    losses = evaluations(recipe)
    assert list(losses) == [0, 2, 4, 6, 8, 10, 12, 13]
    assert saved_steps(RunFolder(recipe.output)) == [13]
    best = min(losses, key=losses.get)
    assert 0 < best < 13
    folders = {0: recipe.model, best: recipe.output / "best", 13: recipe.output / "final"}
    for step, folder in folders.items():
        assert losses[step] == pytest.approx(stock_loss(recipe, folder), rel=1e-5)


def test_auto_evaluates_after_each_epoch_of_a_small_run(tmp_path):
    recipe = with_held_out_rows(tmp_path, train={"epochs": 2})
    train_here(recipe)
    assert list(evaluations(recipe)) == [0, 3, 6]


@pytest.fixture
def scripted(monkeypatch):
    """Held-out losses that are lowest after step 2."""
    script = [5, 4, 3, 3.5, 3, 4, 2, 6, 7, 8, 9]
    monkeypatch.setattr(
        "launcher.train.evaluation.evaluate", lambda engine, *_: script[engine.updates]
    )


@pytest.mark.usefixtures("scripted")
@pytest.mark.parametrize("stop", [None, 2, 3, 4])
def test_patience_ends_a_run_at_one_step_however_it_was_stopped(tmp_path, stop):
    recipe = with_held_out_rows(tmp_path, train={"max_steps": 9, "eval_every": 1, "patience": 2})
    if stop:
        train_here(recipe, stop_after(stop))
    train_here(recipe)
    assert list(evaluations(recipe)) == [0, 1, 2, 3, 4]
    assert read_manifest(recipe.output / "best")["step"] == 2
    final = read_manifest(recipe.output / "final")
    assert (final["step"], final["stopped_early"]) == (4, True)


@pytest.mark.usefixtures("scripted")
def test_a_run_made_longer_counts_patience_afresh(tmp_path):
    recipe = with_held_out_rows(tmp_path, train={"max_steps": 9, "eval_every": 1, "patience": 2})
    train_here(recipe)
    train_here(changed(recipe, train={"max_steps": 10}))
    steps = [read_manifest(recipe.output / name)["step"] for name in ("best", "final")]
    assert steps == [6, 8]


@pytest.mark.parametrize("method", ["lora", "full"])
def test_two_epochs_and_a_third_are_three_at_once(tmp_path, method):
    settings = {"method": method, "train": {"epochs": 3, "precision": "bf16"}}
    whole, parts = (plain_recipe(tmp_path / name, **settings) for name in ("whole", "parts"))
    train_here(whole)
    train_here(changed(parts, train={"epochs": 2}))
    train_here(parts)
    ours, expected = outcome_of_run(parts), outcome_of_run(whole)
    assert ours.losses == expected.losses
    torch.testing.assert_close(ours.weights, expected.weights, rtol=0, atol=0)
