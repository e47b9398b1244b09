"""How long `launch check` takes, against importing transformers' Trainer, and in how much memory.

python -m benchmarks.preflight [--tokenizer FOLDER] [--repeats N] [MODEL ...]

FOLDER is the March 2023 LLaMA-7B conversion; its weights are not needed. Each MODEL is one more
folder to check.
"""

import argparse
import json
import math
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

DEFAULT_TOKENIZER = Path(__file__).parents[2] / "shared/preflight/real/llama-7b-hf"
TINY = {
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
}
TABLES = ("model.embed_tokens.weight", "lm_head.weight")


def llama_shapes(config: dict) -> dict[str, tuple[int, ...]]:
    hidden, inner = config["hidden_size"], config["intermediate_size"]
    layer = {f"self_attn.{part}_proj": (hidden, hidden) for part in "qkvo"}
    layer |= {"mlp.gate_proj": (inner, hidden), "mlp.up_proj": (inner, hidden)}
    layer |= {"mlp.down_proj": (hidden, inner)}
    layer |= {"input_layernorm": (hidden,), "post_attention_layernorm": (hidden,)}
    shapes = dict.fromkeys(TABLES, (config["vocab_size"], hidden)) | {
        "model.norm.weight": (hidden,)
    }
    for number in range(config["num_hidden_layers"]):
        shapes |= {f"model.layers.{number}.{part}.weight": shape for part, shape in layer.items()}
    return shapes


def make_folder(tokenizer: Path, folder: Path, dimensions: dict) -> int:
    """Write fp16 weights as a sparse file, with real values in the tables. Returns its size."""
    folder.mkdir()
    for path in tokenizer.iterdir():
        if path.is_file() and "model." not in path.name.removeprefix("tokenizer"):
            shutil.copyfile(path, folder / path.name)
    config = json.loads((folder / "config.json").read_bytes()) | dimensions
    (folder / "config.json").write_text(json.dumps(config))
    header, size = {}, 0
    for name, shape in llama_shapes(config).items():
        offsets = [size, size := size + 2 * math.prod(shape)]
        header[name] = {"dtype": "F16", "shape": shape, "data_offsets": offsets}
    encoded, rng = json.dumps(header).encode(), np.random.default_rng(0)
    with (folder / "model.safetensors").open("wb") as file:
        file.write(len(encoded).to_bytes(8, "little") + encoded)
        for _ in range(len(TABLES) * config["vocab_size"]):
            file.write((0.02 * rng.standard_normal(config["hidden_size"])).astype("<f2").tobytes())
        file.truncate(8 + len(encoded) + size)
    return size


def measure(arguments: list[str]) -> tuple[float, float]:
    """Seconds, and peak memory in MB."""
    start = time.perf_counter()
    process = subprocess.Popen([sys.executable, *arguments], stdout=subprocess.DEVNULL)
    _, result, usage = os.wait4(process.pid, 0)
    process.returncode = os.waitstatus_to_exitcode(result)
    if process.returncode not in (0, 1):  # healthy or repairable
        sys.exit(f"{' '.join(arguments)} exited with {process.returncode}")
    return time.perf_counter() - start, usage.ru_maxrss * 1024 / 1e6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokenizer", type=Path, default=DEFAULT_TOKENIZER)
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("models", nargs="*", type=Path, metavar="MODEL")
    options = parser.parse_args()
    if not (options.tokenizer / "config.json").exists():
        parser.error(f"{options.tokenizer} has no config.json; name a LLaMA folder in --tokenizer")
    with tempfile.TemporaryDirectory() as scratch:
        jobs = {"from transformers import Trainer": ["-c", "from transformers import Trainer"]}
        check = ["-m", "launcher", "check", "--json"]
        for name, dimensions in (("tiny", TINY), ("full", {})):
            size = make_folder(options.tokenizer, folder := Path(scratch, name), dimensions)
            jobs[f"launch check, {size / 1e6:,.0f} MB of weights"] = [*check, str(folder)]
        jobs |= {f"launch check, {path.name}": [*check, str(path)] for path in options.models}
        # Taken in turns, after a round that warms the file cache.
        rounds = [[measure(job) for job in jobs.values()] for _ in range(options.repeats + 1)][1:]
    seconds = [statistics.median(run[0] for run in runs) for runs in zip(*rounds, strict=True)]
    memory = [max(run[1] for run in runs) for runs in zip(*rounds, strict=True)]
    print("| Command | Median seconds | Share of the import | Peak MB |\n|---|---|---|---|")
    for name, taken, peak in zip(jobs, seconds, memory, strict=True):
        print(f"| {name} | {taken:.2f} | {taken / seconds[0]:.2f} | {peak:.0f} |")
    print(f"\nAt LLaMA-7B's size, launch check takes {seconds[2] / seconds[0]:.2f} of the import.")


if __name__ == "__main__":
    main()
