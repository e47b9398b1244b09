"""Settings that all the tools take from transformers' Trainer, and their chat templates."""

import math
import re
from pathlib import Path
from typing import Any

from launcher.files import json_bytes
from launcher.recipe.migrate.conversion import Conversion, mapping, names, read_json

# Of a DeepSpeed file, the ZeRO settings that change only speed and memory.
ZERO_TUNING = """
    overlap_comm contiguous_gradients reduce_scatter reduce_bucket_size allgather_partitions
    allgather_bucket_size round_robin_gradients sub_group_size stage3_prefetch_bucket_size
    stage3_param_persistence_threshold stage3_max_live_parameters stage3_max_reuse_distance
"""
CUT_EXAMPLES = "An example over data.max_length loses whole turns or is skipped; {} cut it short."


def put_batch(c: Conversion, key: str, default: int) -> None:
    batch = c.number(key, default) * c.number("gradient_accumulation_steps", 1)
    c.put("train.global_batch_size", batch, key)
    c.note("train.global_batch_size is for one GPU: multiply it by the number that you used.")


def put_optimizer(c: Conversion, key: str) -> None:
    name = c.text_of(key, "adamw_torch")
    if found := re.fullmatch(r"(paged_)?adamw(_bnb|_torch)?_(?P<bits>[48])bit", name):
        c.put("train.optimizer", "adamw_8bit", key)
        if found["bits"] == "4":
            c.lost[key] = f"in place of {name}, AdamW has 8-bit state"
    elif not re.fullmatch(r"(paged_)?adamw(_torch|_hf|_apex)?(_fused|_32bit)?", name):
        c.lost[key] = f"{name} is not offered; the optimizer is AdamW"


def put_schedule(c: Conversion, key: str, default: str, warmup: float) -> None:
    schedule = c.text_of(key, default)
    c.put("train.schedule", schedule.removesuffix("_with_warmup"), key)
    ratio = c.number("warmup_ratio", 0 if "warmup_steps" in c.unread else warmup)
    steps = c.number("warmup_steps")
    if ratio >= 1 and not steps:
        c.lost["warmup_ratio"] = "train.warmup takes a share below 1, or a number of steps"
    else:
        c.put("train.warmup", 0 if schedule == "constant" else steps or ratio, "warmup_ratio")


def put_trainer_settings(c: Conversion, learning_rate: float | None) -> None:
    """Call it once the data is in place, since evaluation settings depend on that."""
    c.carry("output_dir", "output")
    c.carry("trust_remote_code", "trust_remote_code")
    c.carry("learning_rate", "train.learning_rate", learning_rate)
    for key in ("weight_decay", "max_grad_norm", "seed"):
        c.carry(key, f"train.{key}")
    max_steps = max(0, c.number("max_steps"))
    c.put("train.max_steps", max_steps or None, "max_steps")
    _put_intervals(c, max_steps)
    c.carry("save_total_limit", "checkpoint.keep")
    for key in ("fp16", "float16", "bf16", "bfloat16", "pure_bf16"):
        c.put("train.precision", ("bf16" if "b" in key else "fp16") if c.flag(key) else None, key)
    for tracker in names(c.take("report_to")):
        if tracker == "tensorboard":
            c.put("report.tensorboard", True, "report_to")
        elif tracker != "none":
            c.lost["report_to"] = "TensorBoard is offered, and W&B with `report.wandb: PROJECT`"
    if "deepspeed" in c.unread:
        _put_deepspeed(c, c.take("deepspeed"))
    if str(c.value("run.zero")) == "3":
        if c.value("method") == "qlora":
            c.put("run.zero", 2, "deepspeed")
            c.lost["deepspeed stage"] = "stage 3 cannot shard 4-bit weights, so the stage is 2"
        elif c.value("train.optimizer"):
            theirs, _ = c.settings.pop("train.optimizer")
            c.lost[theirs] = "ZeRO stage 3 has no 8-bit state, so AdamW has 32-bit state"


