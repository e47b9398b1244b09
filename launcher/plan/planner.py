"""Choosing the fastest setting that fits: path, precision, micro-batch, recomputation, offload."""

from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace
from itertools import chain, product
from math import ceil
from typing import Any

from launcher.data import Dataset
from launcher.errors import LaunchError
from launcher.model.shape import ModelShape
from launcher.plan.batching import computed_tokens, divide_step, inputs_of
from launcher.plan.deepspeed_file import deepspeed_settings
from launcher.plan.graphs import capacities, most_sequences
from launcher.plan.hardware import Hardware
from launcher.plan.job import Choices, ComputePath, Job, Optimizer
from launcher.plan.memory import (
    checkpoint_bytes,
    device_memory,
    host_memory,
    is_lean,
    trains_in_fp32,
)
from launcher.plan.path import (
    can_use_graphs,
    choose_precision,
    expected_path,
    head_chunk,
    rope_depends_on_length,
    shares_prefixes,
)
from launcher.plan.speed import micro_batch_count, step_time
from launcher.plan.workload import first_steps, measure_workload
from launcher.recipe import Recipe
from launcher.report.terminal import size

# A gain in speed too small to spend memory on. A CPU's caches win as much back on smaller batches.
NOT_WORTH_MEMORY = {"cpu": 0.04, "gpu": 0.01}
SHORT_RUN = 64  # steps


@dataclass(frozen=True)
class Plan:
    job: Job
    choices: Choices

    @property
    def device_memory(self) -> dict[str, int]:
        return device_memory(self.job, self.choices)

    @property
    def host_memory(self) -> dict[str, int]:
        return host_memory(self.job, self.choices)

    @property
    def peak(self) -> int:
        """Bytes per worker on its device."""
        return sum(self.device_memory.values())

    @property
    def checkpoint_bytes(self) -> int:
        return checkpoint_bytes(self.job.recipe, self.job.shape, self.choices.optimizer)

    @property
    def disk_bytes(self) -> int:
        """The checkpoints kept, and the one being written."""
        return self.checkpoint_bytes * (self.job.recipe.checkpoint.keep + 1)

    @property
    def is_lean(self) -> bool:
        return is_lean(self.job, self.choices)

    @property
    def pins_host_memory(self) -> bool:
        """ZeRO-3's offload is faster pinned, which may round its buffers up to twice their size."""
        parts, room = self.host_memory, self.job.hardware.host_memory or 0
        return bool(self.job.hardware.gpus) and sum(parts.values()) + parts["optimizer"] / 2 < room

    def fits(self) -> bool:
        hardware = self.job.hardware
        if hardware.gpus and self.peak > hardware.gpu_memory:
            return False
        host = hardware.host_memory
        return host is None or sum(self.host_memory.values()) <= host

    def to_json(self) -> dict[str, Any]:
        job = self.job
        return {
            "device": job.device,
            "ranks": job.world_size,
            "method": job.recipe.method,
            "parameters": job.shape.parameters,
            "trained_parameters": job.trained,
            "steps": job.workload.steps,
            **asdict(self.choices),
            "precision": "int8" if self.choices.int8 else self.choices.precision,
            "graph_sizes": [each.tokens for each in capacities(job, self.choices)],
            "gradient_accumulation": micro_batch_count(job, self.choices),
            "peak_bytes": self.peak,
            "checkpoint_bytes": self.checkpoint_bytes,
            "disk_bytes": self.disk_bytes,
            "device_memory": self.device_memory,
            "host_memory": self.host_memory,
        }


def make_plan(
    recipe: Recipe,
    shape: ModelShape,
    dataset: Dataset,
    hardware: Hardware,
    world_size: int,
    optimizer: Optimizer | None = None,
) -> Plan:
    """`optimizer` is the one that a resumed run has used so far."""
    if hardware.gpus and hardware.processes > hardware.gpus:
        raise LaunchError(
            f"run.processes: {hardware.processes} workers on a node with {hardware.gpus} GPU(s). "
            "Each worker needs its own. Set run.processes=auto."
        )
    if recipe.method == "qlora" and recipe.run.zero == 3:
        raise LaunchError("run.zero: stage 3 cannot shard 4-bit weights. Set run.zero=2.")
    if recipe.train.optimizer == "adamw_8bit" and recipe.run.zero == 3:
        raise LaunchError("run.zero: stage 3 has no 8-bit optimizer state. Set run.zero=2.")
    deepspeed_settings(recipe)
    workload = measure_workload(recipe, dataset)
    plan = replan(Job(recipe, shape, workload, hardware, world_size, optimizer))
    return _trimmed(plan, dataset) if plan.job.workload.steps <= SHORT_RUN else plan


