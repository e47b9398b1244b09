"""Seconds from the command to its first step on a tiny model, beside `trl sft`.

Usage: python -m benchmarks.startup
"""

import os
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import median
from time import perf_counter

from tests.tiny import tiny_data, tiny_model

REPEATS = 5
COMMANDS = {
    "launch": f"launch {os.devnull} model=model data.path=data train.max_steps=1 output=OUT",
    "trl sft": "trl sft --model_name_or_path model --dataset_name data --max_steps 1 --use_peft "
    "--output_dir OUT --logging_steps 1 --use_cpu --bf16 false --report_to none",
}


def seconds_to_a_loss(command: str, folder: str) -> float:
    program, *arguments = command.replace("OUT", tempfile.mkdtemp(dir=folder)).split()
    started = perf_counter()
    with subprocess.Popen(
        [Path(sys.executable).with_name(program), *arguments],
        cwd=folder,
        env=os.environ | {"PYTHONUNBUFFERED": "1", "HF_HUB_OFFLINE": "1"},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    ) as process:
        lines = [(perf_counter() - started, line) for line in process.stdout]
    if process.returncode:
        sys.exit("".join(line for _, line in lines))
    return next(seconds for seconds, line in lines if "{'loss'" in line or " loss " in line)


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        tiny_model(Path(folder, "model"))
        Path(folder, "data").mkdir()
        tiny_data(Path(folder, "data/train.jsonl"), rows=100)
        # Taken in turns, after a round that warms the caches.
        rounds = [
            [seconds_to_a_loss(command, folder) for command in COMMANDS.values()]
            for _ in range(REPEATS + 1)
        ]
    for name, seconds in zip(COMMANDS, zip(*rounds[1:], strict=True), strict=True):
        print(f"{name:<8}{median(seconds):6.2f} s")


if __name__ == "__main__":
    main()
