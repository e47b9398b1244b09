"""The memory model: how many bytes each part of a job takes under a set of choices."""

from dataclasses import dataclass
from functools import cached_property
from math import prod
from typing import Literal

from launcher.plan.hardware import Hardware
from launcher.plan.shape import ModelShape
from launcher.plan.split import Limits
from launcher.plan.workload import Workload
from launcher.recipe import Recipe

MIB = 2**20
Path = Literal["fused", "packed", "general"]
Precision = Literal["bf16", "fp16", "fp32"]

# Elements. DeepSpeed copies a whole parameter group at a time, so groups are kept small.
GROUP_SIZE = 2**27
BUCKET_SIZE = 2**25
STAGE_3_LIVE_SIZE = 2**28
NF4_BYTES = 0.516  # four bits, and a doubly quantised scale per 64 weights
CUDA_CONTEXT = 1024 * MIB  # kernels, cuBLAS and NCCL
WORKER_PROCESS = {"cpu": 560 * MIB, "gpu": 5120 * MIB}
IDLE_CUDA_LIBRARIES = 300 * MIB
# What the allocator wastes, as shares of the activations that are kept and of those that pass.
ALLOCATOR_SLACK = {"cpu": (0.10, 1.0), "gpu": (0.05, 0.3)}


@dataclass(frozen=True)
class Choices:
    path: Path
    precision: Precision
    zero: int
    offload: bool
    recomputed_layers: int
    offload_activations: bool
    share_prefixes: bool
    micro_batch_tokens: int
    micro_batch_keys: int
    head_chunk: int  # target tokens whose logits exist at once

    @property
    def limits(self) -> Limits:
        padded = self.path == "general"
        return Limits(self.micro_batch_tokens, self.micro_batch_keys, self.share_prefixes, padded)


@dataclass(frozen=True)
class Job:
    """All that a plan is made from."""

    recipe: Recipe
    shape: ModelShape
    workload: Workload
    hardware: Hardware
    world_size: int

    @property
    def device(self) -> str:
        return "gpu" if self.hardware.gpus else "cpu"

    @property
    def fewest_micro_batches(self) -> int:
        stated = self.recipe.train.gradient_accumulation
        return 1 if stated == "auto" else stated

    @cached_property
    def parameters(self) -> int:
        return self.shape.parameters

    @cached_property
    def largest_tensor(self) -> int:
        return self.shape.largest_tensor

    @cached_property
    def trained(self) -> int:
        return trained_parameters(self.recipe, self.shape)

    @cached_property
    def quantised(self) -> int:
        return sum(map(prod, self.shape.linears.values())) if self.recipe.method == "qlora" else 0


def trained_parameters(recipe: Recipe, shape: ModelShape) -> int:
    if recipe.method == "full":
        return shape.parameters
    targets = recipe.lora.targets
    return recipe.lora.rank * sum(
        sum(size)
        for name, size in shape.linears.items()
        if targets == "all-linear" or any(f".{name}".endswith(f".{end}") for end in targets)
    )


def checkpoint_bytes(recipe: Recipe, shape: ModelShape, precision: str = "bf16") -> int:
    """The saved weights, and in fp32 their master copy and Adam's two moments."""
    saved = 2 if recipe.method == "full" and precision != "fp32" else 4
    return trained_parameters(recipe, shape) * (saved + 12)


def trains_in_fp32(recipe: Recipe, precision: Precision, zero: int) -> bool:
    """Whether the engine sees fp32 parameters. Adapters on a bf16 model need no loss scaling."""
    return precision == "fp32" or (recipe.method != "full" and precision == "bf16" and zero < 3)


def device_memory(job: Job, choices: Choices) -> dict[str, int]:
    """Bytes per worker on its GPU or, with none, in host memory."""
    parts = _training_state(job, choices)
    if choices.offload and job.device == "cpu":
        parts["optimizer"] += _offloaded_state(job, choices)
    kept, passing = _activations(job, choices)
    parts["activations"] = kept + passing
    process = WORKER_PROCESS["cpu"] + IDLE_CUDA_LIBRARIES * job.hardware.cuda_build
    fixed = CUDA_CONTEXT if job.device == "gpu" else process
    of_kept, of_passing = ALLOCATOR_SLACK[job.device]
    parts["reserve"] = fixed + of_kept * kept + of_passing * passing
    order = ("weights", "gradients", "optimizer", "activations", "ZeRO buffers", "reserve")
    return {name: int(parts[name]) for name in order}


def host_memory(job: Job, choices: Choices) -> dict[str, int]:
    """Bytes per node."""
    workers = job.hardware.processes
    if job.device == "cpu":
        return {"workers": workers * sum(device_memory(job, choices).values())}
    parked = _layer_inputs(job, choices) if choices.offload_activations else 0
    return {
        "workers": workers * WORKER_PROCESS["gpu"],
        "optimizer": int(workers * _offloaded_state(job, choices)) if choices.offload else 0,
        "activations": workers * parked * 2,  # pinned blocks are rounded up to a power of two
    }