def _trimmed(plan: Plan, dataset: Dataset) -> Plan:
    """A short run may never fill a micro-batch. Lower the limits to the fullest that it has."""
    job, limits = plan.job, plan.choices.limits
    tokens = keys = 1
    for step in first_steps(job.recipe, dataset, job.workload.steps):
        for group in chain(*divide_step(step, limits, job.world_size, job.fewest_micro_batches)):
            tokens = max(tokens, computed_tokens(group, limits))
            keys = max(keys, sum(len(inputs_of(sequence)) for sequence in group))
    tokens, keys = min(tokens, limits.tokens), min(keys, limits.keys)
    return Plan(job, replace(plan.choices, micro_batch_tokens=tokens, micro_batch_keys=keys))


def replan(job: Job, path: ComputePath | None = None, below: float | None = None) -> Plan:
    """The fastest plan that fits, on a given path or with a peak `below` so many bytes."""
    if plan := _fastest(job, path, below):
        return plan
    raise LaunchError(_refusal(job, path, below))


def _settings(job: Job, path: ComputePath | None) -> Iterator[list[Choices]]:
    """Tiers of settings, each slower or less exact than all before it, without batch sizes."""
    run, layers, precision = job.recipe.run, job.shape.layers, choose_precision(job)
    path = path or expected_path(job)
    if run.recompute == "auto":
        recomputed = list(range(layers + 1))
    else:
        recomputed = [layers if run.recompute == "all" else min(run.recompute, layers)]
    on_gpu = job.device == "gpu"
    offloads = [run.offload] if run.offload != "auto" else [False, True] if on_gpu else [False]
    share, chunk = shares_prefixes(job, path), head_chunk(job)
    int8 = job.recipe.train.precision == "int8"
    for optimizer, offload in product(_optimizers(job), offloads):
        base = Choices(path, precision, run.zero, offload, 0, False, share, 0, 0, chunk, int8)
        base = replace(base, optimizer=optimizer)
        if is_lean(job, base):  # it always shards as stage 2 does
            base = replace(base, zero=2 if job.world_size > 1 else run.zero)
        elif not trains_in_fp32(job.recipe, precision, run.zero):
            base = replace(base, zero=max(run.zero, 1))  # stage 0 sums gradients in 16 bits
        kinds = [base, replace(base, graphs=True)] if can_use_graphs(job, base) else [base]
        yield [replace(kind, recomputed_layers=count) for count in recomputed for kind in kinds]
        if on_gpu and recomputed[-1]:
            yield [replace(base, recomputed_layers=recomputed[-1], offload_activations=True)]


def _optimizers(job: Job) -> list[Optimizer]:
    if job.recipe.train.optimizer != "auto":
        return [job.recipe.train.optimizer]
    if job.recipe.run.zero == 3:
        return ["adamw"]
    return [job.kept_optimizer] if job.kept_optimizer else ["adamw", "adamw_8bit"]


def why_8bit(plan: Plan) -> str:
    """The reason that a plan has 8-bit moments."""
    job = plan.job
    if job.recipe.train.optimizer != "auto":
        return "as the recipe asks"
    if job.kept_optimizer:
        return "as when the run started"
    return f"since exact AdamW needs {_shortfall(replace(job, kept_optimizer='adamw'), None, None)}"


def _fastest(job: Job, path: ComputePath | None = None, below: float | None = None) -> Plan | None:
    sizes = _micro_batch_sizes(job)
    for tier in _settings(job, path):
        plans = (Plan(job, _sized(job, choices, tokens)) for choices in tier for tokens in sizes)
        fitting = [plan for plan in plans if plan.fits() and (not below or plan.peak <= below)]
        if fitting:
            limit = (1 + NOT_WORTH_MEMORY[job.device]) * min(
                step_time(job, plan.choices) for plan in fitting
            )
            return next(plan for plan in fitting if step_time(job, plan.choices) <= limit)
    return None


