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
from pathlib import Path
from time import perf_counter

from benchmarks.compare import Result, examples_of, loss_gap, recipe_for, run_ours, run_trl
from launcher.plan.hardware import USABLE_SHARE_OF_A_CARD
from launcher.plan.memory import CUDA_CONTEXT
from launcher.report.terminal import size
from tests.tiny import sentence

CARD = 24 * 2**30
WARM_UP_STEPS = 2
PARTS = ("tests", "lora", "int8", "small", "hybrid", "full", "prefix", "qlora", "long")
DEFAULT_PARTS = PARTS[:6]
SHAPE_OF = {"small": "0.6b", "hybrid": "0.8b-hybrid"}  # the other parts train the 7B shape


def trl_setting(batch: int, recompute: bool, padding_free: bool = True) -> dict:
    return {
        "per_device_train_batch_size": batch,
        "gradient_checkpointing": recompute,
        "padding_free": padding_free and batch > 1,
    }


TRL_SETTINGS = {
    "lora": {"batch 2": trl_setting(2, False), "batch 16, recomputed": trl_setting(16, True)},
    "small": {"batch 16": trl_setting(16, False), "batch 8": trl_setting(8, False)},
    # Without padding, its linear attention would let examples see each other.
    "hybrid": {"batch 4": trl_setting(4, False, False), "batch 16": trl_setting(16, True, False)},
    "prefix": {"batch 1": trl_setting(1, False), "batch 4, recomputed": trl_setting(4, True)},
    "qlora": {"batch 4": trl_setting(4, False), "batch 16, recomputed": trl_setting(16, True)},
}


def elsewhere(call: str) -> str:
    """Run a function of `shapes` in a process of its own, which gives the GPU back."""
    code = f"from benchmarks.shapes import *; print({call})"
    return subprocess.check_output([sys.executable, "-c", code], text=True).splitlines()[-1]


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


def compare(part: str, model: Path, folder: Path, peak_rate: float, options) -> None:
    batch, steps = (1, 3) if part == "long" else (16, 3 if options.rehearse else 12)
    recipe = recipe_for(
        folder,
        str(model),
        chats_for("lora" if options.rehearse and part == "long" else part, batch * steps),
        batch,
        method="qlora" if part == "qlora" else "lora",
        train={"precision": "int8" if part == "int8" else "bf16"},
        run={"gpu_memory": CARD},
    )
    timed = examples_of(recipe)[WARM_UP_STEPS * batch :]
    tokens = sum(len(example["input_ids"]) for example in timed)

    def seconds(result: Result) -> float:
        return sum(result.seconds[WARM_UP_STEPS:])

    ours = run_ours(recipe, saving=False, profile=options.profile)
    if not ours or not (plan := ours.plan):
        return
    of_peak = sum(plan["flop"][WARM_UP_STEPS:]) / seconds(ours) / peak_rate
    planned = plan["peak_bytes"] - (0 if options.rehearse else CUDA_CONTEXT)
    print(
        f"{part:<7}{'launch':<27}{tokens / seconds(ours):8.0f} tokens/s  {of_peak:.0%} of peak, "
        f"{plan['busy']:.0%} busy  {size(ours.peak)}, planned {size(planned)}  "
        f"({plan['path']}, {plan['micro_batch_tokens']} tokens a micro-batch, "
        f"{plan['recomputed_layers']} layers recomputed, {len(plan['graph_sizes'])} graphs, "
        f"ready in {plan['start_seconds']:.0f} s, last loss {ours.losses[-1]:.4f})",
        flush=True,
    )
    settings = {} if options.alone else TRL_SETTINGS.get(part, {})
    budget = CARD * USABLE_SHARE_OF_A_CARD - CUDA_CONTEXT
    for name, result in (run_trl(recipe, settings, gpu_memory=budget) if settings else {}).items():
        figures = "did not finish"
        if result:
            figures = f"{tokens / seconds(result):8.0f} tokens/s  {size(result.peak)}  "
            figures += f"{seconds(result) / seconds(ours):.2f}x, "
            figures += f"losses within {loss_gap(ours, result):.0e}"
        print(f"{part:<7}{'TRL, ' + name:<27}{figures}", flush=True)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=DEFAULT_PARTS, help=", ".join(PARTS))
    parser.add_argument("--rehearse", action="store_true")
    parser.add_argument("--alone", action="store_true", help="leave TRL out")
    parser.add_argument("--profile", action="store_true", help="list a step's costliest kernels")
    options = parser.parse_args()
    if unknown := set(options.parts) - set(PARTS):
        parser.error(f"unknown part: {', '.join(unknown)}")
    device, failed, started = "cpu" if options.rehearse else "cuda", 0, perf_counter()
    peak_rate = float(elsewhere(f"product_rate({device!r})"))
    print(f"{peak_rate / 1e12:.1f} TFLOP/s in bf16 products", flush=True)
    with tempfile.TemporaryDirectory() as scratch:
        for part in options.parts:
            if part == "tests":
                command = [sys.executable, "-m", "pytest", "-q", "tests/gpu"]
                command += [] if options.rehearse else ["-n", "12", "--dist", "worksteal"]
                failed |= subprocess.call(command, env=os.environ | {"LAUNCH_TEST_GPU": "1"})
            elif part == "full":
                if not options.rehearse:
                    failed |= subprocess.call([sys.executable, "-m", "benchmarks.offload", "card"])
            else:
                shape = "narrow" if options.rehearse else SHAPE_OF.get(part, "7b")
                if not (model := Path(scratch, shape)).exists():
                    elsewhere(f"write_model(Path({str(model)!r}), {shape!r}, device={device!r})")
                compare(part, model, Path(scratch, part), peak_rate, options)
            print(f"{part:<7}done at {perf_counter() - started:.0f} s", flush=True)
    return failed


if __name__ == "__main__":
    sys.exit(main())
