"""Host time per layer and micro-batch, on a 32-layer model too narrow for arithmetic to count.

Usage: python -m benchmarks.host [OTHER_CHECKOUT ...]

Other checkouts, such as a released one, train the same recipes in turn with this one. The
best of three rounds counts, since other work on a shared machine only ever adds time.
"""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import median

import yaml

from benchmarks.shapes import SHAPES, write_model
from tests.tiny import tiny_data

STEPS, BATCH, ROUNDS = 12, 8, 3


def milliseconds(checkout: Path, folder: Path, micro_batches: int) -> float:
    run = folder / "run"
    train = {"global_batch_size": BATCH, "gradient_accumulation": micro_batches}
    recipe = {"model": "model", "output": "run", "data": {"path": "data.jsonl"}, "train": train}
    (folder / "recipe.yaml").write_text(yaml.safe_dump(recipe))
    environment = os.environ | {"PYTHONPATH": str(checkout.absolute()), "OMP_NUM_THREADS": "1"}
    command = [sys.executable, "-m", "launcher", "recipe.yaml"]
    subprocess.run(command, cwd=folder, env=environment, check=True, capture_output=True)
    lines = (run / "metrics.jsonl").read_text().splitlines()
    shutil.rmtree(run)
    step = median(json.loads(line)["seconds"] for line in lines)
    return 1000 * step / micro_batches / SHAPES["narrow"][1]["num_hidden_layers"]


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        write_model(folder / "model", "narrow")
        tiny_data(folder / "data.jsonl", STEPS * BATCH)
        checkouts = [Path(__file__).parents[1], *map(Path, sys.argv[1:])]
        for micro_batches in (1, BATCH):
            times = [milliseconds(each, folder, micro_batches) for each in checkouts * ROUNDS]
            for number, checkout in enumerate(checkouts):
                best = min(times[number :: len(checkouts)])
                print(f"{BATCH // micro_batches} example(s) at once  {best:5.2f} ms  {checkout}")


if __name__ == "__main__":
    main()
