"""How soon the commands around a run answer, and how soon an oversized recipe is refused.

python -m benchmarks.commands
"""

import subprocess
import tempfile
import time
from pathlib import Path
from statistics import median
from uuid import uuid4

from tests.pipeline.driver import LAUNCH, Launch
from tests.tiny import tiny_data, tiny_model

REPEATS = 5
RECIPE = "model: model\noutput: run\ndata: {path: data.jsonl, eval: 0.2}\n"
FILES = {
    "recipe.yaml": RECIPE,
    "mistake.yaml": RECIPE + "train: {learning_rte: 2e-5}\n",
    "large.yaml": "#" * 10**7,
    "deep.yaml": "a: " + "[" * 10**6,
    "aliases.yaml": "a0: &a0 [x]\n"
    + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n},' * 9}]\n" for n in range(12)),
    "axolotl.yaml": "base_model: org/model\ndatasets: [{path: org/data}]\n",
}
COMMANDS = {
    "--help": 0,
    "mistake.yaml": 2,
    "large.yaml": 2,
    "deep.yaml": 2,
    "aliases.yaml": 2,
    "init --out starter.yaml": 0,
    "init --from axolotl.yaml --out converted.yaml": 0,
    "plan recipe.yaml output=other": 0,
    "plan recipe.yaml model=run output=other": 0,
    "preview recipe.yaml": 0,
    "check model": 0,
    "status run": 0,
    "recipe.yaml": 0,  # a finished run
    "recipe.yaml train.epochs=EPOCHS": 0,  # one more each time
    "eval run": 0,
    "generate run --data data.jsonl --max-tokens 16 --out OUT.jsonl": 0,
    "export run --format adapter --out OUT": 0,
    "export run/best --format merged --out OUT": 0,
}


def seconds(folder: Path, command: str, status: int, repeat: int) -> float:
    command = command.replace("EPOCHS", str(2 + repeat)).replace("OUT", f"out-{uuid4().hex}")
    started = time.perf_counter()
    result = subprocess.run([*LAUNCH, *command.split()], cwd=folder, capture_output=True)
    assert result.returncode == status, result.stderr.decode()
    return time.perf_counter() - started


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        tiny_model(folder / "model")
        tiny_data(folder / "data.jsonl")
        for name, text in FILES.items():
            (folder / name).write_text(text)
        Launch(folder, "recipe.yaml").ends_with(0)
        for command, status in COMMANDS.items():
            typical = median(seconds(folder, command, status, n) for n in range(REPEATS))
            print(f"launch {command:<66}{typical:5.2f} s")


if __name__ == "__main__":
    main()