def _put_intervals(c: Conversion, max_steps: float) -> None:
    def put(theirs: str, ours: str, strategy_key: str = "") -> None:
        steps, strategy = c.number(theirs), c.text_of(strategy_key, "steps")
        if strategy != "steps":
            c.lost[strategy_key] = f"in place of `{strategy}`, see {ours}, which is in steps"
        elif 0 < steps < 1 and not max_steps:  # a share of all the steps
            c.lost[theirs] = f"{ours} takes a number of steps, not a share of them"
        elif steps:
            c.put(ours, math.ceil(steps * max_steps) if steps < 1 else steps, theirs)

    put("save_steps", "checkpoint.every", "save_strategy")
    strategy_key = "evaluation_strategy" if "evaluation_strategy" in c.unread else "eval_strategy"
    if "data.eval" in c.settings:
        if c.unread.get(strategy_key) == "steps" and "logging_steps" in c.unread:
            c.unread.setdefault("eval_steps", c.unread["logging_steps"])
        put("eval_steps", "train.eval_every", strategy_key)
        for key in ("early_stopping_patience", "early_stopping_steps"):
            c.carry(key, "train.patience")
    else:
        idle = (strategy_key, "eval_steps", "evals_per_epoch", "load_best_model_at_end")
        c.unneeded += [key for key in idle if c.take(key) is not None]
    put("logging_steps", "report.every")


def _put_deepspeed(c: Conversion, config: Any) -> None:
    """The stage and offload go into the recipe, and the tuning into a file of its own."""
    if isinstance(config, dict):  # written in the YAML, whose values are read as text
        values = config
    elif not (values := read_json(c.find(str(config)))):
        name = Path(str(config)).name
        stage = re.search(r"z(?:ero)?_?([0-3])", name)
        c.put("run.zero", stage and stage[1], "deepspeed")
        c.put("run.offload", (stage and "offload" in name) or None, "deepspeed")
        c.lost["deepspeed"] = f"{config} cannot be read; check run.zero and run.offload"
        return
    zero = mapping(values.get("zero_optimization"))
    c.put("run.zero", zero.get("stage", 0), "deepspeed")
    for key in ("offload_optimizer", "offload_param"):
        device = mapping(zero.get(key)).get("device", "none")
        if device != "none":
            c.put("run.offload", True, "deepspeed")
        if device != "none" and (key, device) != ("offload_optimizer", "cpu"):
            c.lost[f"deepspeed {key}"] = "only the optimizer is offloaded, and to host memory"
    for key in ("optimizer", "scheduler"):
        if key in values:
            c.lost[f"deepspeed {key}"] = "the `train` section sets the optimizer and its schedule"
    if values.get("gradient_clipping", "auto") != "auto":
        c.put("train.max_grad_norm", values["gradient_clipping"], "deepspeed gradient_clipping")
    tuning = {key: _json_value(zero[key]) for key in ZERO_TUNING.split() if key in zero}
    if tuning := {key: value for key, value in tuning.items() if value is not None}:
        content = json_bytes({"zero_optimization": tuning})
        c.put_file("run.deepspeed", ".deepspeed.json", content, "deepspeed")


def _json_value(value: Any) -> bool | int | None:
    """None for `auto`, which transformers would fill in, and for a size of 0."""
    text = str(value).lower()
    if text in ("true", "false"):
        return text == "true"
    return int(float(text)) or None if re.fullmatch(r"\d{1,15}(\.\d+)?(e\+?\d\d?)?", text) else None


def put_template(c: Conversion, key: str, name: str) -> None:
    if name in ("alpaca", "chatml") or name.endswith(".jinja"):
        c.put("tokenizer.chat_template", name, key)
    elif name.removesuffix("_fallback_alpaca") not in ("", "tokenizer_default"):
        c.lost[key] = (
            f"in place of {name}, the model's own chat template is used, or Alpaca's if it has none"
        )
