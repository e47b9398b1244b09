"""The steps or the evaluation of a recipe, in one worker and with nothing saved.

A 7B checkpoint needs more disk and time than a benchmark has, and evaluation has no command.

Usage: python -m benchmarks.launch_run JOB.json
"""

import json
import sys
from dataclasses import asdict
from pathlib import Path
from time import perf_counter

from launcher.recipe import Recipe
from launcher.train.engine.ranks import join_ranks
from launcher.train.evaluation import evaluate
from launcher.train.setup import start_engine
from launcher.train.step import Stepper, peak_memory
from tests.train.harness import planned, prepare


def main() -> None:
    job = json.loads(Path(sys.argv[1]).read_text())
    recipe = Recipe.model_validate(job["recipe"])
    run, plan = planned(recipe)
    _, dataset = prepare(recipe)
    ranks = join_ranks(plan.job.device == "gpu")
    engine, plan = start_engine(run, plan, dataset, ranks, print)
    if job.get("evaluate"):
        started = perf_counter()
        loss = evaluate(engine, plan, ranks, dataset.train)
        seconds, peak = perf_counter() - started, peak_memory(ranks.device)
        metrics = [{"loss": loss, "seconds": seconds, "peak_memory": peak}]
    else:
        stepper = Stepper(engine, plan, ranks, dataset.train)
        metrics = [asdict(stepper.train(n + 1)[0]) for n in range(stepper.steps.total)]
    run.metrics.write_text("".join(json.dumps(line) + "\n" for line in metrics))
    run.plan.write_text(json.dumps(plan.to_json()))


if __name__ == "__main__":
    main()
