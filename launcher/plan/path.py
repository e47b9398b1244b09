"""How a model's layers are computed: the path, the precision, shared prefixes and compilation."""

import re
from typing import Any

from launcher.errors import LaunchError
from launcher.plan.job import Choices, ComputePath, Job, Precision

# The rates of a classifier's head do not count: a language model has none.
DROPOUT = re.compile(r"(?!summary|classif|seq_classif).*(drop|dropout|dropout_prob|dropout_rate)")
WORTH_SHARING = {"cpu": 0.0, "gpu": 0.08}  # a GPU gathers shared keys, which costs about this much
LOGITS_AT_ONCE = {"cpu": 2**24, "gpu": 2**27}
# Below this many parameters a CPU gains nothing from bf16, so fp32's accuracy is kept.
SMALLEST_FOR_CPU_BF16 = 2e7
# Parameters times tokens in a step: about half a minute on a CPU. There, compiling takes a minute
# or two and saves a tenth of each step, so it does not pay for smaller steps.
SMALLEST_COMPILED_STEP = 2e12
LARGEST_FLASH_HEAD = 256


def has_dropout(job: Job) -> bool:
    rates = [rate for name, rate in job.shape.config.items() if DROPOUT.fullmatch(name)]
    return any(rates) or (job.recipe.method != "full" and job.recipe.lora.dropout > 0)


def rope_depends_on_length(job: Job) -> bool:
    """Whether one long sequence would change the rotary angles of those beside it."""
    usual = job.shape.setting("original_max_position_embeddings", "max_position_embeddings")
    ropes = _dynamic_ropes(job)
    switches = (rope.get("original_max_position_embeddings") or usual for rope in ropes)
    return any(job.workload.longest > switch for switch in switches)


def _dynamic_ropes(job: Job) -> list[dict[str, Any]]:
    """A config has one set of rotary settings, or one for each layer type."""
    stated = job.shape.config.get("rope_parameters") or {}
    ropes = [rope for rope in (stated, *stated.values()) if isinstance(rope, dict)]
    return [rope for rope in ropes if rope.get("rope_type") in ("longrope", "dynamic")]


def expected_path(job: Job) -> ComputePath:
    # Stage 3 gathers a module's weights when it is called. Fused blocks call no linear module,
    # and ranks would call a mixer different numbers of times.
    sharded = job.recipe.run.zero == 3
    if not job.shape.packs(job.workload.longest) or (sharded and job.shape.has_mixers):
        return "general"
    fusable = job.shape.traits.blocks and not sharded and not has_dropout(job)
    return "fused" if fusable else "packed"


def choose_precision(job: Job) -> Precision:
    """That of the activations."""
    stated = job.recipe.train.precision
    if stated == "int8":
        _check_int8(job)
        return "bf16"
    if stated != "auto":
        return stated
    if job.device == "gpu":
        return "bf16" if job.hardware.fast_bf16 else "fp16"
    return (
        "bf16"
        if job.hardware.fast_bf16 and job.shape.parameters > SMALLEST_FOR_CPU_BF16
        else "fp32"
    )


def _check_int8(job: Job) -> None:
    if job.recipe.method != "lora":
        cause = f"int8 holds frozen weights in 8 bits, and the method is {job.recipe.method}"
        raise LaunchError(f"train.precision: {cause}. Set method=lora, or train.precision=auto.")
    if job.shape.quantization == "bnb4":
        raise LaunchError("train.precision: this model's weights are in 4 bits. Set it to auto.")
    if job.recipe.run.zero == 3:
        raise LaunchError("train.precision: stage 3 cannot shard int8 weights. Set run.zero=2.")
    if not job.hardware.fast_bf16:
        needs = "an RTX 30 series, an A100 or a later card"
        needs = needs if job.device == "gpu" else "a processor with AVX-512 VNNI and BF16"
        raise LaunchError(
            f"train.precision: int8 would be slow here, since it needs {needs}. Set it to auto, "
            "and to save memory use method=qlora."
        )


def shares_prefixes(job: Job, path: ComputePath) -> bool:
    if path == "general" or has_dropout(job) or rope_depends_on_length(job):
        return False
    return job.workload.shared_tokens >= WORTH_SHARING[job.device] * job.workload.tokens


def head_chunk(job: Job) -> int:
    return max(64, LOGITS_AT_ONCE[job.device] // job.shape.vocabulary // 64 * 64)


def compiles(job: Job) -> bool:
    """It changes rounding, so it must not depend on a run's length, which the user may raise."""
    work = job.shape.active_parameters * job.workload.tokens
    return job.device == "gpu" or work >= SMALLEST_COMPILED_STEP


def can_use_graphs(job: Job, choices: Choices) -> bool:
    """A CUDA graph needs fixed shapes throughout, and no choice made on the host."""
    shape = job.shape
    return (
        (job.device, choices.path, choices.precision) == ("gpu", "fused", "bf16")
        and job.hardware.fast_bf16
        and job.recipe.method != "full"
        and not (shape.experts or shape.has_stock_mixers or _dynamic_ropes(job))
        and not shape.config.get("attn_logit_softcapping")
        and shape.largest_head <= LARGEST_FLASH_HEAD
    )
