"""The GPU tests, then a 7B-shaped model with random weights in 24 GB, beside TRL. No network.

Usage: python -m benchmarks.gpu [PART ...] [--rehearse]

`--rehearse` runs the same steps on a CPU with a small shape.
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
from tests.tiny import sentence, tiny_model

CARD = 24 * 2**30
WARM_UP_STEPS = 2
LLAMA_7B = {
    "hidden_size": 4096,
    "intermediate_size": 11008,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 32,
    "head_dim": 128,
    "vocab_size": 32000,
}
PARTS = ("tests", "lora", "prefix", "qlora", "long", "full")


def trl_setting(batch: int, recompute: bool, **others) -> dict:
    return {
        "per_device_train_batch_size": batch,
        "gradient_checkpointing": recompute,
        "padding_free": batch > 1,
    } | others


OFFLOAD = {
    "train_batch_size": "auto",
    "train_micro_batch_size_per_gpu": "auto",
    "gradient_accumulation_steps": "auto",
    "gradient_clipping": "auto",
    "bf16": {"enabled": True},
    "zero_force_ds_cpu_optimizer": False,
    "zero_optimization": {
        "stage": 2,
        "reduce_bucket_size": 2**25,
        "offload_optimizer": {"device": "cpu", "pin_memory": False},
    },
}
TRL_SETTINGS = {
    "lora": {
        "batch 2": trl_setting(2, False),
        "batch 8, recomputed": trl_setting(8, True),
        "batch 16, recomputed": trl_setting(16, True),
    },
    "prefix": {"batch 1": trl_setting(1, False), "batch 4, recomputed": trl_setting(4, True)},
    "qlora": {"batch 4": trl_setting(4, False), "batch 16, recomputed": trl_setting(16, True)},
    "long": {},
    "full": {"batch 16, with no cap": trl_setting(16, True, deepspeed=OFFLOAD)},
}


def make_model(folder: str, rehearse: bool) -> None:
    """Write the model, and print the device's name and its measured rate of bf16 products."""
    import torch

    device, side = ("cpu", 512) if rehearse else ("cuda", 8192)
    shape = {"max_position_embeddings": 32768} | ({} if rehearse else LLAMA_7B)
    with torch.device(device):
        torch.set_default_dtype(torch.bfloat16)
        tiny_model(Path(folder), **shape)
        x = torch.randn(side, side)
    for _ in range(2):  # the first round warms up
        started = perf_counter()
        float(sum((x @ x)[0, 0] for _ in range(50)))
    name = "CPU" if rehearse else torch.cuda.get_device_name()
    print(f"{name}: {50 * 2 * side**3 / (perf_counter() - started):.4g}")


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
    batch, steps = {"long": (1, 3), "full": (16, 4)}.get(part, (16, 8))
    recipe = recipe_for(
        folder,
        str(model),
        chats_for("lora" if options.rehearse and part == "long" else part, batch * steps),
        batch,
        method=part if part in ("full", "qlora") else "lora",
        train={"precision": "bf16"},
        run={"offload": True} if options.rehearse and part == "full" else {"gpu_memory": CARD},
    )
    timed = examples_of(recipe)[WARM_UP_STEPS * batch :]
    tokens = sum(len(example["input_ids"]) for example in timed)

    def rate(result: Result) -> float:
        return tokens / sum(result.seconds[WARM_UP_STEPS:])

    ours = run_ours(recipe, saving=False)
    if not ours or not ours.plan:
        return
    plan = ours.plan
    work = plan["parameters"] * (6 if part == "full" else 4)  # per token, shared or not
    context = 0 if options.rehearse else CUDA_CONTEXT
    print(
        f"{part:<7}{'launch':<27}{rate(ours):8.0f} tokens/s  {rate(ours) * work / peak_rate:4.0%} "
        f"of peak  {size(ours.peak)}, planned {size(plan['peak_bytes'] - context)}  "
        f"({plan['path']}, {plan['micro_batch_tokens']} tokens a micro-batch, "
        f"{plan['recomputed_layers']} layers recomputed, offload {plan['offload']})",
        flush=True,
    )
    settings = {} if options.alone else TRL_SETTINGS[part]
    if options.rehearse and part == "full":  # the Trainer does not drive DeepSpeed on a CPU
        settings = {"batch 16, recomputed": trl_setting(16, True)}
    # DeepSpeed, given the Trainer's one parameter group, holds the weights twice as it starts.
    budget = 4 * CARD if part == "full" else CARD * USABLE_SHARE_OF_A_CARD - CUDA_CONTEXT
    for name, result in (run_trl(recipe, settings, gpu_memory=budget) if settings else {}).items():
        figures = "did not finish"
        if result:
            figures = f"{rate(result):8.0f} tokens/s  {rate(ours) / rate(result):.2f}x  "
            figures += f"{size(result.peak)}  losses within {loss_gap(ours, result):.0e}"
        print(f"{part:<7}{'TRL, ' + name:<27}{figures}", flush=True)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    default = ["tests", "lora", "full"]
    parser.add_argument("parts", nargs="*", default=default, help=", ".join(PARTS))
    parser.add_argument("--rehearse", action="store_true")
    parser.add_argument("--alone", action="store_true", help="leave TRL out")
    options = parser.parse_args()
    if unknown := set(options.parts) - set(PARTS):
        parser.error(f"unknown part: {', '.join(unknown)}")
    with tempfile.TemporaryDirectory() as scratch:
        model = Path(scratch, "model")
        # In a process of its own, which gives the GPU back.
        code = f"from benchmarks.gpu import make_model as m; m({str(model)!r}, {options.rehearse})"
        failed = 0
        if "tests" in options.parts:
            command = [sys.executable, "-m", "pytest", "-q", "-n", "6", "tests/gpu"]
            command = command[:4] + command[6:] if options.rehearse else command
            failed = subprocess.call(command, env=os.environ | {"LAUNCH_TEST_GPU": "1"})
        made = subprocess.check_output([sys.executable, "-c", code], text=True)
        name, _, peak_rate = made.strip().rpartition(": ")
        print(f"{name}: {float(peak_rate) / 1e12:.1f} TFLOP/s in bf16 products", flush=True)
        for part in options.parts:
            if part != "tests":
                compare(part, model, Path(scratch, part), float(peak_rate), options)
    return failed


if __name__ == "__main__":
    sys.exit(main())
