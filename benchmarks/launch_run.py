"""The steps or the evaluation of a recipe, in one worker and with nothing saved.

A 7B checkpoint needs more disk and time than a benchmark has, and evaluation has no command.

Usage: python -m benchmarks.launch_run JOB.json
"""

import json
import re
import sys
from collections import defaultdict
from collections.abc import Callable
from dataclasses import asdict
from functools import partial
from pathlib import Path
from time import perf_counter

import torch
from torch.profiler import ProfilerActivity, profile

from benchmarks.turns import take_turn
from launcher.plan.planner import Plan
from launcher.recipe import Recipe
from launcher.train.engine.ranks import join_ranks
from launcher.train.evaluation import evaluate
from launcher.train.setup import start_engine
from launcher.train.step import Stepper, peak_memory
from tests.train.harness import planned, prepare


def flop(plan: Plan, step: dict) -> float:
    """In the base model's products alone: attention, adapters and recomputation do not count."""
    shape, passes = plan.job.shape, 3 if plan.job.recipe.method == "full" else 2
    head = shape.vocabulary * shape.hidden
    layers = (shape.active_parameters - head) * step["computed_tokens"]
    return 2 * passes * (layers + head * step["target_tokens"])


def repeat(stepper: Stepper, steps: range) -> None:
    for step in steps:
        stepper.train(step)
    if torch.cuda.is_available():
        torch.cuda.synchronize()


def busy_share(steps: Callable[[], object], on_gpu: bool, show: bool) -> float:
    """The time in some steps' kernels, over the time that they take without the profiler."""
    started = perf_counter()
    steps()
    seconds = perf_counter() - started
    with profile(activities=[ProfilerActivity.CUDA if on_gpu else ProfilerActivity.CPU]) as trace:
        steps()
    kind = "self_device_time_total" if on_gpu else "self_cpu_time_total"
    kernels = defaultdict(list)
    for event in trace.key_averages():
        # cuBLAS names a product by its tile sizes, which change with the number of tokens.
        kernels[re.sub(r"_\d+x\d+\w*_(badd|bz)(_coop.)?", r"_\1", event.key)].append(event)
    times = [
        (sum(getattr(x, kind) for x in events) / 1e6, sum(x.count for x in events), name)
        for name, events in kernels.items()
    ]
    print(f"The profiled steps take {seconds:.3f} s")
    for spent, count, name in sorted(times, reverse=True)[: 40 * show]:
        print(f"{spent / seconds:6.1%} {count:6} {name[:100]}")
    return sum(spent for spent, _, _ in times) / seconds


def main() -> None:
    job = json.loads(Path(sys.argv[1]).read_text())
    recipe = Recipe.model_validate(job["recipe"])
    _, dataset = prepare(recipe)
    take_turn()
    run, plan = planned(recipe)
    on_gpu, started = plan.job.device == "gpu", perf_counter()
    ranks = join_ranks(on_gpu)
    engine, plan = start_engine(run, plan, dataset, ranks, print)
    figures = {"start_seconds": perf_counter() - started, "busy": 0.0}
    if recipe.method != "full":
        engine.objective.model.peft_config["default"].save_pretrained(run.final)
    if job.get("evaluate"):
        started = perf_counter()
        loss = evaluate(engine, plan, ranks, dataset.train)
        seconds, peak = perf_counter() - started, peak_memory(ranks.device)
        metrics = [{"loss": loss, "seconds": seconds, "peak_memory": peak}]
    else:
        stepper = Stepper(engine, plan, ranks, dataset.train)
        take_turn(alone=True)
        metrics = [asdict(stepper.train(n + 1)[0]) for n in range(stepper.steps.total)]
        figures["flop"] = [flop(plan, step) for step in metrics]
        if on_gpu or job.get("profile"):
            again = range(max(1, len(metrics) - 3 * on_gpu), len(metrics) + 1)
            steps = partial(repeat, stepper, again)
            figures["busy"] = busy_share(steps, on_gpu, job.get("profile"))
    run.metrics.write_text("".join(json.dumps(line) + "\n" for line in metrics))
    run.plan.write_text(json.dumps(plan.to_json() | figures))


if __name__ == "__main__":
    main()
