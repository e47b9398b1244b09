"""How a model's layers are computed: the path, the precision, and whether prefixes are shared."""

import re

from launcher.plan.job import Job, Path, Precision

FUSED_TYPES = {"llama", "mistral", "qwen2", "qwen3", "gemma", "phi3"}
# Known not to pack. Any other such model is found by the self-check, and planned again.
GENERAL_TYPES = {"bloom", "mamba", "mamba2", "falcon_mamba", "falcon", "mpt", "gptj", "gpt_neo"}
# The rates of a classifier's head do not count: a language model has none.
DROPOUT = re.compile(r"(?!summary|classif|seq_classif).*(drop|dropout|dropout_prob|dropout_rate)")
WORTH_SHARING = {"cpu": 0.0, "gpu": 0.08}  # a GPU gathers shared keys, which costs about this much
LOGITS_AT_ONCE = {"cpu": 2**24, "gpu": 2**27}
# Below this size bf16 saves a CPU little time or memory, so fp32's accuracy is kept.
SMALLEST_FOR_CPU_BF16 = 5e8


def has_dropout(job: Job) -> bool:
    rates = [rate for name, rate in job.shape.config.items() if DROPOUT.fullmatch(name)]
    return any(rates) or (job.recipe.method != "full" and job.recipe.lora.dropout > 0)


def rope_depends_on_length(job: Job) -> bool:
    """Whether one long sequence would change the rotary angles of those beside it."""
    config = job.shape.config
    rope = config.get("rope_parameters") or config.get("rope_scaling") or {}
    switch = rope.get("original_max_position_embeddings") or job.shape.setting(
        "original_max_position_embeddings", "max_position_embeddings"
    )
    kind = rope.get("rope_type", rope.get("type"))
    return kind in ("longrope", "su", "dynamic") and job.workload.longest > switch


def expected_path(job: Job) -> Path:
    config = job.shape.config
    if config.get("model_type") in GENERAL_TYPES or config.get("attn_logit_softcapping"):
        return "general"
    # Stage 3 gathers a module's weights when it is called, and the fused layer calls none.
    fusable = job.recipe.run.zero < 3 and not has_dropout(job)
    return "fused" if fusable and config.get("model_type") in FUSED_TYPES else "packed"


def choose_precision(job: Job) -> Precision:
    if job.recipe.train.precision != "auto":
        return job.recipe.train.precision
    if job.device == "gpu":
        return "bf16" if job.hardware.fast_bf16 else "fp16"
    return "bf16" if job.hardware.fast_bf16 and job.parameters > SMALLEST_FOR_CPU_BF16 else "fp32"


def shares_prefixes(job: Job, path: Path) -> bool:
    if path == "general" or has_dropout(job) or rope_depends_on_length(job):
        return False
    return job.workload.shared_tokens >= WORTH_SHARING[job.device] * job.workload.tokens


def head_chunk(job: Job) -> int:
    return max(64, LOGITS_AT_ONCE[job.device] // job.shape.vocabulary // 64 * 64)
