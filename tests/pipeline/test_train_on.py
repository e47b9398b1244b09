"""Making a run longer, and starting a new run from a result."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from launcher.errors import RESUMABLE, LaunchError
from launcher.pipeline.dry_run import dry_run
from launcher.pipeline.request import Request
from launcher.pipeline.status import status_of
from tests.pipeline.driver import metrics, saved_steps, weights
from tests.pipeline.in_process import contents, launch_here, logits, relaunch

RECIPE = """
model: model
output: run
data: {path: data.jsonl, eval: 0.2}
train: {global_batch_size: 8, epochs: 2, learning_rate: 3e-3, schedule: constant, precision: fp32}
"""
PER_EPOCH = 3
RUN = Path("run")


@pytest.fixture(autouse=True)
def inside(project, monkeypatch):
    monkeypatch.chdir(project)
    Path("recipe.yaml").write_text(RECIPE)


def outcome(run):
    tensors = {name: tensor.tobytes() for name, tensor in weights(Path(run)).items()}
    return [(row["step"], row["loss"]) for row in metrics(Path(run))], tensors


@pytest.mark.parametrize("settings", [["method=full"], ["method=lora", "lora.dropout=0.1"]])
def test_two_epochs_and_then_a_third_equal_three_at_once(settings):
    assert launch_here(*settings) == 0
    earlier = contents("run/final")
    shutil.copytree("run", "unbroken")
    assert launch_here(*settings, "train.epochs=3", "output=unbroken", overwrite=True) == 0

    assert launch_here(*settings, "train.epochs=3", stop_at=2 * PER_EPOCH + 1) == RESUMABLE
    assert contents("run/final") == earlier
    assert (status_of(RUN).state, status_of(RUN).total_steps) == ("stopped", 3 * PER_EPOCH)
    assert launch_here(recipe="run/recipe.yaml") == 0
    assert outcome("run") == outcome("unbroken")
    assert not relaunch(*settings, "train.epochs=3")
    assert not relaunch(*settings, f"train.max_steps={3 * PER_EPOCH}")
    with pytest.raises(LaunchError, match=r"train\.epochs: 3\.0 -> 2\.0"):
        relaunch(*settings)


def test_a_stopped_run_trains_on_and_ends_with_its_losses(capsys):
    assert launch_here(stop_at=2) == RESUMABLE
    assert launch_here("train.max_steps=8") == 0
    status = status_of(RUN)
    losses = {row["step"]: row["loss"] for row in status.evaluations}
    assert (status.state, status.step) == ("finished", 8)
    assert status.best["loss"] == min(losses.values()) < losses[0]
    assert f"{losses[8]:.4f} at step 8" in status.text()
    ending = f"Evaluation loss: {losses[0]:.4f} before training, {losses[8]:.4f} after step 8."
    assert ending in capsys.readouterr().err


def test_a_run_that_stopped_early_is_finished_until_it_is_made_longer():
    settings = ["train.learning_rate=0.3", "train.eval_every=1", "train.patience=2"]
    assert launch_here(*settings, "train.max_steps=50") == 0
    stopped_at = status_of(RUN).step
    assert (status_of(RUN).state, stopped_at < 50) == ("finished", True)
    assert not relaunch(*settings, "train.max_steps=50")
    assert launch_here(*settings, "train.max_steps=51") == 0
    assert status_of(RUN).step > stopped_at


def test_the_optimizer_that_auto_chose_is_kept():
    launch_here("train.optimizer=adamw_8bit", stop_at=1)
    assert dry_run(Request.load(Path("recipe.yaml"))).plan.to_json()["optimizer"] == "adamw_8bit"
    assert launch_here() == 0
    assert json.loads(Path("run/plan.json").read_text())["optimizer"] == "adamw_8bit"


def test_without_a_checkpoint_a_result_is_not_trained_again_from_the_start():
    launch_here()
    shutil.rmtree("run/checkpoints")
    before = contents()
    with pytest.raises(LaunchError, match="no checkpoint"):
        relaunch("train.epochs=3")
    assert contents() == before


@pytest.mark.parametrize(
    ("method", "start"),
    [("lora", "run"), ("lora", "checkpoint"), ("lora", "alone"), ("full", "run")],
)
def test_a_new_run_starts_from_a_result_and_needs_it_no_more(method, start):
    first = [f"method={method}", "tokenizer.add_tokens=[<new>]", "checkpoint.every=2"]
    launch_here(*first)
    result = RUN / "final"
    if start == "checkpoint":
        result = RUN / f"checkpoints/step-{saved_steps(RUN)[0]}"
    if start == "alone":
        result = shutil.copytree(result, Path("alone"))
    expected = logits(result, base="run/base" if method == "lora" else None)
    second = [f"model={RUN if start == 'run' else result}", "output=second"]
    planned = dry_run(Request.load(Path("recipe.yaml"), second))
    assert launch_here(*second, stop_at=1) == RESUMABLE
    np.testing.assert_allclose(logits("second/base"), expected, atol=1e-5)
    assert "<new>" in Path("second/base/tokenizer.json").read_text()
    used = json.loads(Path("second/plan.json").read_text())
    assert planned.plan.to_json()["parameters"] == used["parameters"]
    for folder in {"run", "model", result.parts[0]}:
        shutil.rmtree(folder)
    assert launch_here(*second) == 0
    assert not np.allclose(logits("second/final", base="second/base"), expected, atol=1e-3)


def test_an_unfinished_run_as_model_names_its_checkpoint():
    launch_here(stop_at=1)
    with pytest.raises(LaunchError, match="checkpoints/step-1"):
        relaunch("model=run", "output=second")


def test_a_plan_for_remote_code_needs_no_weights():
    Path("model/model.safetensors").unlink()
    Path("model/own.py").write_text(
        "from transformers import LlamaConfig, LlamaForCausalLM\n"
        "class OwnConfig(LlamaConfig):\n    model_type = 'own'\n"
        "class OwnForCausalLM(LlamaForCausalLM):\n    config_class = OwnConfig\n"
    )
    known = dry_run(Request.load(Path("recipe.yaml"))).plan
    config = json.loads(Path("model/config.json").read_text())
    classes = {"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.OwnForCausalLM"}
    config |= {"model_type": "own", "architectures": ["OwnForCausalLM"], "auto_map": classes}
    Path("model/config.json").write_text(json.dumps(config))
    with pytest.raises(LaunchError, match="trust_remote_code"):
        dry_run(Request.load(Path("recipe.yaml")))
    plan = dry_run(Request.load(Path("recipe.yaml"), ["trust_remote_code=true"])).plan
    assert plan.job.shape.parameters == known.job.shape.parameters