def _micro_batch_sizes(job: Job) -> list[int]:
    """From one sequence up to a rank's whole share of a large step."""
    if rope_depends_on_length(job):
        return [1]
    work = job.workload
    most = work.tokens * work.spread / job.world_size / job.fewest_micro_batches
    sizes = [work.longest]
    while sizes[-1] < most:
        sizes.append(ceil(sizes[-1] * 1.08))
    return sizes


def _sized(job: Job, choices: Choices, tokens: int) -> Choices:
    work = job.workload
    sharing = work.tokens / (work.tokens - work.shared_tokens) if choices.share_prefixes else 1
    keys = ceil(tokens * sharing * 1.25)
    sequences = most_sequences(job, tokens) if choices.graphs else 0
    return replace(
        choices, micro_batch_tokens=tokens, micro_batch_keys=keys, micro_batch_sequences=sequences
    )


def _shortfall(job: Job, path: ComputePath | None, below: float | None) -> str:
    """What a job needs at the least, and what it has."""
    hardware = job.hardware
    budget = below or hardware.gpu_memory
    leanest = [replace(tier[-1], graphs=False) for tier in _settings(job, path)]
    plans = [Plan(job, _sized(job, each, job.workload.longest)) for each in leanest]
    on_device = [plan for plan in plans if plan.peak <= budget or not (hardware.gpus or below)]
    if not on_device:
        where, key = ("GPU", "run.gpu_memory") if hardware.gpus else ("worker", "run.host_memory")
        return f"{size(plans[-1].peak)} per {where}, and has {size(budget)} ({key})"
    plan = min(on_device, key=lambda plan: sum(plan.host_memory.values()))
    cause = f"{size(sum(plan.host_memory.values()))} of host memory"
    cause += " with the optimizer offloaded" if plan.choices.offload else ""
    return f"{cause}, and has {size(hardware.host_memory or 0)} (run.host_memory)"


def _refusal(job: Job, path: ComputePath | None, below: float | None) -> str:
    cause = _shortfall(job, path, below)
    ways = [f"\n  {change}" for change, other in _nearby(job) if _fastest(other, path, below)]
    advice = "These fit:" + "".join(ways) if ways else "Use a smaller model or a larger machine."
    return f"This recipe does not fit. At its leanest it needs {cause}. {advice}"


def _nearby(job: Job) -> Iterator[tuple[str, Job]]:
    """Jobs one change away from this one, each with the words that make the change."""
    recipe = job.recipe

    def with_method(method: str) -> Job:
        return replace(job, recipe=recipe.model_copy(update={"method": method}))

    if recipe.run.recompute != "auto":
        yield "run.recompute=auto", job.changed("run", recompute="auto")
    if recipe.run.offload != "auto":
        yield "run.offload=auto", job.changed("run", offload="auto")
    int8 = recipe.train.precision == "int8"
    can_shard = not (int8 or recipe.method == "qlora" or recipe.train.optimizer == "adamw_8bit")
    if job.world_size > 1 and recipe.run.zero < 3 and can_shard:
        yield "run.zero=3", job.changed("run", zero=3)
    if recipe.run.zero == 3:
        yield "run.zero=2", job.changed("run", zero=2)
    elif "adamw_8bit" not in _optimizers(job):
        yield "train.optimizer=adamw_8bit", job.changed("train", optimizer="adamw_8bit")
    if choose_precision(job) == "fp32":
        yield "train.precision=bf16", job.changed("train", precision="bf16")
    if recipe.method == "full":
        rank = recipe.lora.rank
        yield f"method=lora (with train_sft.sh: --lora_rank {rank})", with_method("lora")
    can_quantize = recipe.run.zero < 3 and job.shape.quantization != "bnb4"
    if can_quantize and recipe.method == "lora" and not int8 and job.hardware.fast_bf16:
        yield "train.precision=int8", job.changed("train", precision="int8")
    if can_quantize and int8:
        in_4_bits = with_method("qlora").changed("train", precision="auto")
        yield "method=qlora train.precision=auto", in_4_bits
    elif can_quantize and recipe.method != "qlora":
        yield "method=qlora", with_method("qlora")
    for length in (2**power for power in range(20, 7, -1) if 2**power < job.workload.longest):
        shorter = replace(job, workload=replace(job.workload, longest=length))
        if _fastest(shorter):
            yield f"data.max_length={length} (longer examples lose turns or are skipped)", shorter
            break
