"""From a plan to an engine that is ready for its next step."""

import atexit
import ctypes
import gc
from pathlib import Path

import torch

from launcher.data import Dataset
from launcher.errors import LaunchError
from launcher.plan.memory import CUDA_CONTEXT
from launcher.plan.planner import Plan
from launcher.run.folder import RunFolder
from launcher.train.engine.base import Engine
from launcher.train.engine.checkpoint import holds_master_weights, load_optimizer
from launcher.train.engine.lean import LeanEngine
from launcher.train.engine.ranks import Ranks, supports_fp16
from launcher.train.engine.zero import ZeroEngine
from launcher.train.loading import load_objective
from launcher.train.self_check import Note, settle_path
from launcher.train.trials import capture_graphs, heaviest_group, needs_trial, settle_memory


def check_device(plan: Plan) -> None:
    if plan.job.device == "gpu" and not torch.cuda.is_available():
        raise LaunchError(
            f"This machine has a GPU, but torch {torch.__version__} cannot use it. Install a CUDA "
            "build of torch that suits the driver, or set CUDA_VISIBLE_DEVICES= to use the CPU."
        )
    if plan.job.device == "cpu" and torch.cuda.is_available():
        raise LaunchError(
            "torch sees a GPU that `nvidia-smi` does not list, so its memory cannot be planned. "
            "Put NVIDIA's `nvidia-smi` on PATH, or set CUDA_VISIBLE_DEVICES= to use the CPU."
        )
    if plan.choices.precision == "fp16" and not supports_fp16():
        raise LaunchError("train.precision: this device cannot train in fp16. Set it to `auto`.")


def start_engine(
    run: RunFolder,
    plan: Plan,
    dataset: Dataset,
    ranks: Ranks,
    note: Note,
    checkpoint: Path | None = None,
) -> tuple[Engine, Plan]:
    """The engine, and the plan as the trials left it."""
    if plan.job.device == "gpu" and plan.job.recipe.run.gpu_memory != "auto":
        total = torch.cuda.get_device_properties(ranks.device).total_memory
        budget = plan.job.hardware.gpu_memory - CUDA_CONTEXT
        torch.cuda.set_per_process_memory_fraction(min(1.0, budget / total), ranks.device)
    weights = run.base
    if checkpoint and plan.job.recipe.method == "full" and not holds_master_weights(checkpoint):
        weights = checkpoint
    objective = load_objective(weights, plan, ranks.device)
    sample, planned = dataset.train.sequences(0)[0], plan.choices
    if plan.choices.zero < 3:
        plan = settle_path(objective, plan, sample, ranks, note)
        plan = settle_memory(objective, plan, ranks, note)
        if plan.choices.optimizer != planned.optimizer:
            note(
                "Training with 8-bit moments (adamw_8bit), since exact AdamW did not fit in the "
                "trial. Set train.optimizer=adamw to rule that out."
            )
        plan = capture_graphs(objective, plan, ranks.device, note)
        _release_free_memory()
        engine: Engine = (LeanEngine if plan.is_lean else ZeroEngine)(objective, plan, ranks)
    else:  # sharded weights work through the engine only, and it cannot recover from a failure
        engine = ZeroEngine(objective, plan, ranks)
        plan = settle_path(objective, plan, sample, ranks, note)
        if ranks.any(needs_trial(plan)):
            heaviest = objective.micro_batch(heaviest_group(plan), ranks.device)
            engine.accumulate(heaviest, weight=0.0, is_last=False)
    if checkpoint:
        load_optimizer(engine, checkpoint)
    gc.freeze()  # else each full collection walks all that the libraries made, in mid-step
    atexit.register(gc.unfreeze)  # or Triton reports a leak in programs other than the CLI
    return engine, plan


def _release_free_memory() -> None:
    """NCCL and the optimizer's state cannot use what the trials left in the allocators' caches."""
    torch.cuda.empty_cache()
    ctypes.CDLL(None).malloc_trim(0)
