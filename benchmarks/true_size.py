"""LLaMA-7B at true size on a CPU: the preflight, and one short bf16 LoRA step. Needs 14 GB of disk.

Usage: python -m benchmarks.true_size LLAMA_7B_HF ALPACA.json

LLAMA_7B_HF is the March 2023 conversion without its weights. Its 33 shards are made at random.
"""

import argparse
import json
import shutil
import subprocess
import tempfile
from collections import defaultdict
from pathlib import Path
from time import perf_counter

import torch

from benchmarks.compare import LAUNCH
from launcher.model.shape import model_shape
from launcher.report.terminal import size

RECIPE = Path(__file__).parents[1] / "recipes/llama7b_sft.yaml"


def fill_with_weights(folder: Path) -> None:
    config = json.loads((folder / "config.json").read_bytes()) | {"pad_token_id": None}
    shapes = model_shape(config).tensors
    index = json.loads((folder / "pytorch_model.bin.index.json").read_bytes())
    shards = defaultdict(list)
    for name, shard in index["weight_map"].items():
        shards[shard].append(name)
    noise = (0.02 * torch.randn(2**28)).half()

    def weight(name: str) -> torch.Tensor:
        shape = torch.Size(shapes.get(name, (64,)))  # the rotary frequencies are stored too
        if len(shape) == 1:
            return torch.ones(shape).half()
        return noise[int(torch.randint(2**26, ())) :][: shape.numel()].view(shape).clone()

    for shard, names in shards.items():
        torch.save({name: weight(name) for name in names}, folder / shard)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("data", type=Path)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        model, run = Path(scratch, "model"), Path(scratch, "run")
        shutil.copytree(arguments.model, model, copy_function=shutil.copyfile)
        model.chmod(0o755)
        fill_with_weights(model)
        started = perf_counter()
        subprocess.run([*LAUNCH, "check", model], check=False, capture_output=True)
        checked = perf_counter()
        settings = [f"model={model}", f"data.path={arguments.data}", f"output={run}"]
        settings += ["train.precision=bf16", "train.max_steps=1", "train.global_batch_size=2"]
        subprocess.run([*LAUNCH, RECIPE, *settings, "data.max_length=256"], check=True)
        step = json.loads((run / "metrics.jsonl").read_text())
        planned = json.loads((run / "plan.json").read_text())["peak_bytes"]
        print(
            f"check {checked - started:.1f} s, run {perf_counter() - checked:.0f} s, a step of "
            f"{step['tokens']} tokens {step['seconds']:.0f} s, peak {size(step['peak_memory'])}, "
            f"planned {size(planned)}"
        )


if __name__ == "__main__":
    main()
