"""A full fine-tune with the lean optimizer: its speed, memory, checkpoints and quality.

Usage: python -m benchmarks.offload [PART ...] [--data ALPACA.json]

card     LLaMA-7B's shape within 24 GB of GPU and 58 GB of host memory. Needs 14 GB of disk.
         Without a GPU it rehearses on a small shape.
bytes    Peak memory and checkpoint size per parameter, between two sizes of model.
large    A whole run of 1.5B parameters. Needs 18 GB of memory and 28 GB of disk.
quality  100 steps on SmolLM2-135M against exact AdamW in fp32. Needs --data.
"""

import argparse
import json
import os
import random
import tempfile
from pathlib import Path
from time import perf_counter
from unittest.mock import patch

import torch
import torch.distributed as dist

from benchmarks.compare import recipe_for, run_ours
from benchmarks.turns import take_turn
from launcher.data import open_data
from launcher.model.shape import model_shape
from launcher.model.weights import open_tensors
from launcher.model.writer import write_shards
from launcher.plan.display import show_plan
from launcher.plan.hardware import detect_hardware, peak_host_memory, worker_environment
from launcher.plan.memory import CUDA_CONTEXT
from launcher.report.terminal import size
from launcher.run.checkpoints import checkpoint_path
from launcher.run.folder import RunFolder
from launcher.train.engine.compact import master_of
from launcher.train.engine.ranks import join_ranks
from launcher.train.setup import start_engine
from launcher.train.step import Stepper, peak_memory
from tests.tiny import sentence, tiny_model
from tests.train.harness import planned

LEAN = {"precision": "bf16", "optimizer": "adamw_8bit"}


