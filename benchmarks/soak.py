"""Kill runs outright at random moments, and check that they end bit for bit as unbroken ones do.

python -m benchmarks.soak --kills 56
"""

import argparse
import random
import shutil
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from itertools import product
from pathlib import Path

import psutil
from safetensors import deserialize

from tests.pipeline.driver import Launch, alive, metrics, saved_steps, wait_until
from tests.tiny import tiny_data, tiny_model

RECIPE = """
model: model
output: run
lora: {dropout: 0.1}  # so that the random state matters
data: {path: data.jsonl, eval: 0.1}
train: {global_batch_size: 4, learning_rate: 1e-3, eval_every: 3}
checkpoint: {every: 2}
"""
LEAN = ("train.precision=bf16", "train.optimizer=adamw_8bit", "train.gradient_accumulation=2")
METHODS = {
    "lora": ["method=lora"],
    "full": ["method=full"],
    "lean": ["method=full", "run.offload=true", *LEAN],
}
MOMENTS = ("save", "best", "step", "start", "save", "step", "best")
DRAFTS = {"save": "checkpoints/.step-*", "best": ".best.*", "final": ".final.*"}
STEPS_PER_KILL = 8
FIRST_LENGTH = 4  # steps of a run that finishes, and is then made longer


def launch_to_the_end(folder: Path, *overrides: str) -> None:
    Launch(folder, "recipe.yaml", *overrides).ends_with(0)


def soak(
    folder: Path,
    method: str,
    ranks: int,
    kills: int,
    seed: int,
    train_on: bool = False,
    train_unbroken: Callable[..., None] = launch_to_the_end,
) -> tuple[Counter, bool]:
    """How many kills landed where, and whether the result is that of an unbroken run."""
    rng, run, unbroken = random.Random(seed), folder / "run", folder / "unbroken"
    tiny_model(folder / "model")
    tiny_data(folder / "data.jsonl", rows=50)
    (folder / "recipe.yaml").write_text(RECIPE)
    overrides = [*METHODS[method], f"run.processes={ranks}"]
    if train_on:
        train_unbroken(folder, *overrides, f"train.max_steps={FIRST_LENGTH}")
        shutil.copytree(run, unbroken)
    whole_finals = [stored(run, "final")]
    total = STEPS_PER_KILL * kills + 20
    overrides.append(f"train.max_steps={total}")
    train_unbroken(folder, *overrides, f"output={unbroken}")
    whole_finals.append(stored(unbroken, "final"))

    landed, lost = Counter(), False
    moments = [MOMENTS[number % len(MOMENTS)] for number in range(kills)]
    if train_on:
        moments[-1] = "final"
    for moment in moments:
        had_best = bool(stored(run, "best"))
        with Launch(folder, "recipe.yaml", *overrides) as launch:
            wait_for(moment, launch, run, rng, total)
            kill(launch, rng)
        drafts = (name for name in DRAFTS if is_writing(run, name))
        landed["start" if moment == "start" else next(drafts, "step")] += 1
        lost |= stored(run, "final") not in whole_finals or (had_best and not stored(run, "best"))
    launch_to_the_end(folder, *overrides)
    return landed, not lost and result(run) == result(unbroken)


def is_writing(run: Path, what: str) -> bool:
    return any(run.glob(DRAFTS[what]))


def wait_for(moment: str, launch: Launch, run: Path, rng: random.Random, total: int) -> None:
    if moment == "start":
        time.sleep(rng.uniform(0, 3))
        return
    saved = max(saved_steps(run), default=0)
    step = total - 1 if moment == "final" else saved + rng.randint(1, 4)
    launch.until(lambda: f"step {step}/" in launch.output)
    if moment == "final":
        launch.until(lambda: is_writing(run, "final") or "Finished" in launch.output, pause=0)
    elif moment in DRAFTS:  # best/ is written only when the loss falls, so the wait has an end
        later = (run / "checkpoints" / f"step-{saved + STEPS_PER_KILL}").exists
        launch.until(lambda: is_writing(run, moment) or later(), pause=0)
    time.sleep(rng.uniform(0, 0.005 if moment in DRAFTS else 0.04))


def kill(launch: Launch, rng: random.Random) -> None:
    """Kill the launcher, any one process or all of them. The rest must end by themselves."""
    family = launch.family()
    for process in rng.choice([family[:1], [rng.choice(family)], family[::-1]]):
        with suppress(psutil.NoSuchProcess):
            process.kill()
    wait_until(lambda: not any(map(alive, family)))


def stored(run: Path, name: str) -> dict[str, bytes]:
    files = (run / name).glob("*.safetensors")
    return {key: tensor["data"] for path in files for key, tensor in deserialize(path.read_bytes())}


def result(run: Path) -> tuple:
    course = [(row["step"], row["loss"], row["grad_norm"]) for row in metrics(run)]
    evaluations = (run / "eval.jsonl").read_text()
    return course, evaluations, stored(run, "final"), stored(run, "best")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=24, help="in all")
    parser.add_argument("--methods", nargs="+", default=list(METHODS), choices=list(METHODS))
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    runs = list(product((False, True), options.methods, (1, 2)))
    places = ("start", "step", *DRAFTS)
    print(f"method  ranks  trains on  kills in:{''.join(f'{p:>7}' for p in places)}  bit-identical")
    sound = True
    for number, (train_on, method, ranks) in enumerate(runs):
        with tempfile.TemporaryDirectory() as folder:
            kills, seed = -(-options.kills // len(runs)), options.seed + number
            landed, same = soak(Path(folder), method, ranks, kills, seed, train_on)
        row = f"{method:<6}  {ranks:>5}  {'yes' if train_on else 'no':>9}{'':11}"
        counts = "".join(f"{landed[place]:>7}" for place in places)
        print(f"{row}{counts}  {'yes' if same else 'NO':>13}", flush=True)
        sound &= same
    sys.exit(0 if sound else 1)


if __name__ == "__main__":
    main()
