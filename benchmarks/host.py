"""Host time per layer and micro-batch, on a 32-layer model too narrow for arithmetic to count.

Usage: python -m benchmarks.host [OTHER_CHECKOUT ...]

Other checkouts, such as a released one, train the same recipe. They take turns of a few steps while
the others are suspended, since a shared machine's speed drifts from minute to minute.
"""

import os
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path
from statistics import median

import yaml

from benchmarks.shapes import SHAPES, write_model
from tests.pipeline.driver import Launch, metrics
from tests.tiny import tiny_data

BATCH, STEPS_A_TURN, TURNS = 8, 3, 12
ROWS = BATCH * STEPS_A_TURN * 4


def milliseconds(checkouts: list[Path], folder: Path, micro_batches: int) -> list[float]:
    train = {"global_batch_size": BATCH, "gradient_accumulation": micro_batches, "epochs": 1000}
    recipe = {"model": "model", "data": {"path": "data.jsonl"}, "train": train}
    (folder / "recipe.yaml").write_text(yaml.safe_dump(recipe))
    runs = [folder / f"run-{micro_batches}-{number}" for number in range(len(checkouts))]
    command = [sys.executable, "-m", "launcher", "recipe.yaml"]
    seconds: list[list[float]] = [[] for _ in checkouts]
    with ExitStack() as running:
        launches = []
        for checkout, run in zip(checkouts, runs, strict=True):
            path = os.fspath(checkout.absolute())
            launch = Launch(
                folder, f"output={run}", command=command, PYTHONPATH=path, OMP_NUM_THREADS="1"
            )
            launches.append(running.enter_context(launch))
            launch.until_step(run, 2).workers()[0].suspend()
        for launch, run, own in list(zip(launches, runs, seconds, strict=True)) * TURNS:
            first = len(metrics(run)) + 1  # not the step that was suspended
            (worker,) = launch.workers()
            worker.resume()
            launch.until(lambda: len(metrics(run)) >= first + STEPS_A_TURN, pause=0.1)  # noqa: B023
            worker.suspend()
            own += [step["seconds"] for step in metrics(run)[first:]]
    count = micro_batches * SHAPES["narrow"][1]["num_hidden_layers"]
    return [1000 * median(own) / count for own in seconds]


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        write_model(folder / "model", "narrow")
        tiny_data(folder / "data.jsonl", ROWS)
        checkouts = [Path(__file__).parents[1], *map(Path, sys.argv[1:])]
        for micro_batches in (1, BATCH):
            times = milliseconds(checkouts, folder, micro_batches)
            for checkout, taken in zip(checkouts, times, strict=True):
                print(f"{BATCH // micro_batches} example(s) at once  {taken:5.2f} ms  {checkout}")


if __name__ == "__main__":
    main()