def _width(choices: Choices) -> int:
    return 4 if choices.precision == "fp32" else 2


def _training_state(job: Job, choices: Choices) -> dict[str, float]:
    width, trained, ranks, zero = _width(choices), job.trained, job.world_size, choices.zero
    stored = 4 if trains_in_fp32(job.recipe, choices.precision, zero) else 2
    weights = (job.parameters - job.quantised) * width + job.quantised * NF4_BYTES
    gradients: float = 4 * trained / (ranks if zero >= 2 else 1)
    buffers: float = min(trained, BUCKET_SIZE) * stored + min(trained, GROUP_SIZE) * 4
    if job.recipe.method == "full":
        # Each gradient exists whole before it is reduced, and the head's is made in the forward.
        buffers += 2 * job.largest_tensor * width
    else:
        weights += trained * (stored + width)
        buffers += 2 * trained * width
    if zero == 3:
        weights /= ranks
        buffers += (min(job.parameters, STAGE_3_LIVE_SIZE) + job.largest_tensor) * width
    if choices.offload:
        whole = trained * stored if zero < 2 else 0
        return {"weights": weights, "gradients": whole, "optimizer": 0, "ZeRO buffers": buffers}
    if zero in (1, 2) and stored == 4:
        gradients *= 2  # a micro-batch's gradients stand beside the sum of those before it
    optimizer = 12 * trained / ranks if zero else 8 * trained
    parts = {"weights": weights, "gradients": gradients, "optimizer": optimizer}
    return parts | {"ZeRO buffers": buffers}


def _offloaded_state(job: Job, choices: Choices) -> float:
    """Master weights, gradients and two moments in fp32, and two staging copies."""
    stored = 4 if trains_in_fp32(job.recipe, choices.precision, choices.zero) else 2
    # The second copy is the running sum, made only by a step of several micro-batches.
    sums = choices.zero == 3 or job.fewest_micro_batches > 1
    sums = sums or choices.micro_batch_tokens < job.workload.heaviest
    return (16 + stored * (1 + sums)) * job.trained / job.world_size


def _tokens(job: Job, choices: Choices) -> int:
    return max(choices.micro_batch_tokens, job.workload.longest)


def _layer_inputs(job: Job, choices: Choices) -> int:
    return choices.recomputed_layers * _tokens(job, choices) * job.shape.hidden * _width(choices)


def _activations(job: Job, choices: Choices) -> tuple[float, float]:
    """Those kept for the backward pass, and the most that exist for a moment besides."""
    shape, width, tokens = job.shape, _width(choices), _tokens(job, choices)
    kept_layers = shape.layers - choices.recomputed_layers
    layer = tokens * _kept_per_token(job, choices)
    kept = kept_layers * layer + (0 if choices.offload_activations else _layer_inputs(job, choices))

    # The peak comes in the head or in the backward pass of a layer, whichever needs more.
    backward: float = tokens * width * (4 * shape.intermediate + 4 * shape.hidden)
    backward += 0 if kept_layers else layer
    if choices.share_prefixes and job.device == "gpu":
        backward += choices.micro_batch_keys * (shape.key_width + shape.query_width) * 2 * width
    if job.quantised:
        backward += 2 * shape.hidden * shape.intermediate * width
    if choices.path == "general":
        head = tokens * shape.vocabulary * (2 * width + 12)
    else:
        chunk = min(tokens, choices.head_chunk)
        logit = 2 * width if job.device == "gpu" or width == 4 else 12
        head = chunk * shape.vocabulary * logit + tokens * shape.hidden * (4 + 4 * width)
    return kept, max(backward, head)


def _kept_per_token(job: Job, choices: Choices) -> float:
    """What one layer saves for the backward pass."""
    shape, width = job.shape, _width(choices)
    attention = 2 * shape.query_width + 2 * shape.key_width
    low_rank = 0 if job.recipe.method == "full" else 7 * job.recipe.lora.rank
    if choices.path == "fused":
        # Queries and keys from before the rotation: for their norm, or in one block with values.
        if shape.config.get("model_type") in ("qwen3", "phi3"):
            attention += shape.query_width + shape.key_width
        elements = 2 * shape.hidden + attention + 2 * shape.intermediate + low_rank
        return elements * width + 4 * shape.heads
    norms = 2 * shape.hidden * (4 + 2 * width)
    kept = norms + (attention + 4 * shape.intermediate + low_rank) * width
    if low_rank and job.recipe.lora.dropout:
        kept += (6 * shape.hidden + shape.intermediate) * 2 * width
    if choices.path == "general":
        kept += shape.heads * job.workload.longest * (4 + width)  # attention weights, if eager
        kept += shape.setting("state_size") * shape.intermediate * 24  # a state-space scan
    return kept
