"""The settings of TRL's `sft` command. Where one is left out, TRL's default is written."""

from launcher.recipe.migrate import adapters, datasets, trainer
from launcher.recipe.migrate.conversion import Conversion, listed, mapping

# A TRL config does not name its trainer, but each of the others has settings that SFT lacks.
OTHER_TRAINING = {
    **dict.fromkeys(("reward_funcs", "num_generations", "max_completion_length"), "GRPO or RLOO"),
    **dict.fromkeys(("reward_model_name_or_path", "reward_model_path"), "reinforcement learning"),
    **dict.fromkeys(("teacher_model_name_or_path", "lmbda"), "distillation"),
    **dict.fromkeys(("beta", "max_prompt_length", "desirable_weight"), "preference tuning"),
    "center_rewards_coefficient": "a reward model",
}


def from_trl(c: Conversion) -> None:
    c.refuse_any(OTHER_TRAINING)
    if (task := c.text_of("lora_task_type", "CAUSAL_LM")) != "CAUSAL_LM":
        c.refuse("lora_task_type", task)
    if (loss := c.text_of("loss_type", "nll")) == "dft":
        c.lost["loss_type"] = "the loss is plain cross-entropy"
    elif not loss.endswith("nll"):
        c.refuse("loss_type", f"the {loss} loss of preference tuning")
    c.carry("model_name_or_path", "model")
    c.carry("max_length" if "max_length" in c.unread else "max_seq_length", "data.max_length", 1024)
    c.note(trainer.CUT_EXAMPLES.format("TRL"))
    c.carry("num_train_epochs", "train.epochs", 3)
    trainer.put_template(c, "chat_template_path", c.text_of("chat_template_path"))
    _put_data(c)
    if not c.flag("assistant_only_loss"):
        c.note("TRL trains on the user's turns of a conversation too; launch does not.")
    if str(c.unread.get("completion_only_loss")).lower() == "true":
        c.unneeded.append("completion_only_loss")
        c.take("completion_only_loss")
    if adapters.put_method(c, c.flag("use_peft"), c.flag("load_in_4bit")):
        adapters.put_lora(c, "lora_r", 16, 32, 0.05)
        adapters.put_targets(c, "lora_target_modules")
    trainer.put_batch(c, "per_device_train_batch_size", 8)
    trainer.put_optimizer(c, "optim")
    trainer.put_schedule(c, "lr_scheduler_type", "linear", warmup=0)
    trainer.put_trainer_settings(c, learning_rate=2e-5)


def _put_data(c: Conversion) -> None:
    entries = []
    for number, item in enumerate(listed(c.take("datasets"))):
        theirs, options = f"datasets[{number}]", mapping(item)
        entries += datasets.located(c, options, theirs)
        c.unread |= {f"{theirs}.{key}": value for key, value in options.items()}
    if not entries and (name := c.take("dataset_name")):
        where = mapping({"path": name, "name": c.take("dataset_config")})
        train = {"split": c.take("dataset_train_split", "train")}
        test = {"split": c.take("dataset_test_split", "test")}
        entries = datasets.located(c, where | train, "dataset_train_split")
        if c.unread.get("eval_strategy", "no") != "no":
            held_out = datasets.located(c, where | test, "dataset_test_split")
            datasets.put_evaluation_data(c, held_out, "dataset_test_split")
    datasets.put_training_data(c, entries, "datasets")
    datasets.put_held_out(c, "test_split_size")
    if (column := c.take("dataset_text_field", "text")) != "text":
        c.put("data.columns.text", column, "dataset_text_field")
