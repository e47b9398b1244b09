"""The configuration that DeepSpeed gets: the files' settings, and those that follow the plan."""

from typing import Any

from launcher.plan.memory import trains_in_fp32
from launcher.plan.planner import Plan

NO_CLIPPING = 1e30  # with 0, stage 0 would not measure the gradient norm


def deepspeed_config(plan: Plan) -> dict[str, Any]:
    job, choices = plan.job, plan.choices
    settings = dict(job.deepspeed)
    if plan.is_lean:  # that optimizer shards, scales and clips by itself
        settings |= {"zero_optimization.stage": 0, "gradient_clipping": 0}
        return _nested(settings)
    settings["zero_optimization.stage"] = choices.zero
    settings["gradient_clipping"] = job.recipe.train.max_grad_norm or NO_CLIPPING
    bucket = "zero_optimization.reduce_bucket_size"
    settings[bucket] = min(settings[bucket], job.trained + job.trained % 2 + 2)
    if choices.offload:
        settings["zero_optimization.offload_optimizer.device"] = "cpu"
        settings.setdefault("zero_optimization.offload_optimizer.pin_memory", plan.pins_host_memory)
    if not trains_in_fp32(job.recipe, choices.precision, choices.zero):
        settings |= {f"{choices.precision}.enabled": True, "data_types.grad_accum_dtype": "fp32"}
    return _nested(settings)


def _nested(settings: dict[str, Any]) -> dict[str, Any]:
    config: dict[str, Any] = {}
    for key, value in settings.items():
        *sections, name = key.split(".")
        level = config
        for section in sections:
            level = level.setdefault(section, {})
        level[name] = value
    return config
