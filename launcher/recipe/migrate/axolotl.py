"""Axolotl's settings. Where one is left out, Axolotl's default is written."""

import re
from typing import Any

from launcher.recipe.migrate import adapters, datasets, trainer
from launcher.recipe.migrate.conversion import Conversion, listed, mapping, names
from launcher.recipe.migrate.datasets import CONTENT_KEYS, ROLE_KEYS, ROLES, Entry
from launcher.recipe.migrate.leftovers import why_lost

OTHER_TRAINING = {
    "rl": "{}",
    "reward_model": "a reward model",
    "process_reward_model": "a process reward model",
    "num_labels": "a classifier",
    "pretraining_dataset": "pretraining",
    "kd_trainer": "distillation",
    "diffusion": "a diffusion model",
    "diffusion_lm": "a diffusion model",
    "diffusion_decision": "a diffusion model",
}
OTHER_DATA = re.compile(r"bradley_terry|stepwise_supervised|pretrain|.*\.kd\b")
MODEL_CLASS = "model_type"  # in Axolotl, the name of the class that loads the model
OTHER_HEAD = re.compile(r"For(\w+Classification|MaskedLM|QuestionAnswering|Seq2SeqLM)")
SPEED_PLUGINS = re.compile(r"cut_cross_entropy|liger|\.kernels\.")
COLUMNS = {
    "field_instruction": "prompt",
    "field_input": "input",
    "field_output": "response",
    "field_system": "system",
    "field_messages": "messages",
    "field_tools": "tools",
    "field": "text",
}
# Values of a data set's options that ask for what is done here anyway.
USUAL_OPTIONS: dict[str, tuple[Any, ...]] = {
    "message_field_role": ROLE_KEYS,
    "message_field_content": CONTENT_KEYS,
    "field_thinking": ("thinking", "reasoning", "reasoning_content"),
    "template_thinking_key": ("thinking", "reasoning", "reasoning_content"),
    "roles_to_train": (["assistant"], ["gpt"], ["gpt", "assistant"], ["assistant", "gpt"]),
    "train_on_eos": ("turn",),
    "train_on_eot": ("turn",),
}
ALPACA_INPUT = (
    "a row's `input` follows its instruction after a blank line, where Axolotl's prompt has an "
    "`### Input:` section and a longer first sentence. Rows without an input get the same prompt"
)


def from_axolotl(c: Conversion) -> None:
    c.refuse_any(OTHER_TRAINING)
    if head := OTHER_HEAD.search(str(c.unread.get(MODEL_CLASS))):
        c.refuse(MODEL_CLASS, f"a {head[1]} model")
    c.carry("base_model", "model")
    adapters.put_earlier_adapter(c, "lora_model_dir", c.take("lora_model_dir"))
    c.carry("tokenizer_config", "tokenizer.path")
    c.carry("tokens", "tokenizer.add_tokens")
    c.carry("chat_template_kwargs", "tokenizer.chat_template_kwargs")
    c.carry("default_system_message", "data.system")
    c.carry("sequence_len", "data.max_length", 512)
    c.carry("shuffle_merged_datasets", "data.shuffle")
    c.carry("num_epochs", "train.epochs")
    c.carry("use_tensorboard", "report.tensorboard")
    c.carry("wandb_project", "report.wandb")
    if plugins := [name for name in names(c.take("plugins")) if not SPEED_PLUGINS.search(name)]:
        c.lost["plugins"] = f"what {', '.join(plugins)} does is not done here"
    _put_method(c)
    _put_data(c)
    trainer.put_batch(c, "micro_batch_size", 1)
    c.carry("batch_size", "train.global_batch_size")
    trainer.put_optimizer(c, "optimizer")
    trainer.put_schedule(c, "lr_scheduler", "cosine", warmup=0.03)
    trainer.put_trainer_settings(c, learning_rate=None)


def _put_method(c: Conversion) -> None:
    adapter = c.text_of("adapter")
    if adapter not in ("", "lora", "qlora"):
        c.lost["adapter"] = f"{adapter} is not offered, so this recipe uses LoRA"
    if adapters.put_method(c, bool(adapter), c.flag("load_in_4bit") or adapter == "qlora"):
        adapters.put_lora(c, "lora_r", 8, 16, 0)
        _put_targets(c)


