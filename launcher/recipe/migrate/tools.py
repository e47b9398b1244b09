"""What each tool's settings mean here. Where one is left out, that tool's default is written."""

import re
from pathlib import Path
from typing import Any

from launcher.errors import LaunchError
from launcher.recipe.migrate.conversion import Conversion
from launcher.recipe.migrate.sources import (
    data_entries,
    hub_path,
    names,
    read_json,
    registered_data,
)

OWN_TEMPLATE = "the model's own chat template is used, or Alpaca's if it has none"


def from_axolotl(c: Conversion) -> None:
    _refuse_other_training(c, "rl", "")
    c.carry("base_model", "model")
    c.carry("tokenizer_config", "tokenizer.path")
    c.carry("tokens", "tokenizer.add_tokens")
    c.carry("default_system_message", "data.system")
    c.carry("sequence_len", "data.max_length", 512)
    c.carry("num_epochs", "train.epochs")
    c.carry("use_tensorboard", "report.tensorboard")
    c.carry("wandb_project", "report.wandb")
    _template(c, "chat_template")
    adapter = c.text_of("adapter")
    if _method(c, bool(adapter), c.flag("load_in_4bit") or adapter == "qlora"):
        every_layer = c.flag("lora_target_linear")
        targets = c.take("lora_target_modules")
        _lora(c, "lora_r", 8, 16, 0, None if every_layer else targets)
    if adapter not in ("", "lora", "qlora"):
        c.lost["adapter"] = f"{adapter} is not offered, so this recipe uses LoRA"
    data_entries(c, "datasets", "data.path")
    data_entries(c, "test_datasets", "data.eval")
    _held_out(c, "val_set_size")
    _batch(c, "micro_batch_size", 1)
    c.put("train.global_batch_size", c.take("batch_size"), "batch_size")
    _optimizer(c, "optimizer", "lr_scheduler", "cosine", warmup=0.03)
    _trainer(c, learning_rate=None)


def from_llama_factory(c: Conversion) -> None:
    _refuse_other_training(c, "stage", "sft")
    c.carry("model_name_or_path", "model")
    c.carry("cutoff_len", "data.max_length", 2048)
    c.carry("default_system", "data.system")
    c.carry("num_train_epochs", "train.epochs", 3)
    added = [*names(c.take("add_tokens")), *names(c.take("add_special_tokens"))]
    c.put("tokenizer.add_tokens", added, "add_tokens")
    c.put("data.shuffle", not c.flag("disable_shuffling"), "disable_shuffling")
    _template(c, "template")
    kind, bits = c.text_of("finetuning_type", "lora"), c.text_of("quantization_bit")
    if kind not in ("lora", "full"):
        c.lost["finetuning_type"] = f"{kind} is not offered, so this recipe uses LoRA"
    if bits not in ("", "4"):
        c.lost["quantization_bit"] = "only 4-bit weights are offered"
    if _method(c, kind != "full", bits == "4"):
        _lora(c, "lora_rank", 8, None, 0, c.take("lora_target"))
    index = c.find(f"{c.text_of('dataset_dir', 'data')}/dataset_info.json")
    if len(registered_data(c, "dataset", "data.path", index)) > 1 and "max_samples" in c.unread:
        c.notes.append("max_samples counted rows in each data set; data.limit counts them in all.")
    registered_data(c, "eval_dataset", "data.eval", index)
    c.carry("max_samples", "data.limit")
    _held_out(c, "val_size")
    _batch(c, "per_device_train_batch_size", 8)
    _optimizer(c, "optim", "lr_scheduler_type", "linear", warmup=0)
    _trainer(c, learning_rate=5e-5)


def from_trl(c: Conversion) -> None:
    c.carry("model_name_or_path", "model")
    if name := c.take("dataset_name"):
        config, split = c.take("dataset_config"), c.take("dataset_test_split", "test")
        c.put("data.path", hub_path(name, config, None), "dataset_name")
        c.carry("dataset_train_split", "data.split")
        if c.unread.get("eval_strategy", "no") != "no":
            c.put("data.eval", hub_path(name, config, split), "dataset_test_split")
    c.carry("max_length" if "max_length" in c.unread else "max_seq_length", "data.max_length", 1024)
    c.carry("num_train_epochs", "train.epochs", 3)
    _held_out(c, "test_split_size")
    if column := c.take("dataset_text_field"):
        c.put("data.columns.text", None if column == "text" else column, "dataset_text_field")
    data_entries(c, "datasets", "data.path")
    _template(c, "chat_template_path")
    if not any([c.flag("assistant_only_loss"), c.flag("completion_only_loss")]):
        c.notes.append("TRL trains on the user's turns of a conversation too; launch does not.")
    if _method(c, c.flag("use_peft"), c.flag("load_in_4bit")):
        if "lora_target_modules" not in c.unread:
            c.notes.append("TRL left the LoRA targets to PEFT; this recipe has every linear layer.")
        _lora(c, "lora_r", 16, 32, 0.05, c.take("lora_target_modules"))
    _batch(c, "per_device_train_batch_size", 8)
    _optimizer(c, "optim", "lr_scheduler_type", "linear", warmup=0)
    _trainer(c, learning_rate=2e-5)


