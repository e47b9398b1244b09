"""The memory that a micro-batch takes while it passes through the model."""

from launcher.plan.job import Choices, Job


def _tokens(job: Job, choices: Choices) -> int:
    return max(choices.micro_batch_tokens, job.workload.longest)


def layer_input_bytes(job: Job, choices: Choices) -> int:
    return choices.recomputed_layers * _tokens(job, choices) * job.shape.hidden * choices.width


def activation_bytes(job: Job, choices: Choices) -> tuple[float, float]:
    """Those kept for the backward pass, and the most that exist for a moment besides."""
    shape, width, tokens = job.shape, choices.width, _tokens(job, choices)
    kept_layers = shape.layers - choices.recomputed_layers
    layer = tokens * _kept_per_token(job, choices)
    kept = kept_layers * layer + (
        0 if choices.offload_activations else layer_input_bytes(job, choices)
    )

    # The peak comes in the head or in the backward pass of a layer, whichever needs more.
    backward: float = tokens * width * (4 * shape.intermediate + 4 * shape.hidden)
    backward += 0 if kept_layers else layer
    if choices.share_prefixes and job.device == "gpu":
        backward += choices.micro_batch_keys * (shape.key_width + shape.query_width) * 2 * width
    if job.recipe.method == "qlora":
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
    shape, width = job.shape, choices.width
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
