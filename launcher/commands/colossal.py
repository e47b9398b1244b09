"""What `train_sft.sh` runs: the flags of ColossalChat's `train_sft.py`, turned into a recipe."""

import argparse
import json
import os
from pathlib import Path
from typing import Any

import typer

from launcher.commands.run import plan, run

STRATEGIES: dict[str, dict[str, Any]] = {
    "naive": {"run.zero": 0, "run.processes": 1},
    "ddp": {"run.zero": 0},
    "colossalai_zero2": {"run.zero": 2},
    "colossalai_zero2_cpu": {"run.zero": 2, "run.offload": True},
    "colossalai_gemini": {"run.zero": 3},
}
NO_RECIPE = Path(os.devnull)


def train_sft(context: typer.Context) -> None:
    flags = parser().parse_intermixed_args(context.args)
    if flags.plan:
        plan(NO_RECIPE, overrides_of(flags), flags.json)
    else:
        run(NO_RECIPE, overrides_of(flags), flags.overwrite)


def parser() -> argparse.ArgumentParser:
    flags = argparse.ArgumentParser(
        "train_sft.sh",
        description="Fine-tune with ColossalChat's flags, or with a recipe: train_sft.sh RECIPE.",
    )
    add = flags.add_argument
    add("--pretrain", required=True, help="a model folder or a Hub id")
    add("--dataset", required=True, help="a data file, folder, glob or Hub id")
    add("--model", help="not needed: the architecture is read from the model")
    add("--strategy", choices=STRATEGIES, default="colossalai_zero2")
    add("--save_path", default="output", help="the run folder; the result is in its final/")
    add("--batch_size", type=positive, default=4, help="per rank and micro-batch (4)")
    add("--accumulation_steps", "--accimulation_steps", type=positive, default=8, help="(8)")
    add("--lr", type=float, default=5e-6, help="(5e-6)")
    add("--max_epochs", type=float, default=3, help="(3)")
    add("--max_datasets_size", type=positive, help="use only the first N rows")
    add("--max_len", type=positive, help="the most tokens in an example (the model's context)")
    add("--lora_rank", type=int, default=0, help="0, the default, trains every weight")
    add("--log_interval", type=positive, default=100, help="steps between lines in a log (100)")
    add("--grad_checkpoint", action="store_true", help="recompute every layer")
    add("--need_optim_ckpt", nargs="?", help="not needed: checkpoints always hold the optimizer")
    add("--overwrite", action="store_true", help="discard the run in --save_path and start again")
    add("--plan", action="store_true", help="show the plan and start nothing")
    add("--json", action="store_true", help="with --plan, print JSON")
    add("overrides", nargs="*", metavar="key=value", help="any recipe setting")
    return flags


def positive(text: str) -> int:
    if not text.isdecimal() or not int(text):
        raise argparse.ArgumentTypeError(f"should be a whole number above 0, not {text!r}")
    return int(text)


def overrides_of(flags: argparse.Namespace) -> list[str]:
    from launcher.dispatch.placement import world_size
    from launcher.recipe import load_recipe

    settings = {
        "model": flags.pretrain,
        "output": flags.save_path,
        "method": "lora" if flags.lora_rank else "full",
        "lora.rank": flags.lora_rank or None,
        "data.path": flags.dataset,
        "data.limit": flags.max_datasets_size,
        "data.max_length": flags.max_len,
        "train.epochs": flags.max_epochs,
        "train.learning_rate": flags.lr,
        "train.gradient_accumulation": flags.accumulation_steps,
        "run.recompute": "all" if flags.grad_checkpoint else None,
        "report.every": flags.log_interval,
        **STRATEGIES[flags.strategy],
    }
    own = [
        f"{key}={json.dumps(value, ensure_ascii=False)}"
        for key, value in settings.items()
        if value is not None
    ]
    recipe = load_recipe(NO_RECIPE, [*own, *flags.overrides])
    batch = flags.batch_size * flags.accumulation_steps * world_size(recipe)
    return [*own, f"train.global_batch_size={batch}", *flags.overrides]
