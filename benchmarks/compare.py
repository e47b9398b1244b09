"""Running this product and TRL on the same model, tokens, order and starting adapters."""

import json
import os
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import yaml

from launcher.plan.hardware import detect_hardware, worker_environment
from launcher.recipe import Recipe
from tests.tiny import free_port

LAUNCH = [sys.executable, "-m", "launcher"]
FOR_BOTH = ("OMP_NUM_THREADS", "DS_ACCELERATOR", "PYTORCH_CUDA_ALLOC_CONF")


@dataclass
class Result:
    losses: list[float]
    seconds: list[float]
    peak: int
    plan: dict | None = None


def recipe_for(folder: Path, model: str, chats: list, batch: int, **changes) -> Recipe:
    folder.mkdir(parents=True, exist_ok=True)
    data = folder / "data.jsonl"
    data.write_text("".join(json.dumps({"messages": chat}) + "\n" for chat in chats))
    train = {"global_batch_size": batch, "schedule": "constant", "warmup": 0}
    return Recipe(
        model=model,
        output=folder / "run",
        data={"path": str(data), "shuffle": False},
        train=train | changes.pop("train"),
        **changes,
    )


def _written(recipe: Recipe) -> Path:
    path = recipe.output.parent / "recipe.yaml"
    path.write_text(yaml.safe_dump(recipe.model_dump(mode="json")))
    return path


def _quietly(command: list, log: Path, environments: list[dict]) -> bool:
    """Run a process per environment. On a failure, show the end of what they printed."""
    with log.open("w") as file:
        workers = [
            subprocess.Popen(command, stdout=file, stderr=file, env=os.environ | environment)
            for environment in environments
        ]
        failed = any([worker.wait() for worker in workers])  # noqa: C419  (wait for them all)
    if failed:
        print(f"{command[2]} failed:\n{log.read_text()[-3000:]}", file=sys.stderr)
    return not failed


def _ranks(count: int) -> list[dict]:
    shared = {
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(free_port()),
        "GLOO_SOCKET_IFNAME": "lo",
    }
    shared |= {"WORLD_SIZE": str(count), "LOCAL_WORLD_SIZE": str(count)}
    return [shared | {"RANK": str(rank), "LOCAL_RANK": str(rank)} for rank in range(count)]


def run_ours(
    recipe: Recipe, *, saving: bool = True, evaluate: bool = False, profile: bool = False
) -> Result | None:
    folder = recipe.output.parent
    if saving and not (evaluate or profile):
        done = _quietly([*LAUNCH, _written(recipe)], folder / "launch.log", [{}])
    else:
        job = {"recipe": recipe.model_dump(mode="json"), "evaluate": evaluate, "profile": profile}
        (folder / "job.json").write_text(json.dumps(job))
        environment = _ranks(1)[0] | worker_environment(detect_hardware(recipe))
        command = [sys.executable, "-m", "benchmarks.launch_run", folder / "job.json"]
        done = _quietly(command, folder / "launch.log", [environment])
    if not done:
        return None
    if profile:
        print((folder / "launch.log").read_text()[-8000:], flush=True)
    lines = [json.loads(x) for x in (recipe.output / "metrics.jsonl").read_text().splitlines()]
    losses, seconds, peaks = ([x[key] for x in lines] for key in ("loss", "seconds", "peak_memory"))
    return Result(
        losses, seconds, max(peaks), json.loads((recipe.output / "plan.json").read_text())
    )


def examples_of(recipe: Recipe) -> list[dict]:
    """The ids and labels that the recipe trains on."""
    command = [*LAUNCH, "preview", _written(recipe), "--json"]
    lines = subprocess.run(command, capture_output=True, check=True).stdout.splitlines()
    return [{key: x[key] for key in ("input_ids", "labels")} for x in map(json.loads, lines)]


def run_trl(
    recipe: Recipe, settings: dict[str, dict], dtype: str | None = None, **extras
) -> dict[str, Result | None]:
    """After `run_ours`: a result per setting, from one process. None where memory ran out."""
    folder, examples = recipe.output.parent, examples_of(recipe)
    (folder / "examples.json").write_text(json.dumps(examples))
    result = folder / "trl-result.json"
    result.write_text("{}")
    job = {
        "model": recipe.model,
        "method": recipe.method,
        "adapter": str(recipe.output / "final"),  # the same targets and ranks
        "dtype": {"fp32": "float32", "bf16": "bfloat16"}[dtype or recipe.train.precision],
        "examples": str(folder / "examples.json"),
        "output": str(folder / "trl"),
        "result": str(result),
        "batch": recipe.train.global_batch_size,
        "steps": recipe.train.max_steps or len(examples) // recipe.train.global_batch_size,
        "learning_rate": recipe.learning_rate,
        "settings": settings,
    }
    (folder / "trl-job.json").write_text(json.dumps(job | extras))
    hardware = detect_hardware(recipe)
    distributed = hardware.processes > 1 or any("deepspeed" in x for x in settings.values())
    environments = _ranks(hardware.processes) if distributed else [{}]
    shared = worker_environment(hardware)
    shared = {name: value for name, value in shared.items() if name in FOR_BOTH}
    command = [sys.executable, "-m", "benchmarks.trl_run", folder / "trl-job.json"]
    _quietly(command, folder / "trl.log", [shared | each for each in environments])
    found = json.loads(result.read_text())
    return {name: Result(**found[name]) if found.get(name) else None for name in settings}


def loss_gap(ours: Result, theirs: Result) -> float:
    return max(abs(a - b) for a, b in zip(ours.losses, theirs.losses, strict=True))
