"""The model card in `final/`. It is meant to be published, so it holds nothing of this machine."""

import re
from pathlib import Path
from typing import Any

import yaml

from launcher.hub import HUB_ID
from launcher.recipe import Recipe

LOCAL = "(local)"
WITHHELD = "(withheld)"


# By where the card lies.
ADAPTER_USE = {
    "run": "This adapter belongs to the repaired copy of that model in its run folder. To share "
    "it, run `launch export RUN --format adapter --out FOLDER`, or `--format merged`.",
    "adapter": "Put it on that model with PEFT, and use the tokenizer in this folder.",
}
MODEL_USE = "Load it, and its tokenizer, with transformers."


def model_card(recipe: Recipe, *, steps: int, place: str = "run", model: str | None = None) -> str:
    """`model` is the one that an exported adapter goes onto, which need not be the recipe's."""
    model = model or recipe.model
    base = _public_name(model)
    is_adapter = recipe.method != "full" and place != "merged"
    metadata: dict[str, Any] = {
        "library_name": "peft" if is_adapter else "transformers",
        "pipeline_tag": "text-generation",
        "tags": ["sft", recipe.method],
    }
    if base != LOCAL:
        metadata["base_model"] = base
    method = {"lora": "LoRA", "qlora": "QLoRA", "full": "full"}[recipe.method]
    origin = f"`{base}`" if base != LOCAL else f"a local model, `{_folder_name(model)}`"
    use = ADAPTER_USE[place] if is_adapter else MODEL_USE
    settings = yaml.safe_dump(_public_recipe(recipe), sort_keys=False, allow_unicode=True)
    return (
        f"---\n{yaml.safe_dump(metadata)}---\n\n"
        "# Fine-tuned model\n\n"
        f"A {method} fine-tune of {origin}, trained with `launch` for {steps:,} steps of "
        f"{recipe.train.global_batch_size} examples. Prompt it through its chat template.\n\n"
        f"{use}\n\n"
        "## Recipe\n\nLocal paths, the system prompt and cluster settings are left out.\n\n"
        f"{_code_block(settings)}"
    )


def _public_recipe(recipe: Recipe) -> dict[str, Any]:
    # Only what decides the result is listed: a section added later stays private until named here.
    sections = {"model", "method", "tokenizer", "data", "train"}
    if recipe.method != "full":
        sections.add("lora")
    public = recipe.model_dump(mode="json", include=sections, warnings=False)
    data, tokenizer = public["data"], public["tokenizer"]
    public["model"] = _public_name(recipe.model)
    public["train"]["learning_rate"] = recipe.learning_rate
    for section, key in ((data, "path"), (data, "eval"), (tokenizer, "path")):
        section[key] = _public_paths(section[key])
    if tokenizer["chat_template"] not in ("auto", "alpaca", "chatml"):
        tokenizer["chat_template"] = LOCAL
    entries = data["path"] if isinstance(data["path"], list) else []
    for section in (data, *entries):
        if isinstance(section, dict) and section["system"]:
            section["system"] = WITHHELD
    for key, value in tokenizer["chat_template_kwargs"].items():
        if not isinstance(value, bool | int | float):  # text may be a prompt, or a document
            tokenizer["chat_template_kwargs"][key] = WITHHELD
    return public


def _public_paths(value: Any) -> Any:
    """A path, a list of paths, or an entry of a mixture."""
    if isinstance(value, list):
        return [_public_paths(item) for item in value]
    if isinstance(value, dict):
        return value | {"path": _public_name(value["path"])}
    return _public_name(value) if isinstance(value, str) else value


def _public_name(name: str) -> str:
    """A Hub id as it is, and anything else as LOCAL.

    The files may be gone by now, so only the Hub's cache can tell `org/name` from a relative path.
    """
    from huggingface_hub.constants import HF_HUB_CACHE

    if not HUB_ID.fullmatch(name) or Path(name).exists():
        return LOCAL
    cached = (f"{kind}--{name.replace('/', '--')}" for kind in ("models", "datasets"))
    return name if any(Path(HF_HUB_CACHE, folder).is_dir() for folder in cached) else LOCAL


def _folder_name(name: str) -> str:
    return re.sub(r"[^\w.+-]", "_", Path(name).name) or "unnamed"


def _code_block(text: str) -> str:
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return f"{fence}yaml\n{text}{fence}\n"
