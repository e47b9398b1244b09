"""A launch inside the test's own process, which saves the workers' start-up."""

from pathlib import Path

from launcher.dispatch.link import Outcome
from launcher.pipeline import ending
from launcher.pipeline.planning import plan_here
from launcher.pipeline.prepare import prepare
from launcher.pipeline.request import Request
from launcher.plan.hardware import detect_hardware
from launcher.run.lock import owning
from tests.pipeline.driver import metrics


def relaunch(*overrides, recipe="recipe.yaml", overwrite=False, planner=lambda prepared: None):
    """Prepare the run, and train nothing. False if it has finished."""
    request = Request.load(Path(recipe), overrides, overwrite)
    with owning(request.run):
        return prepare(request, planner)


def launch_here(*overrides, recipe="recipe.yaml", overwrite=False, stop_at=None):
    """Prepare and train on one rank. Returns the exit status."""
    from launcher.train.loop import train
    from tests.train.harness import as_the_only_rank

    request = Request.load(Path(recipe), overrides, overwrite)
    run, hardware = request.run, detect_hardware(request.recipe)
    if not relaunch(*overrides, recipe=recipe, overwrite=overwrite):
        return ending.say_finished_already(run)
    with as_the_only_rank():
        plan = plan_here(request.recipe, run, hardware, 1)
        done = train(request.recipe, run, plan, lambda: len(metrics(run.path)) + 1 == stop_at)
    outcome = Outcome("finished" if done else "stopped")
    ending.record(run, outcome)
    return ending.conclude(run, outcome)


def contents(folder="run"):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def logits(folder, base=None):
    """Of a model, or of an adapter on `base`, through stock transformers and PEFT."""
    import torch
    from peft import PeftModel
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(base or folder, dtype=torch.float32)
    if base:
        model = PeftModel.from_pretrained(model, str(folder))
    with torch.no_grad():
        return model(torch.arange(250, 290)[None]).logits.numpy()
