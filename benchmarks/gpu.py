"""The GPU tests, then models with random weights held to 24 GB, beside TRL. No network.

Usage: python -m benchmarks.gpu [PART ...] [--rehearse] [--alone] [--profile]

Each result is printed as it comes. `--rehearse` runs the same steps on a CPU with tiny shapes.
"""

import argparse
import os
import random
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import dataclass
from pathlib import Path
from time import perf_counter

from benchmarks.compare import Result, examples_of, loss_gap, recipe_for, run_ours, run_trl
from benchmarks.turns import arrange_turns
from launcher.plan.gpus import torch_build, usable_gpus
from launcher.plan.hardware import USABLE_SHARE_OF_A_CARD
from launcher.plan.memory import CUDA_CONTEXT
from launcher.recipe import Recipe
from launcher.report.terminal import size
from tests.tiny import sentence

CARD = 24 * 2**30
WARM_UP_STEPS, TIMED_STEPS = 2, 10
ROOM_FOR_TESTS = 12 * 2**30
PARTS = ("tests", "lora", "int8", "small", "hybrid", "full", "prefix", "qlora", "long")
DEFAULT_PARTS = PARTS[:6]
SHAPE_OF = {"small": "0.6b", "hybrid": "0.8b-hybrid"}  # the other parts train the 7B shape
REHEARSED_SHAPE_OF = {"hybrid": "narrow-hybrid"}


def trl_setting(batch: int, recompute: bool, padding_free: bool = True) -> dict:
    return {
        "per_device_train_batch_size": batch,
        "gradient_checkpointing": recompute,
        "padding_free": padding_free and batch > 1,
    }


TRL_SETTINGS = {
    "lora": {"batch 4": trl_setting(4, False), "batch 16, recomputed": trl_setting(16, True)},
    "small": {
        "batch 16": trl_setting(16, False),
        "batch 16, padded": trl_setting(16, False, False),
    },
    # Without padding, its linear attention would let examples see each other.
    "hybrid": {"batch 4": trl_setting(4, False, False), "batch 16": trl_setting(16, True, False)},
    "prefix": {"batch 1": trl_setting(1, False), "batch 4, recomputed": trl_setting(4, True)},
    "qlora": {"batch 4": trl_setting(4, False), "batch 16, recomputed": trl_setting(16, True)},
}


def in_turn(call: str, alone: bool = False) -> list[str]:
    """The command that evaluates `call` in a process of its own, which gives the GPU back."""
    code = "import pytest; from benchmarks.shapes import *; from benchmarks.turns import *"
    return [sys.executable, "-c", f"{code}; take_turn(alone={alone}); {call}"]


def run_tests(rehearse: bool) -> bool:
    workers = 0 if rehearse else min(12, os.cpu_count() or 1)
    arguments = ["-q", "tests/gpu", "-n", str(workers), *["--dist=worksteal"] * bool(workers)]
    # Each worker would start a pool of compilers.
    environment = os.environ | {"LAUNCH_TEST_GPU": "1", "TORCHINDUCTOR_COMPILE_THREADS": "1"}
    command = in_turn(f"raise SystemExit(pytest.main({arguments!r}))")
    return subprocess.call(command, env=environment) == 0


def chats_for(part: str, count: int) -> list[list[dict]]:
    """Random words, in the lengths of Alpaca: about 200 tokens an example, with a long tail."""
    rng = random.Random(0)

    def turn(role: str, words: float) -> dict:
        return {"role": role, "content": sentence(rng, *2 * [max(2, int(words))])}

    if part == "long":
        return [[turn("user", 8000), turn("assistant", 24000)] for _ in range(count)]
    system = [turn("system", 500)] if part == "prefix" else []
    lengths = [
        (rng.lognormvariate(3, 0.5), min(600, rng.expovariate(1 / 160))) for _ in range(count)
    ]
    return [[*system, turn("user", asked), turn("assistant", said)] for asked, said in lengths]


@dataclass
class Part:
    name: str
    recipe: Recipe
    tokens: int = 0  # in the timed steps
    ours: Result | None = None

    def show(self, who: str, figures: str) -> None:
        print(f"{self.name:<7}{who:<27}{figures}\n", end="", flush=True)  # one write, for threads


def recipe_of(part: str, model: Path, folder: Path, rehearse: bool) -> Recipe:
    batch = 1 if part == "long" else 16
    steps = WARM_UP_STEPS + (1 if rehearse or part == "long" else TIMED_STEPS)
    return recipe_for(
        folder,
        str(model),
        chats_for("lora" if rehearse and part == "long" else part, batch * steps),
        batch,
        method="qlora" if part == "qlora" else "lora",
        train={"precision": "int8" if part == "int8" else "bf16"},
        run={"gpu_memory": CARD, "link_weights": True},
    )


