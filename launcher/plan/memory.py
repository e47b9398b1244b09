"""The memory model: how many bytes each part of a job takes under a set of choices."""

from launcher.model.shape import ModelShape
from launcher.plan.activations import activation_bytes, layer_input_bytes
from launcher.plan.job import Choices, Job, Precision
from launcher.plan.weights import trained_parameters, weight_bytes
from launcher.recipe import Recipe

MIB = 2**20

# Elements. DeepSpeed copies a whole parameter group at a time, so groups are kept small.
GROUP_SIZE = 2**27
BUCKET_SIZE = 2**25
STAGE_3_LIVE_SIZE = 2**28
CUDA_CONTEXT = 1024 * MIB  # kernels, cuBLAS and NCCL
WORKER_PROCESS = {"cpu": 560 * MIB, "gpu": 5120 * MIB}
IDLE_CUDA_LIBRARIES = 300 * MIB
# What the allocator wastes, as shares of the activations that are kept and of those that pass.
ALLOCATOR_SLACK = {"cpu": (0.10, 1.0), "gpu": (0.05, 0.3)}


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
    kept, passing = activation_bytes(job, choices)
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
    parked = layer_input_bytes(job, choices) if choices.offload_activations else 0
    return {
        "workers": workers * WORKER_PROCESS["gpu"],
        "optimizer": int(workers * _offloaded_state(job, choices)) if choices.offload else 0,
        "activations": workers * parked * 2,  # pinned blocks are rounded up to a power of two
    }


def _training_state(job: Job, choices: Choices) -> dict[str, float]:
    width, trained, ranks, zero = choices.width, job.trained, job.world_size, choices.zero
    stored = 4 if trains_in_fp32(job.recipe, choices.precision, zero) else 2
    weights = weight_bytes(job.recipe, job.shape, width)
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