def _put_targets(c: Conversion) -> None:
    experts = names(c.take("lora_target_parameters"))
    if experts:
        c.lost["lora_target_parameters"] = (
            "these get adapters, but an expert's rank is lora.rank over the experts per token"
        )
    if c.flag("lora_target_linear"):
        if re.search("embed|lm_head", c.text_of("lora_target_modules")):
            c.lost["lora_target_modules"] = "all-linear leaves out the embeddings and the head"
        if not experts:
            c.note("In a mixture of experts, `lora.targets: all-linear` adapts the experts too.")
    elif experts and "lora_target_modules" not in c.unread:
        c.put("lora.targets", experts, "lora_target_parameters")
    else:
        adapters.put_targets(c, "lora_target_modules")
        if modules := c.value("lora.targets"):
            c.put("lora.targets", modules + experts, "lora_target_modules")


def _put_data(c: Conversion) -> None:
    """Each data set may have a prompt of its own in Axolotl. Here one template serves them all."""
    prompts: dict[str, tuple[str, str]] = {}
    default = (c.text_of("chat_template"), c.text_of("chat_template_jinja"))
    for key, put in (
        ("datasets", datasets.put_training_data),
        ("test_datasets", datasets.put_evaluation_data),
    ):
        entries = []
        for number, item in enumerate(listed(c.take(key))):
            theirs = f"{key}[{number}]"
            options = mapping(item) if isinstance(item, dict) else {"path": item}
            if prompt := _prompt_of(c, options, theirs, default):
                prompts[f"{theirs}.type" if prompt[0] == "alpaca" else theirs] = prompt
            entries += _entries(c, options, theirs)
        put(c, entries, key)
    datasets.put_held_out(c, "val_set_size")

    chosen = next((prompt for prompt in prompts.values() if prompt[0] != "alpaca"), None)
    name, jinja = chosen = chosen or next(iter(prompts.values()), default)
    for theirs, prompt in prompts.items():
        if prompt != chosen:
            c.lost[theirs] = f"one template serves all data sets, so this one lacks {prompt[0]}"
        elif name == "alpaca":
            c.lost[theirs] = ALPACA_INPUT
    if name == "alpaca" and default[0] not in ("", "alpaca"):
        c.lost["chat_template"] = "the result keeps the template that it was trained with, Alpaca's"
    if jinja and "{" in jinja:
        c.put_file("tokenizer.chat_template", ".jinja", jinja.encode(), "chat_template_jinja")
    elif jinja:
        c.put("tokenizer.chat_template", jinja, "chat_template_jinja")
    else:
        trainer.put_template(c, "chat_template", name)


def _prompt_of(
    c: Conversion, options: dict[str, Any], theirs: str, default: tuple[str, str]
) -> tuple[str, str] | None:
    """The name and the Jinja source of the template that this data set's `type` asks for."""
    kind = options.get("type", "chat_template")
    own = (str(options.pop("chat_template", "")), str(options.pop("chat_template_jinja", "")))
    if OTHER_DATA.match(str(kind)):
        c.refuse(f"{theirs}.type", str(kind))
    if "field_rejected" in options:
        c.refuse(f"{theirs}.field_rejected", "preference tuning")
    if "type" not in options:
        c.lost[f"{theirs}.type"] = "is not set, so Axolotl read token ids; here rows must be text"
    if kind == "alpaca":
        return "alpaca", ""
    if kind in ("chat_template", "sharegpt"):
        name, jinja = own if any(own) else default
        return name or "tokenizer_default", jinja
    if kind != "completion":
        c.lost[f"{theirs}.type"] = (
            "the rows are put in the chat template, in place of this prompt format; "
            "see them with `launch preview`"
        )
    return None


def _entries(c: Conversion, options: dict[str, Any], theirs: str) -> list[Entry]:
    kind = options.pop("type", None)
    options |= {key: value for key, value in mapping(kind).items() if "format" not in key}
    if kind == "completion":
        options.setdefault("field", "text")
    entries = datasets.located(c, options, theirs)
    own = {
        "columns": {part: options.pop(key) for key, part in COLUMNS.items() if key in options},
        "system": options.pop("system_prompt", None),
        "weight": options.pop("weight", None),
    }
    for entry in entries:
        entry |= {key: value for key, value in own.items() if value}
        if kind == "alpaca":
            datasets.switch_off_unread(entry, ["system", "history", "tools", "reasoning"])
    for key, value in options.items():
        if key in ("message_property_mappings", "roles"):
            if not _is_usual_mapping(value):
                c.lost[f"{theirs}.{key}"] = datasets.RENAME_IN_DATA
        elif value not in USUAL_OPTIONS.get(key, ()) and (reason := why_lost(key, value)):
            c.lost[f"{theirs}.{key}"] = reason
    return entries


def _is_usual_mapping(value: Any) -> bool:
    usual = ROLES | {"role": ROLE_KEYS, "content": CONTENT_KEYS}
    pairs = [(ours, name) for ours, theirs in mapping(value).items() for name in names(theirs)]
    return all(name == ours or name in usual.get(ours, ()) for ours, name in pairs)
