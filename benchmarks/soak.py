"""Kill runs outright at random moments, and check that they end bit for bit as unbroken ones do.

python -m benchmarks.soak --kills 52
"""

import argparse
import random
import sys
import tempfile
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path

import psutil

from tests.pipeline.driver import Launch, alive, metrics, saved_steps, wait_until, weights
from tests.tiny import tiny_data, tiny_model

RECIPE = """
model: model
output: run
lora: {dropout: 0.1}  # so that the random state matters
data: {path: data.jsonl, eval: 0.1}
train: {global_batch_size: 4, learning_rate: 1e-3}
checkpoint: {every: 2}
"""
MOMENTS = ("save", "step", "start", "save", "step", "save", "step")
STEPS_PER_KILL = 8


def soak(folder: Path, method: str, ranks: int, kills: int, seed: int) -> tuple[Counter, bool]:
    """How many kills landed where, and whether the result is that of an unbroken run."""
    rng, run, unbroken = random.Random(seed), folder / "run", folder / "unbroken"
    tiny_model(folder / "model")
    tiny_data(folder / "data.jsonl", rows=50)
    (folder / "recipe.yaml").write_text(RECIPE)
    arguments = ["recipe.yaml", f"method={method}", f"run.processes={ranks}"]
    arguments.append(f"train.max_steps={STEPS_PER_KILL * kills + 20}")
    Launch(folder, *arguments, f"output={unbroken}").ends_with(0)
    landed = Counter()
    for number in range(kills):
        with Launch(folder, *arguments) as launch:
            moment = MOMENTS[number % len(MOMENTS)]
            wait_for(moment, launch, run, rng)
            kill(launch, rng)
        landed["start" if moment == "start" else "save" if is_saving(run) else "step"] += 1
    Launch(folder, *arguments).ends_with(0)
    return landed, result(run) == result(unbroken)


def is_saving(run: Path) -> bool:
    return any(run.glob("checkpoints/.step-*"))


def wait_for(moment: str, launch: Launch, run: Path, rng: random.Random) -> None:
    if moment == "start":
        time.sleep(rng.uniform(0, 3))
        return
    step = max(saved_steps(run), default=0) + rng.randint(1, 4)
    launch.until(lambda: f"step {step}/" in launch.output)
    if moment == "save":
        launch.until(lambda: is_saving(run), pause=0)
    time.sleep(rng.uniform(0, 0.005 if moment == "save" else 0.04))


def kill(launch: Launch, rng: random.Random) -> None:
    """Kill the launcher, any one process or all of them. The rest must end by themselves."""
    family = launch.family()
    for process in rng.choice([family[:1], [rng.choice(family)], family[::-1]]):
        with suppress(psutil.NoSuchProcess):
            process.kill()
    wait_until(lambda: not any(map(alive, family)))


def result(run: Path) -> tuple:
    course = [(row["step"], row["loss"], row["grad_norm"]) for row in metrics(run)]
    return course, {name: tensor.tobytes() for name, tensor in weights(run).items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=8, help="in all, over four runs")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    runs = [(method, ranks) for method in ("lora", "full") for ranks in (1, 2)]
    print("method  ranks  kills in start-up  in a step  in a save  bit-identical")
    sound = True
    for number, (method, ranks) in enumerate(runs):
        with tempfile.TemporaryDirectory() as folder:
            kills = -(-options.kills // len(runs))
            landed, same = soak(Path(folder), method, ranks, kills, options.seed + number)
        counts = f"{landed['start']:>17}  {landed['step']:>9}  {landed['save']:>9}"
        print(f"{method:<6}  {ranks:>5}  {counts}  {'yes' if same else 'NO':>13}", flush=True)
        sound &= same
    sys.exit(0 if sound else 1)


if __name__ == "__main__":
    main()