def random_model(folder: Path, layers: int, hidden: int, vocabulary: int) -> str:
    """A LLaMA of that size in bf16. Its matrices are windows on one block of noise."""
    path = tiny_model(folder) / "config.json"
    heads = hidden // 128
    config = json.loads(path.read_bytes()) | {
        "num_hidden_layers": layers,
        "hidden_size": hidden,
        "intermediate_size": hidden * 43 // 16,
        "num_attention_heads": heads,
        "num_key_value_heads": heads,
        "head_dim": 128,
        "vocab_size": vocabulary,
        "max_position_embeddings": 2048,
    }
    path.write_text(json.dumps(config))
    (folder / "model.safetensors").unlink()
    shapes = {name: torch.Size(shape) for name, shape in model_shape(config).tensors.items()}
    largest, rng = max(shape.numel() for shape in shapes.values()), random.Random(0)
    noise = (0.02 * torch.randn(2**20 + 7)).bfloat16().repeat(2 + largest // 2**20)

    def weight(shape: torch.Size) -> torch.Tensor:
        window = noise[rng.randrange(2**20) :][: shape.numel()].view(shape)
        return window if len(shape) > 1 else torch.ones_like(window)

    write_shards(((name, weight(shape)) for name, shape in shapes.items()), folder)
    return str(folder)


def random_chats(count: int, words: int) -> list[list[dict]]:
    rng = random.Random(0)
    lengths = {"user": (words // 8, words // 4), "assistant": (words // 4, words * 3 // 2)}
    return [
        [{"role": role, "content": sentence(rng, *span)} for role, span in lengths.items()]
        for _ in range(count)
    ]


@patch.dict(os.environ)
def card(folder: Path, options: argparse.Namespace) -> None:
    """It trains in this process and saves nothing, so that it can time the update alone."""
    started, on_gpu = perf_counter(), torch.cuda.device_count() > 0
    shape, batch = ((32, 4096, 32000), 128) if on_gpu else ((2, 256, 1024), 4)
    budget = {"gpu_memory": "24GB", "host_memory": "58GB"} if on_gpu else {}
    recipe = recipe_for(
        folder,
        random_model(folder / "model", *shape),
        random_chats(batch * options.steps, 170),
        batch,
        method="full",
        train={"precision": "bf16"} if on_gpu else LEAN,
        run=budget | {"offload": True, "processes": 1, "link_weights": True},
    )
    take_turn(alone=True)
    os.environ.update(worker_environment(detect_hardware(recipe)))
    os.environ.update(RANK="0", LOCAL_RANK="0", WORLD_SIZE="1", GLOO_SOCKET_IFNAME="lo")
    run, plan = planned(recipe)
    show_plan(plan)
    print(f"prepared after {perf_counter() - started:.0f} s", flush=True)
    backend = "nccl" if on_gpu else "gloo"
    dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
    ranks, dataset = join_ranks(on_gpu), open_data(run.data)
    engine, plan = start_engine(run, plan, dataset, ranks, print)
    print(f"engine ready after {perf_counter() - started:.0f} s", flush=True)
    update, update_seconds = engine.update, []

    def timed_update(*arguments: float) -> float:
        before = perf_counter()
        norm = update(*arguments)
        if on_gpu:
            torch.cuda.synchronize()
        update_seconds.append(perf_counter() - before)
        return norm

    engine.update = timed_update
    stepper = Stepper(engine, plan, ranks, dataset.train)
    for step in range(1, options.steps + 1):
        metrics, _ = stepper.train(step)
        print(
            f"step {step}: loss {metrics.loss:.3f}, {metrics.tokens:,} tokens in "
            f"{metrics.seconds:.2f} s, {metrics.tokens / metrics.seconds:,.0f} tokens/s, the "
            f"update {update_seconds[-1]:.2f} s ({update_seconds[-1] / metrics.seconds:.0%})",
            flush=True,
        )
    print(
        f"{plan.choices.optimizer}, {plan.choices.micro_batch_tokens:,} tokens a micro-batch, "
        f"{plan.choices.recomputed_layers} layers recomputed; "
        f"device peak {size(peak_memory(ranks.device))}, "
        f"planned {size(plan.peak - on_gpu * CUDA_CONTEXT)}; "
        f"host peak {size(peak_host_memory())}, planned {size(sum(plan.host_memory.values()))}"
    )


def whole_run(folder: Path, layers: int, hidden: int, vocabulary: int) -> list[int]:
    """Parameters, and the bytes of the peak and a checkpoint. Step 2's peak includes a save."""
    recipe = recipe_for(
        folder,
        random_model(folder / "model", layers, hidden, vocabulary),
        random_chats(4, 40),
        2,
        method="full",
        train=LEAN | {"gradient_accumulation": 2},
        checkpoint={"every": 1, "keep": 1},
        run={"offload": True},
    )
    if not (result := run_ours(recipe)) or not result.plan:
        raise SystemExit(1)
    files = checkpoint_path(RunFolder(recipe.output), 2).rglob("*")
    saved, planned_peak = sum(path.stat().st_size for path in files), result.plan["peak_bytes"]
    print(
        f"{result.plan['parameters']:,} parameters: peak {size(result.peak)}, planned "
        f"{size(planned_peak)} ({planned_peak / result.peak - 1:+.0%}), checkpoint {size(saved)}, "
        f"{result.seconds[-1]:.1f} s a step",
        flush=True,
    )
    return [result.plan["parameters"], result.peak, saved]


def bytes_per_parameter(folder: Path, options: argparse.Namespace) -> None:
    small, large = (whole_run(folder / str(n), n, 1024, 4096) for n in options.layers)
    parameters, peak, saved = (b - a for a, b in zip(small, large, strict=True))
    print(f"bytes a parameter: peak {peak / parameters:.2f}, checkpoint {saved / parameters:.2f}")


def quality(folder: Path, options: argparse.Namespace) -> None:
    rows = json.loads(options.data.read_bytes())
    chats = [
        [
            {"role": "user", "content": f"{row['instruction']}\n\n{row['input']}".strip()},
            {"role": "assistant", "content": row["output"]},
        ]
        for row in rows
    ]
    steps, batch = options.quality_steps, 2
    trained, held_out = chats[: steps * batch], chats[-64:]
    for name, train in {"exact": {"precision": "fp32", "optimizer": "adamw"}, "lean": LEAN}.items():
        settings = {"method": "full", "run": {"offload": name == "lean"}}
        settings["train"] = train | {"learning_rate": 2e-5, "max_steps": steps}
        recipe = recipe_for(folder / name, options.model, trained, batch, **settings)
        run = RunFolder(recipe.output)
        judged = {"train": {"precision": "fp32"}}  # with new adapters, which change nothing
        judge = recipe_for(folder / f"{name}-judged", str(run.final), held_out, batch, **judged)
        if not run_ours(recipe) or not (result := run_ours(judge, evaluate=True)):
            raise SystemExit(1)
        moved = distance_moved(run.base, checkpoint_path(run, steps))
        print(f"{name}: held-out loss {result.losses[0]:.5f}, weights moved by {moved:.5f}")


def distance_moved(base: Path, checkpoint: Path) -> float:
    """Of the master weights, in the L2 norm."""
    start, squares = open_tensors(base), 0.0
    files = (checkpoint / "state").glob("*.safetensors")
    state = {name: x for path in files for name, x in open_tensors(path.parent, path.name).items()}
    for name, stored in open_tensors(checkpoint).items():
        weights = stored.load()
        if remainder := state.get(f"remainder/{name}"):
            weights = master_of(weights, remainder.load())
        squares += float((weights - start[name].load().float()).double().square().sum())
    return squares**0.5


PARTS = {
    "card": card,
    "bytes": bytes_per_parameter,
    "large": lambda folder, _: whole_run(folder, 28, 2048, 32000),
    "quality": quality,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=["card"], help=", ".join(PARTS))
    parser.add_argument("--steps", type=int, default=3, help="for card")
    parser.add_argument("--layers", type=int, nargs=2, default=[4, 24], help="for bytes")
    parser.add_argument("--data", type=Path, help="for quality: Alpaca-style JSON")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--quality-steps", type=int, default=100)
    options = parser.parse_args()
    if set(options.parts) - set(PARTS) or ("quality" in options.parts and not options.data):
        parser.error(f"the parts are {', '.join(PARTS)}, and quality needs --data")
    for part in options.parts:
        with tempfile.TemporaryDirectory() as scratch:
            PARTS[part](Path(scratch), options)


if __name__ == "__main__":
    main()
