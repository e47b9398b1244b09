"""Training on a CPU beside TRL: seconds in the loop, peak memory and both losses.

Usage: python -m benchmarks.train ALPACA.json [SCENARIO ...]

Every scenario is made from the rows of the one Alpaca-format file.
"""

import argparse
import json
import tempfile
from pathlib import Path

from benchmarks.compare import Result, loss_gap, recipe_for, run_ours, run_trl
from benchmarks.shapes import SHAPES, write_model
from launcher.report.terminal import size

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
BATCH = 16
TUNED = {
    "per_device_train_batch_size": 1,
    "per_device_eval_batch_size": 1,
    "gradient_checkpointing": False,
    "pad_to_multiple_of": None,
}
OTHER_SETTINGS = {
    "defaults": {},
    "batch 2, padding-free": TUNED | {"per_device_train_batch_size": 2, "padding_free": True},
    "batch 4, padding-free": TUNED | {"per_device_train_batch_size": 4, "padding_free": True},
    "batch 2": TUNED | {"per_device_train_batch_size": 2},
}
SCENARIOS = ("plain", "prefix", "full", "qlora", "chat", "long", "eval", "ranks")


def turns_of(row: dict) -> list[dict]:
    question = f"{row['instruction']}\n{row.get('input', '')}".strip()
    return [{"role": "user", "content": question}, {"role": "assistant", "content": row["output"]}]


def chats_for(scenario: str, rows: list[dict], count: int) -> list[list[dict]]:
    chats = [turns_of(row) for row in rows]
    if scenario == "prefix":  # worked examples from the end of the file, about 500 tokens
        shots = "\n\n".join(turn["content"] for chat in chats[-40:] for turn in chat)
        return [[{"role": "system", "content": shots[:2400]}, *chat] for chat in chats[:count]]
    if scenario == "chat":
        return [sum(chats[4 * n : 4 * n + 4], []) for n in range(count)]  # noqa: RUF017
    if scenario == "long":  # about 4,000 tokens
        texts = ["\n\n".join(row["output"] for row in rows[60 * n :][:60]) for n in range(count)]
        return [
            turns_of({"instruction": text[:9000], "output": text[9000:18500]}) for text in texts
        ]
    return chats[:count]


def compare(scenario: str, arguments: argparse.Namespace, folder: Path) -> None:
    batch = {"chat": 4, "long": 1}.get(scenario, BATCH)
    rows = json.loads(arguments.data.read_text())[arguments.skip :]
    chats = chats_for(scenario, rows, batch * arguments.steps)
    changes = {
        "method": scenario if scenario in ("full", "qlora") else "lora",
        "run": {"processes": 2 if scenario == "ranks" else 1},
        "train": {"precision": arguments.precision},
    }
    recipe = recipe_for(folder, arguments.model, chats, batch, **changes)
    ours = run_ours(recipe, evaluate=scenario == "eval", profile=arguments.profile)
    if not ours or not ours.plan:
        return
    planned = ours.plan["peak_bytes"]
    remark = f"planned {size(planned)}, {planned / ours.peak - 1:+.0%}"
    if "flop" in ours.plan:
        remark += f", {sum(ours.plan['flop']) / sum(ours.seconds) / 1e9:.0f} GFLOP/s"
    show(scenario, "launch", ours, remark)
    settings = {"tuned": TUNED} | {name: OTHER_SETTINGS[name] for name in arguments.also}
    dtype = "bf16" if arguments.precision == "int8" else None
    for name, setting in ({} if arguments.alone else settings).items():
        # A process each, so that each has a peak of its own.
        if result := run_trl(recipe, {name: setting}, dtype, evaluate=scenario == "eval")[name]:
            ratio, gap = sum(result.seconds) / sum(ours.seconds), loss_gap(ours, result)
            show(scenario, f"TRL, {name}", result, f"{ratio:.2f}x, losses within {gap:.0e}")


def show(scenario: str, who: str, result: Result, remark: str) -> None:
    figures = f"{sum(result.seconds):7.1f} s {size(result.peak):>9}  loss {result.losses[-1]:.5f}"
    print(f"{scenario:<7}{who:<27}{figures}  {remark}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("scenarios", nargs="*", default=["plain"], help=", ".join(SCENARIOS))
    parser.add_argument("--model", default=SMOLLM, help=f"also {', '.join(SHAPES)}")
    parser.add_argument("--precision", default="bf16", choices=["bf16", "fp32", "int8"])
    parser.add_argument("--profile", action="store_true", help="list a step's costliest operators")
    parser.add_argument("--steps", type=int, default=3)
    parser.add_argument("--skip", type=int, default=0, help="rows to pass over")
    parser.add_argument("--also", action="append", default=[], choices=list(OTHER_SETTINGS))
    parser.add_argument("--alone", action="store_true", help="leave TRL out")
    arguments = parser.parse_args()
    if unknown := set(arguments.scenarios) - set(SCENARIOS):
        parser.error(f"unknown scenario: {', '.join(unknown)}")
    with tempfile.TemporaryDirectory() as folder:
        if arguments.model in SHAPES:
            write_model(Path(folder, "model"), arguments.model, SMOLLM)
            arguments.model = f"{folder}/model"
        for scenario in arguments.scenarios:
            compare(scenario, arguments, Path(folder, scenario))


if __name__ == "__main__":
    main()
