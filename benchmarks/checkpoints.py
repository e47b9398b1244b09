"""The time of a LoRA and a full checkpoint, and its share of a run at the default interval.

python -m benchmarks.checkpoints [--model FOLDER_OR_HUB_ID]
"""

import argparse
import json
import os
import tempfile
import time
from pathlib import Path
from statistics import median

from launcher.train.saving import INTERVAL_PER_SAVE, SHORTEST_INTERVAL
from tests.pipeline.driver import Launch
from tests.tiny import tiny_data

SAVES = 3


def measure(folder: Path, model: str, method: str) -> tuple[float, int]:
    """Seconds from a draft's first appearance until the next step starts, and its bytes."""
    run, seconds = folder / method, []
    settings = [f"model={model}", f"method={method}", f"output={run}", "data.path=data.jsonl"]
    settings += [f"train.max_steps={SAVES + 1}", "train.global_batch_size=1"]
    settings += ["checkpoint.every=1", "checkpoint.keep=1"]
    with Launch(folder, os.devnull, *settings, HF_HUB_OFFLINE="0") as launch:
        for step in range(1, SAVES + 1):
            launch.until((run / f"checkpoints/.step-{step}.partial").exists, pause=0.001)
            started = time.monotonic()
            launch.until_step(run, step + 1)
            row = json.loads((run / "metrics.jsonl").read_text().splitlines()[step])
            seconds.append(time.monotonic() - started - row["seconds"])
        launch.ends_with(0)
    files = [path for path in (run / "checkpoints").rglob("*") if path.is_file()]
    return median(seconds), sum(path.stat().st_size for path in files)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    model = parser.parse_args().model
    model = str(Path(model).resolve()) if Path(model).exists() else model
    print("method        MB  seconds  interval  share of the run")
    with tempfile.TemporaryDirectory() as scratch:
        tiny_data(Path(scratch, "data.jsonl"))
        for method in ("lora", "full"):
            seconds, size = measure(Path(scratch), model, method)
            interval = max(SHORTEST_INTERVAL, INTERVAL_PER_SAVE * seconds)
            share = seconds / (interval + seconds)
            print(
                f"{method:<6}  {size / 1e6:8,.0f}  {seconds:7.2f}  {interval:6.0f} s  {share:16.2%}"
            )


if __name__ == "__main__":
    main()
