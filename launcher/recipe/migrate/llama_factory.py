"""LLaMA-Factory's settings. Where one is left out, LLaMA-Factory's default is written."""

from pathlib import Path
from typing import Any

from launcher.recipe.document import read_document
from launcher.recipe.migrate import adapters, datasets, trainer
from launcher.recipe.migrate.conversion import Conversion, mapping, names, read_json
from launcher.recipe.migrate.datasets import CONTENT_KEYS, ROLE_KEYS, ROLES, Entry

NOT_TRAINING = {"export_dir": "an export", "infer_backend": "inference"}
COLUMNS = {"query": "input"} | {
    part: part for part in ("prompt", "response", "history", "messages", "system", "tools")
}
USUAL_TAGS = {f"{role}_tag": spellings for role, spellings in ROLES.items()} | {
    "observation_tag": ROLES["tool"],
    "role_tag": ROLE_KEYS,
    "content_tag": CONTENT_KEYS,
}
JOINED_INPUT = "A row's input follows its instruction after a blank line; {} put {} between them."
OTHER_BITS = "`method: qlora` has 4 bits, and `train.precision: int8` has 8"
SAMPLED = "`limit` takes the first rows and repeats none, where LLaMA-Factory drew them at random"


def from_llama_factory(c: Conversion) -> None:
    c.refuse_any(NOT_TRAINING)
    if (stage := c.text_of("stage", "sft")) != "sft":
        c.refuse("stage", {"pt": "pretraining", "rm": "a reward model"}.get(stage, stage))
    if not c.flag("do_train", default=not c.flag("do_predict")):
        c.refuse("do_train", "evaluation or prediction")
    c.carry("model_name_or_path", "model")
    adapters.put_earlier_adapter(c, "adapter_name_or_path", c.take("adapter_name_or_path"))
    added = [*names(c.take("add_tokens")), *names(c.take("add_special_tokens"))]
    c.put("tokenizer.add_tokens", added, "add_tokens")
    c.carry("default_system", "data.system")
    c.put("data.shuffle", not c.flag("disable_shuffling"), "disable_shuffling")
    _put_prompt_and_length(c)
    _put_method(c)
    _put_data(c)
    trainer.put_batch(c, "per_device_train_batch_size", 8)
    trainer.put_optimizer(c, "optim")
    trainer.put_schedule(c, "lr_scheduler_type", "linear", warmup=0)
    trainer.put_trainer_settings(c, learning_rate=5e-5)


def _put_prompt_and_length(c: Conversion) -> None:
    trainer.put_template(c, "template", c.text_of("template"))
    if "enable_thinking" in c.unread:
        thinks = c.flag("enable_thinking")
        c.put("tokenizer.chat_template_kwargs", {"enable_thinking": thinks}, "enable_thinking")
        if not thinks:
            c.note("With enable_thinking off, LLaMA-Factory also removed reasoning from the data.")
    c.carry("cutoff_len", "data.max_length", 2048)
    c.note(trainer.CUT_EXAMPLES.format("LLaMA-Factory"))
    c.carry("num_train_epochs", "train.epochs", 3)


def _put_method(c: Conversion) -> None:
    kind, bits = c.text_of("finetuning_type", "lora"), c.text_of("quantization_bit")
    if kind not in ("lora", "full"):
        c.lost["finetuning_type"] = f"{kind} is not offered, so this recipe uses LoRA"
    if bits not in ("", "4"):
        c.lost["quantization_bit"] = OTHER_BITS
    if c.text_of("quantization_method", "bnb") not in ("bnb", "bitsandbytes"):
        c.lost["quantization_method"] = "4-bit weights are bitsandbytes' NF4"
    if adapters.put_method(c, kind != "full", bits == "4"):
        adapters.put_lora(c, "lora_rank", 8, None, 0)
        c.unread.setdefault("lora_target", "all")
        adapters.put_targets(c, "lora_target")


def _put_data(c: Conversion) -> None:
    """A config names its data sets, and dataset_info.json says where and what they are."""
    folder, limit = c.text_of("dataset_dir", "data"), c.number("max_samples")
    index = c.find(f"{folder}/dataset_info.json")
    known = read_json(index)
    for key, put in (
        ("dataset", datasets.put_training_data),
        ("eval_dataset", datasets.put_evaluation_data),
    ):
        entries = []
        for name in names(c.take(key)):
            info = {"hf_hub_url": name} if folder == "ONLINE" else mapping(known.get(name))
            if not info.keys() & {"file_name", "hf_hub_url"}:
                c.lost[f"{key} {name}"] = f"{index} gives no file or Hub id for it; add its path"
                continue
            entries.append(entry := _entry(c, name, info, index.parent))
            if limit:
                entry["limit"] = min(limit, entry.get("limit", limit))
        put(c, entries, key)
    datasets.put_held_out(c, "val_size")


