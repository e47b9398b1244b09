"""A bad batch is skipped, and a run that diverges fails with its checkpoints intact."""

import re

import pytest
import torch
from safetensors.torch import load_file, save_file

from launcher.errors import LaunchError
from launcher.run.checkpoints import saved_steps
from launcher.run.folder import RunFolder
from launcher.train.objective import Objective
from tests.train.harness import changed, lines_of, plain_recipe, stop_after, train_here, use_zero


def poison(monkeypatch, recipe, steps):
    """The loss is NaN in these steps."""
    forward, metrics = Objective.forward, recipe.output / "metrics.jsonl"

    def poisoned(self, batch, **options):
        is_bad = metrics.exists() and len(lines_of(metrics)) + 1 in steps
        return forward(self, batch, **options) * (torch.nan if is_bad else 1)

    monkeypatch.setattr(Objective, "forward", poisoned)


@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
@pytest.mark.parametrize("zero", ["lean", 0, 2, 3])
def test_one_bad_step_changes_no_weight(tmp_path, monkeypatch, zero, precision):
    settings = {"run": {"zero": 2 if zero == "lean" else zero}, "train": {"precision": precision}}
    if zero != "lean":
        use_zero(monkeypatch)
        settings["run"]["zero"] = max(zero, precision != "fp32")
    recipe = plain_recipe(tmp_path, method="full", checkpoint={"every": 1, "keep": 3}, **settings)
    poison(monkeypatch, recipe, {2})
    train_here(recipe, stop_after(2))
    train_here(recipe)
    first, second, third = (
        load_file(recipe.output / f"checkpoints/step-{n}/model.safetensors") for n in (1, 2, 3)
    )
    torch.testing.assert_close(first, second, rtol=0, atol=0)
    assert all(weight.isfinite().all() for weight in third.values())
    assert not torch.equal(second["lm_head.weight"], third["lm_head.weight"])


@pytest.mark.parametrize(("rate", "steps"), [(1e30, 1), (1e30, 2), (1e30, 3), (1e30, 9), (100, 3)])
def test_a_run_that_ends_diverged_fails_and_its_remedy_works(tmp_path, rate, steps):
    train = {"learning_rate": rate, "max_steps": steps}
    settings = {"method": "full", "train": train, "checkpoint": {"every": 1, "keep": 1}}
    recipe = plain_recipe(tmp_path / "first", **settings)
    with pytest.raises(LaunchError, match=r"diverged.*checkpoints/step-1\b") as failure:
        train_here(recipe)
    assert saved_steps(RunFolder(recipe.output)) == [1]
    assert not (recipe.output / "final").exists()

    advised = float(re.search(r"--overwrite train.learning_rate=([^`]+)`", str(failure.value))[1])
    recipe = changed(plain_recipe(tmp_path / "again", **settings), train={"learning_rate": advised})
    train_here(recipe)
    assert saved_steps(RunFolder(recipe.output)) == [steps]


def test_the_checkpoint_before_the_update_that_diverged_stays(tmp_path, monkeypatch):
    recipe = plain_recipe(tmp_path, train={"max_steps": 9}, checkpoint={"every": 1, "keep": 1})
    poison(monkeypatch, recipe, range(4, 10))
    with pytest.raises(LaunchError, match=r"steps 4 to 6.*step-2, the last one known to be good"):
        train_here(recipe)
    assert saved_steps(RunFolder(recipe.output)) == [2, 3]


def test_a_bad_last_batch_does_not_cost_the_run(tmp_path, monkeypatch):
    recipe = plain_recipe(tmp_path)
    poison(monkeypatch, recipe, {3})
    train_here(recipe)
    assert lines_of(recipe.output / "metrics.jsonl")[-1]["loss"] is None
    assert (recipe.output / "final").is_dir()


def test_a_base_model_with_a_nan_is_blamed_and_the_rows_are_named(tmp_path):
    recipe = plain_recipe(tmp_path)
    weights = load_file(tmp_path / "model/model.safetensors")
    weights["model.norm.weight"][0] = torch.nan
    save_file(weights, tmp_path / "model/model.safetensors", {"format": "pt"})
    with pytest.raises(LaunchError, match=r"steps 1 to 3.*data.jsonl:1, .*data.jsonl:9\..*base"):
        train_here(recipe)
    assert not (recipe.output / "final").exists()