def _refuse_other_training(c: Conversion, key: str, supervised: str) -> None:
    if (kind := c.text_of(key, supervised)) not in (supervised, "false"):
        raise LaunchError(f"{c.path}: {key}: is {kind}, and launch does supervised training only.")


def _method(c: Conversion, adapter: bool, four_bit: bool) -> bool:
    c.put("method", ("qlora" if four_bit else "lora") if adapter else "full", "method")
    if four_bit and not adapter:
        c.lost["load_in_4bit"] = "4-bit weights can be trained only through an adapter"
    return adapter


def _lora(
    c: Conversion, rank_key: str, rank: float, alpha: float | None, dropout: float, targets: Any
) -> None:
    rank = c.number(rank_key, rank)
    c.put("lora.rank", rank, rank_key)
    c.carry("lora_alpha", "lora.alpha", alpha or 2 * rank)
    c.carry("lora_dropout", "lora.dropout", dropout)
    if (modules := names(targets)) not in (["all"], ["all-linear"]):
        c.put("lora.targets", modules, "the LoRA targets")


def _held_out(c: Conversion, key: str) -> None:
    if (size := c.number(key)) >= 1:
        c.lost[key] = "data.eval takes a share of the rows, not a number of them"
    else:
        c.put("data.eval", size or None, key)


def _batch(c: Conversion, key: str, default: int) -> None:
    batch = c.number(key, default) * c.number("gradient_accumulation_steps", 1)
    c.put("train.global_batch_size", batch, key)
    c.notes.append(
        "train.global_batch_size is for one GPU: multiply it by the number that you used."
    )


def _optimizer(c: Conversion, key: str, schedule_key: str, schedule: str, warmup: float) -> None:
    name = c.text_of(key, "adamw_torch")
    if not re.fullmatch(r"(paged_)?adamw(_torch|_hf|_apex)?(_fused|_32bit)?", name):
        c.lost[key] = f"{name} is not offered; the optimizer is AdamW with 32-bit state"
    schedule = c.text_of(schedule_key, schedule)
    c.put("train.schedule", schedule.removesuffix("_with_warmup"), schedule_key)
    steps, ratio = c.number("warmup_steps"), c.number("warmup_ratio", warmup)
    c.put("train.warmup", 0 if schedule == "constant" else steps or ratio, "warmup_ratio")


def _trainer(c: Conversion, learning_rate: float | None) -> None:
    """The settings that all three take from transformers' Trainer."""
    c.carry("output_dir", "output")
    c.carry("trust_remote_code", "trust_remote_code")
    c.carry("learning_rate", "train.learning_rate", learning_rate)
    for key in ("weight_decay", "max_grad_norm", "seed"):
        c.carry(key, f"train.{key}")
    c.put("train.max_steps", max(0, c.number("max_steps")) or None, "max_steps")
    c.carry("save_steps", "checkpoint.every")
    c.carry("save_total_limit", "checkpoint.keep")
    c.carry("logging_steps", "report.every")
    for precision in ("fp16", "bf16"):
        c.put("train.precision", precision if c.flag(precision) else None, precision)
    for tracker in names(c.take("report_to")):
        if tracker == "tensorboard":
            c.put("report.tensorboard", True, "report_to")
        elif tracker != "none":
            c.lost["report_to"] = "TensorBoard is offered, and W&B with `report.wandb: PROJECT`"
    if "deepspeed" in c.unread:
        _deepspeed(c, c.take("deepspeed"))


def _deepspeed(c: Conversion, config: Any) -> None:
    values = config if isinstance(config, dict) else read_json(c.find(str(config)))
    zero = values.get("zero_optimization")
    if isinstance(zero, dict):
        stage, offload = zero.get("stage"), "cpu" in str(zero.get("offload_optimizer"))
    elif named := re.search(r"z(?:ero)?_?([0-3])", Path(str(config)).name):
        stage, offload = named[1], "offload" in Path(str(config)).name
    else:
        c.lost["deepspeed"] = "its file was not found; set run.zero and run.offload"
        return
    c.put("run.zero", stage, "deepspeed")
    c.put("run.offload", offload or None, "deepspeed")


def _template(c: Conversion, key: str) -> None:
    name = c.text_of(key)
    if name in ("alpaca", "chatml") or name.endswith(".jinja"):
        c.put("tokenizer.chat_template", name, key)
    elif name and not name.startswith("tokenizer_default"):
        c.lost[key] = f"in place of {name}, {OWN_TEMPLATE}"