def _entry(c: Conversion, name: str, info: dict[str, Any], folder: Path) -> Entry:
    columns = mapping(info.get("columns"))
    if info.get("ranking") or "kto_tag" in columns:
        c.refuse(f"dataset {name}", "preference tuning")
    entry: Entry = {"path": str(folder / str(info.get("file_name")))}
    if repository := info.get("hf_hub_url"):
        entry["path"] = datasets.hub_path(
            repository, info.get("subset"), info.get("split", "train")
        )
    if named := {COLUMNS[part]: columns[part] for part in columns if part in COLUMNS}:
        entry["columns"] = named
    unread = ["system", "tools"]
    if info.get("formatting", "alpaca") == "alpaca":
        unread += ["history", "reasoning"] + ["input"] * bool(columns)
        if "query" in columns or not columns:
            c.note(JOINED_INPUT.format("LLaMA-Factory", "one line break"))
    datasets.switch_off_unread(entry, unread)
    for part in columns.keys() - COLUMNS:
        c.lost[f"{name}.{part}"] = "only text is trained on, so rows with media are refused"
    if any(tag not in USUAL_TAGS.get(key, ()) for key, tag in mapping(info.get("tags")).items()):
        c.lost[f"{name}.tags"] = datasets.RENAME_IN_DATA
    if isinstance(count := info.get("num_samples"), int):
        entry["limit"] = count
        c.lost[f"{name}.num_samples"] = SAMPLED
    if "folder" in info:
        c.lost[f"{name}.folder"] = (
            "the whole data set is read; download this folder to read only it"
        )
    return entry


def from_llama_factory_v1(c: Conversion) -> None:
    """The format of `llamafactory.v1`, whose trainer is its own and not transformers'."""
    peft = mapping(c.take("peft_config"))
    kind = peft.pop("name", None)
    c.unread |= peft
    c.refuse_any(NOT_TRAINING)
    if (model_class := c.text_of("model_class", "llm")) != "llm":
        c.refuse("model_class", f"a model of class {model_class}")
    c.carry("model", "model")
    adapters.put_earlier_adapter(c, "adapter_name_or_path", c.take("adapter_name_or_path"))
    c.unread.setdefault("template", "qwen3_nothink")
    _put_prompt_and_length(c)
    bits = str(mapping(c.take("quant_config")).get("quantization_bit", ""))
    if bits not in ("", "4"):
        c.lost["quant_config"] = OTHER_BITS
    if kind not in (None, "lora"):
        c.lost["peft_config"] = f"{kind} is not offered, so this recipe uses LoRA"
    if adapters.put_method(c, bool(kind), bits == "4"):
        adapters.put_lora(c, "r", 8, 16, 0.05)
        c.unread.setdefault("target_modules", "all")
        adapters.put_targets(c, "target_modules")
    datasets.put_training_data(c, _v1_entries(c, "train_dataset"), "train_dataset")
    datasets.put_evaluation_data(c, _v1_entries(c, "eval_dataset"), "eval_dataset")
    if "global_batch_size" in c.unread:
        c.carry("global_batch_size", "train.global_batch_size")
        c.unneeded += ["micro_batch_size"] * bool(c.take("micro_batch_size"))
    else:
        trainer.put_batch(c, "micro_batch_size", 1)
    trainer.put_schedule(c, "lr_scheduler", "constant", warmup=0)
    c.unread.setdefault("weight_decay", 0.01)  # torch's own, as it passes none
    trainer.put_trainer_settings(c, learning_rate=1e-4)


def _v1_entries(c: Conversion, key: str) -> list[Entry]:
    """The value is a data set, or a YAML file that lists several."""
    location = c.text_of(key)
    if not location.endswith(".yaml"):
        return datasets.located(c, {"path": location}, key)
    if not (index := c.find(location)).is_file():
        c.lost[key] = f"{location} was not found; put the data sets that it lists in data.path"
        return []
    entries = []
    for name, item in mapping(read_document(index).value).items():
        info = mapping(item)
        if (converter := info.pop("converter", None)) == "pair":
            c.refuse(f"{key} {name}", "preference tuning")
        if converter == "alpaca":
            c.note(JOINED_INPUT.format("LLaMA-Factory v1", "nothing"))
        if info.pop("source", None) == "local":
            info["path"] = c.find(str(info.get("path")))
        own = {"limit": info.pop("size", None), "weight": info.pop("weight", None)}
        if own["limit"]:
            c.lost[f"{name}.size"] = SAMPLED
        entries += [entry | mapping(own) for entry in datasets.located(c, info, name)]
        c.unread |= {f"{name}.{option}": value for option, value in info.items()}
    return entries
