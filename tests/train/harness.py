"""Runs inside the calling process, which saves a worker's start-up."""

import json
import multiprocessing
import os
import random
from contextlib import ExitStack, contextmanager
from itertools import count
from unittest.mock import patch

import torch
import torch.distributed as dist

from launcher.model.shape import shape_of_folder
from launcher.pipeline.sources import read_sources
from launcher.plan.hardware import detect_hardware
from launcher.plan.planner import Plan, make_plan
from launcher.preflight import write_repaired
from launcher.recipe import Recipe
from launcher.run.folder import RunFolder
from launcher.train.loop import train
from tests.tiny import free_port, sentence, tiny_model

PLAIN = {
    "global_batch_size": 4,
    "learning_rate": 1e-3,
    "schedule": "constant",
    "warmup": 0,
    "weight_decay": 0.1,
    "max_grad_norm": 0.5,
    "precision": "fp32",
}


def branching_data(path, rows=9, seed=0):
    """Rows that share a system prompt, a question or nothing, and one that is another's start."""
    rng = random.Random(seed)
    systems = [[], [{"role": "system", "content": sentence(rng, 20, 20)}]]
    questions = [sentence(rng) for _ in range(3)]
    chats = []
    for number in range(rows):
        turns = [*rng.choice(systems), {"role": "user", "content": rng.choice(questions)}]
        answer = sentence(rng)
        if number == 1:
            turns, answer = chats[0][:-1], f"{chats[0][-1]['content']} {answer}"
        chats.append([*turns, {"role": "assistant", "content": answer}])
    path.write_text("".join(json.dumps({"messages": chat}) + "\n" for chat in chats))
    return path


def plain_recipe(folder, model_type="llama", config=None, *, train=None, data=None, **others):
    """Nine rows in steps of four, so that the last step has one example."""
    folder.mkdir(exist_ok=True)
    # Weights large enough for attention, and so a wrong mask, to show in the loss.
    model = tiny_model(folder / "model", model_type, initializer_range=0.2, **config or {})
    rows = branching_data(folder / "data.jsonl")
    return Recipe(
        model=str(model),
        output=folder / "run",
        data={"path": str(rows), "shuffle": False} | (data or {}),
        train=PLAIN | (train or {}),
        **others,
    )


def changed(recipe, **sections):
    """The recipe with some keys of some sections replaced."""
    new = {name: getattr(recipe, name).model_copy(update=keys) for name, keys in sections.items()}
    return recipe.model_copy(update=new)


def stop_after(steps):
    polls = count(1)
    return lambda: next(polls) >= steps


def train_without_recompiling(recipe, change=lambda plan: plan):
    """Fails if a function is compiled after the first step."""

    def forbid_compiling():
        torch.compiler.set_stance("fail_on_recompile")
        return False

    try:
        return train_here(recipe, forbid_compiling, change)
    finally:
        torch.compiler.set_stance("default")


def lines_of(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def use_zero(monkeypatch):
    """Give one rank DeepSpeed's ZeRO optimizer, as several would have."""
    monkeypatch.setattr(Plan, "is_lean", False)


def prepare(recipe):
    run = RunFolder(recipe.output)
    run.path.mkdir(exist_ok=True)
    diagnosis, dataset = read_sources(recipe, run.data, download_weights=True)
    if not run.base.exists():
        write_repaired(
            diagnosis, run.base, used_ids=dataset.used_ids, link_weights=recipe.run.link_weights
        )
    return run, dataset


def planned(recipe, world_size=1):
    run, dataset = prepare(recipe)
    hardware = detect_hardware(recipe)
    return run, make_plan(recipe, shape_of_folder(run.base), dataset, hardware, world_size)


def placed_as(rank, ranks, port):
    place = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": ranks, "MASTER_PORT": port}
    loopback = {"MASTER_ADDR": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo"}
    return {name: str(value) for name, value in place.items()} | loopback


def train_here(recipe, stop=lambda: False, change=lambda plan: plan):
    """Train on one rank. Returns plan.json."""
    run, plan = planned(recipe)
    with as_the_only_rank("nccl" if plan.job.device == "gpu" else "gloo"):
        train(recipe, run, change(plan), stop)
    return json.loads(run.plan.read_text())


@contextmanager
def as_the_only_rank(backend="gloo"):
    with patch.dict(os.environ, placed_as(0, 1, free_port())):
        if not dist.is_initialized():  # a store in memory listens on no socket
            dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
        yield


def train_on_two_ranks(recipes, folder):
    """Train each recipe in turn, in one pair of processes. All pairs fork from one import."""
    for recipe in recipes:
        prepare(recipe)
    context, shared = multiprocessing.get_context("forkserver"), (recipes, folder, free_port())
    context.set_forkserver_preload([__name__])
    workers = [context.Process(target=_one_of_two, args=(rank, *shared)) for rank in (0, 1)]
    with ExitStack() as stack:
        for worker in workers:
            worker.start()
            stack.callback(worker.kill)
        for worker in workers:
            worker.join(timeout=300)
        assert [worker.exitcode for worker in workers] == [0, 0]


def _one_of_two(rank, recipes, folder, port):
    os.environ.update(placed_as(rank, 2, port))
    dist.init_process_group("gloo", f"file://{folder / 'store'}", rank=rank, world_size=2)
    for recipe in recipes:
        train(recipe, *planned(recipe, world_size=2), lambda: False)
