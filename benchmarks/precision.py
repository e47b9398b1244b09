"""What int8 and QLoRA cost: each adapter's held-out loss, in fp32 on the original model.

Usage: python -m benchmarks.precision DATA [DATA ...]

Stock transformers and PEFT are the judge. Each file is read as a recipe's `data.path` is.
"""

import argparse
import tempfile
from pathlib import Path

import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM

from benchmarks.compare import examples_of, run_ours
from benchmarks.train import SMOLLM
from launcher.recipe import Recipe

WAYS = {"bf16": ("lora", "bf16"), "int8": ("lora", "int8"), "QLoRA": ("qlora", "bf16")}
HELD_OUT = 64


@torch.no_grad()
def held_out_loss(model, examples: list[dict]) -> float:
    total = targets = 0
    for example in examples:
        ids, labels = (torch.tensor([example[key]]) for key in ("input_ids", "labels"))
        count = int((labels[0, 1:] != -100).sum())
        total += float(model(input_ids=ids, labels=labels).loss) * count
        targets += count
    return total / targets


def compare(data: Path, folder: Path, options: argparse.Namespace) -> None:
    def recipe(name: str, **settings) -> Recipe:
        (folder / name).mkdir(parents=True)
        rows = {"path": str(data.absolute()), "shuffle": False, "max_length": options.max_length}
        return Recipe(model=options.model, output=folder / name / "run", data=rows, **settings)

    examples = examples_of(recipe("rows"))
    assert len(examples) >= options.steps * options.batch + HELD_OUT, "too few rows"
    examples = examples[-HELD_OUT:]
    model = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32)
    print(f"{data.name}: before training {held_out_loss(model, examples):.5f}", flush=True)
    losses = {}
    for name, (method, precision) in WAYS.items():
        train = {"max_steps": options.steps, "global_batch_size": options.batch}
        run = recipe(name, method=method, train=train | {"precision": precision})
        if run_ours(run):
            adapted = PeftModel.from_pretrained(model, run.output / "final")
            losses[name] = held_out_loss(adapted, examples)
            model = adapted.unload()
            gap = losses[name] / losses["bf16"] - 1
            print(f"{data.name}: {name} {losses[name]:.5f} ({gap:+.2%})", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, nargs="+")
    parser.add_argument("--model", default=SMOLLM)
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--batch", type=int, default=2)
    parser.add_argument("--max-length", type=int, default=192)
    options = parser.parse_args()
    for data in options.data:
        with tempfile.TemporaryDirectory() as folder:
            compare(data, Path(folder), options)


if __name__ == "__main__":
    main()