def seconds(result: Result) -> float:
    return sum(result.seconds[WARM_UP_STEPS:])


def time_ours(part: Part, peak_rate: float, profile: bool) -> bool:
    part.ours = ours = run_ours(part.recipe, saving=False, profile=profile)
    if not ours or not (plan := ours.plan):
        return False
    timed = examples_of(part.recipe)[WARM_UP_STEPS * part.recipe.train.global_batch_size :]
    part.tokens = sum(len(example["input_ids"]) for example in timed)
    of_peak = sum(plan["flop"][WARM_UP_STEPS:]) / seconds(ours) / peak_rate
    planned = plan["peak_bytes"] - (CUDA_CONTEXT if plan["device"] == "gpu" else 0)
    part.show(
        "launch",
        f"{part.tokens / seconds(ours):8.0f} tokens/s  {of_peak:.0%} of peak, "
        f"{plan['busy']:.0%} busy  {size(ours.peak)}, planned {size(planned)}  "
        f"({plan['path']}, {plan['micro_batch_tokens']} tokens a micro-batch, "
        f"{plan['recomputed_layers']} layers recomputed, {len(plan['graph_sizes'])} graphs, "
        f"ready in {plan['start_seconds']:.0f} s, last loss {ours.losses[-1]:.4f})",
    )
    return True


def time_trl(part: Part) -> bool:
    assert part.ours
    budget = CARD * USABLE_SHARE_OF_A_CARD - CUDA_CONTEXT
    results = run_trl(part.recipe, TRL_SETTINGS[part.name], gpu_memory=budget)
    for name, result in results.items():
        figures = "did not finish"
        if result:
            figures = f"{part.tokens / seconds(result):8.0f} tokens/s  {size(result.peak)}  "
            figures += f"{seconds(result) / seconds(part.ours):.2f}x, "
            figures += f"losses within {loss_gap(part.ours, result):.0e}"
        part.show(f"TRL, {name}", figures)
    return any(results.values())


def run_parts(options: argparse.Namespace, folder: Path, pool: ThreadPoolExecutor) -> bool:
    """Importing, preparing and compiling take longer than the steps do, so they overlap."""
    device, started = "cpu" if options.rehearse else "cuda", perf_counter()
    names = [name for name in options.parts if name not in ("tests", "full")]
    special, usual = (REHEARSED_SHAPE_OF, "narrow") if options.rehearse else (SHAPE_OF, "7b")
    shapes = {name: special.get(name, usual) for name in names}
    needed = ROOM_FOR_TESTS + sum(CARD // (2 if name in SHAPE_OF else 1) for name in names)
    cards = [] if options.rehearse else usable_gpus(torch_build())
    arrange_turns(folder, roomy=bool(cards) and (cards[0].free or 0) >= needed)

    def write(shape: str) -> None:
        call = f"write_model(Path({str(folder / shape)!r}), {shape!r}, device={device!r})"
        subprocess.check_call(in_turn(call))

    output = subprocess.check_output(in_turn(f"print(product_rate({device!r}))", alone=True))
    peak_rate = float(output.splitlines()[-1])
    print(f"{peak_rate / 1e12:.1f} TFLOP/s in bf16 products", flush=True)
    written = {shape: pool.submit(write, shape) for shape in set(shapes.values())}

    def after_writing(part: Part) -> bool:
        written[shapes[part.name]].result()
        return time_ours(part, peak_rate, options.profile)

    parts = [Part(x, recipe_of(x, folder / shapes[x], folder / x, options.rehearse)) for x in names]
    jobs = [pool.submit(after_writing, part) for part in parts]
    jobs += [pool.submit(run_tests, options.rehearse)] if "tests" in options.parts else []
    wait(jobs)
    print(f"After {perf_counter() - started:.0f} s", flush=True)
    compared = [] if options.alone else [x for x in parts if x.ours and x.name in TRL_SETTINGS]
    jobs += [pool.submit(time_trl, part) for part in compared]
    if "full" in options.parts and not options.rehearse:
        command = [sys.executable, "-m", "benchmarks.offload", "card"]
        jobs.append(pool.submit(lambda: subprocess.call(command) == 0))
    wait(jobs)
    print(f"Done after {perf_counter() - started:.0f} s", flush=True)
    return all(job.result() for job in jobs)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=DEFAULT_PARTS, help=", ".join(PARTS))
    parser.add_argument("--rehearse", action="store_true")
    parser.add_argument("--alone", action="store_true", help="leave TRL out")
    parser.add_argument("--profile", action="store_true", help="list a step's costliest kernels")
    options = parser.parse_args()
    if unknown := set(options.parts) - set(PARTS):
        parser.error(f"unknown part: {', '.join(unknown)}")
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(2 * len(PARTS)) as pool:
        return not run_parts(options, Path(folder), pool)


if __name__ == "__main__":
    sys.exit(main())
