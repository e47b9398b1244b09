"""The memory model: how many bytes each part of a job takes under a set of choices."""

from launcher.model.shape import ModelShape
from launcher.plan.activations import activation_bytes, layer_input_bytes
from launcher.plan.job import Choices, Job, Optimizer, Precision
from launcher.plan.path import compiles
from launcher.plan.weights import trained_parameters, weight_bytes
from launcher.recipe import Recipe

MIB = 2**20

# DeepSpeed copies a whole parameter group at a time, so groups have at most this many elements.
GROUP_SIZE = 2**27
# The lean optimizer updates this many elements at a time: on a CPU, what its cache holds.
CHUNK_SIZE = {"cpu": 2**18, "gpu": 2**23}
CHUNK_WORKSPACE = 40  # bytes an element, for the state in fp32 and what converts it
MOMENT_BLOCK = 256  # 8-bit moments that share an fp32 scale
MOMENT_BYTES: dict[Optimizer, float] = {"adamw": 8, "adamw_8bit": 2 + 8 / MOMENT_BLOCK}
OFFLOAD_STREAMS = 3  # one each to upload, compute and download
GRADIENT_BYTES_IN_FLIGHT = 512 * MIB

CUDA_CONTEXT = 1024 * MIB  # kernels, cuBLAS and NCCL
GRAPHS_PER_LAYER = 8 * MIB  # the driver's record of each kernel, at all sizes
WORKER_PROCESS = {"cpu": 660 * MIB, "gpu": 5120 * MIB}
IDLE_CUDA_LIBRARIES = 300 * MIB
COMPILER = 100 * MIB
# What the allocator wastes, as shares of the activations that are kept and of those that pass.
ALLOCATOR_SLACK = {"cpu": (0.10, 1.0), "gpu": (0.05, 0.3)}


def checkpoint_bytes(recipe: Recipe, shape: ModelShape, optimizer: Optimizer | None = None) -> int:
    """The fp32 master weights, which may lie in two halves, and Adam's moments.

    With no plan to say which optimizer `auto` is, this is the larger size.
    """
    stated = recipe.train.optimizer
    moments = MOMENT_BYTES[optimizer or ("adamw" if stated == "auto" else stated)]
    towers = 2 * shape.tower_parameters if recipe.method == "full" else 0
    return int(trained_parameters(recipe, shape) * (4 + moments)) + towers


def is_lean(job: Job, choices: Choices) -> bool:
    """Whether the chunked optimizer is used, rather than DeepSpeed's ZeRO optimizer.

    DeepSpeed's has no 8-bit moments and sums offloaded gradients in 16 bits. On one rank it has
    nothing to shard, and only adds copies.
    """
    wanted = job.world_size == 1 or choices.offload or choices.optimizer == "adamw_8bit"
    return wanted and choices.zero < 3


def trains_in_fp32(recipe: Recipe, precision: Precision, zero: int) -> bool:
    """Whether ZeRO sees fp32 parameters. Adapters on a bf16 model need no loss scaling."""
    return precision == "fp32" or (recipe.method != "full" and precision == "bf16" and zero < 3)


def device_memory(job: Job, choices: Choices) -> dict[str, int]:
    """Bytes per worker on its GPU or, with none, in host memory."""
    parts = _training_bytes(job, choices)
    if choices.offload and job.device == "gpu":
        parts["gradients"] = parts["optimizer"] = 0
    kept, passing = activation_bytes(job, choices)
    parts["activations"] = kept + passing
    process = WORKER_PROCESS["cpu"] + IDLE_CUDA_LIBRARIES * job.hardware.cuda_build
    process += COMPILER * compiles(job)
    fixed = CUDA_CONTEXT if job.device == "gpu" else process
    fixed += choices.graphs * GRAPHS_PER_LAYER * job.shape.layers
    of_kept, of_passing = ALLOCATOR_SLACK[job.device]
    parts["reserve"] = fixed + of_kept * kept + of_passing * passing
    order = ("weights", "gradients", "optimizer", "activations", "ZeRO buffers", "reserve")
    return {name: int(parts[name]) for name in order}


def host_memory(job: Job, choices: Choices) -> dict[str, int]:
    """Bytes per node."""
    workers = job.hardware.processes
    if job.device == "cpu":
        return {"workers": workers * sum(device_memory(job, choices).values())}
    parts = _training_bytes(job, choices)
    offloaded = parts["gradients"] + parts["optimizer"] if choices.offload else 0
    parked = layer_input_bytes(job, choices) if choices.offload_activations else 0
    return {
        "workers": workers * WORKER_PROCESS["gpu"],
        "optimizer": int(workers * offloaded),
        "activations": workers * parked * 2,  # pinned blocks are rounded up to a power of two
    }


def _training_bytes(job: Job, choices: Choices) -> dict[str, float]:
    """A worker's weights, gradient sums, optimizer state and buffers, offloaded or not."""
    width, trained = choices.width, job.trained
    weights = weight_bytes(job.recipe, job.shape, width, choices.int8)
    if job.recipe.method == "full":
        # Each gradient exists whole before it is summed, and the head's is made in the forward.
        buffers = 2 * job.shape.largest_tensor * width
        if choices.path == "fused":  # the gate and up weights as one matrix, and its gradient
            buffers += 4 * job.shape.hidden * job.shape.intermediate * width
    else:
        weights += trained * (4 + width)
        buffers = 2 * trained * width
    if choices.zero == 3:
        weights /= job.world_size
    parts = (_lean_bytes if is_lean(job, choices) else _zero_bytes)(job, choices)
    return parts | {"weights": weights, "ZeRO buffers": parts["ZeRO buffers"] + buffers}


def _lean_bytes(job: Job, choices: Choices) -> dict[str, float]:
    full, chunk = job.recipe.method == "full", min(job.trained, CHUNK_SIZE[job.device])
    # Chunks are dealt out whole, so one rank may have one more than its share.
    share = min(job.trained, job.trained / job.world_size + chunk)
    remainder = 4 - choices.width if full else 0
    buffers = chunk * CHUNK_WORKSPACE + (0 if full else 4 * job.trained)
    if choices.offload and job.device == "gpu":
        buffers += (OFFLOAD_STREAMS - 1) * chunk * CHUNK_WORKSPACE
        buffers += min(GRADIENT_BYTES_IN_FLIGHT, 4 * job.trained)
    optimizer = (remainder + MOMENT_BYTES[choices.optimizer]) * share
    return {"gradients": 4 * share, "optimizer": optimizer, "ZeRO buffers": buffers}


def _zero_bytes(job: Job, choices: Choices) -> dict[str, float]:
    trained, ranks, zero = job.trained, job.world_size, choices.zero
    stored = 4 if trains_in_fp32(job.recipe, choices.precision, zero) else 2
    gradients: float = 4 * trained / (ranks if zero >= 2 else 1)
    if choices.offload or (zero in (1, 2) and stored == 4):
        gradients *= 2  # a micro-batch's gradients stand beside the sum of those before it
    bucket = min(trained, job.deepspeed["zero_optimization.reduce_bucket_size"])
    buckets = 2 if job.deepspeed["zero_optimization.overlap_comm"] else 1
    buffers = buckets * bucket * stored + min(trained, GROUP_SIZE) * 4
    if zero == 3:
        live = min(
            job.shape.parameters, job.deepspeed["zero_optimization.stage3_max_live_parameters"]
        )
        buffers += (live + job.shape.largest_tensor) * choices.width
    optimizer = 12 * trained / ranks if zero else 8 * trained
    return {"gradients": gradients, "optimizer": optimizer, "ZeRO buffers": buffers}
