"""An estimate of a step's time, by which the planner compares settings."""

from math import ceil

from launcher.plan.job import Choices, Job

# What starting one more micro-batch costs, in the time of so many tokens.
MICRO_BATCH_COST = {"cpu": 40, "gpu": 200}
LAUNCH_SECONDS = 0.005  # for Python to start one layer's kernels, however few the tokens
GRAPH_PADDING = 1.03
# Adding up a whole model's gradients costs more. With offload each crosses the bus twice.
SUMMING_COST = {"cpu": 20, "gpu": 0, "offloaded": 1500}


def _share_of_a_rank(job: Job, choices: Choices) -> tuple[float, float]:
    """Return (shared-prefix tokens per micro-batch, other tokens per rank)."""
    work = job.workload
    prefix = work.shared_tokens / max(1, work.sequences - 1) if choices.share_prefixes else 0
    return prefix, max(1, work.tokens - prefix * work.sequences) / job.world_size


def own_tokens(job: Job, choices: Choices) -> float:
    """What a rank computes in a mean step, if it fits one micro-batch."""
    return sum(_share_of_a_rank(job, choices))


def micro_batch_count(job: Job, choices: Choices, load: float = 1) -> int:
    """How many a rank needs for a step of `load` times the mean size."""
    prefix, own = _share_of_a_rank(job, choices)
    needed = ceil(load * own / max(1, choices.micro_batch_tokens - prefix))
    sequences = ceil(job.workload.sequences / job.world_size)
    return min(max(needed, job.fewest_micro_batches), sequences)


def _passes(job: Job) -> int:
    """With frozen weights, the backward pass costs no more than the forward pass."""
    return 3 if job.recipe.method == "full" else 2


def _launch_bound_tokens(job: Job) -> float:
    """With fewer tokens in a micro-batch, the GPU waits for Python to launch its kernels."""
    per_token = 2 * _passes(job) * job.shape.active_parameters / job.hardware.matmul_rate
    return LAUNCH_SECONDS * job.shape.layers / per_token


def step_time(job: Job, choices: Choices) -> float:
    """An estimate, in the time that one token takes."""
    prefix, own = _share_of_a_rank(job, choices)
    full = job.recipe.method == "full"
    again = choices.recomputed_layers / job.shape.layers / _passes(job)
    summing = (
        SUMMING_COST["offloaded" if choices.offload and job.device == "gpu" else job.device]
        if full
        else 0
    )
    least = _launch_bound_tokens(job) if job.device == "gpu" and not choices.graphs else 0
    times = []
    for load in (2 - job.workload.spread, 1, (1 + job.workload.spread) / 2, job.workload.spread):
        count = micro_batch_count(job, choices, load)
        each = max(least, load * own / count + prefix + MICRO_BATCH_COST[job.device])
        times.append(count * (each * (1 + again) + summing))
    return sum(times) / len(times) * (GRAPH_PADDING if choices.graphs else 1)
