"""The model card in `final/`. It is meant to be published, so it holds nothing of this machine."""

import re
from pathlib import Path
from typing import Any

import yaml

from launcher.recipe import Recipe

HUB_ID = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")
LOCAL = "(local)"
WITHHELD = "(withheld)"


def model_card(recipe: Recipe, *, steps: int, merged: bool = False) -> str:
    base = _public_name(recipe.model)
    is_adapter = recipe.method != "full" and not merged
    metadata: dict[str, Any] = {
        "library_name": "peft" if is_adapter else "transformers",
        "pipeline_tag": "text-generation",
        "tags": ["sft", recipe.method],
    }
    if base != LOCAL:
        metadata["base_model"] = base
    method = {"lora": "LoRA", "qlora": "QLoRA", "full": "full"}[recipe.method]
    origin = f"`{base}`" if base != LOCAL else f"a local model, `{_folder_name(recipe.model)}`"
    use = (
        "This adapter belongs to the repaired copy of that model in its run folder. To share one "
        "self-contained model, run `launch export RUN --format merged --out FOLDER`."
        if is_adapter
        else "Load it with `AutoModelForCausalLM` and `AutoTokenizer`."
    )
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
        if isinstance(section[key], list):
            section[key] = [_public_name(source) for source in section[key]]
        elif isinstance(section[key], str):
            section[key] = _public_name(section[key])
    if tokenizer["chat_template"] not in ("auto", "alpaca", "chatml"):
        tokenizer["chat_template"] = LOCAL
    if data["system"]:
        data["system"] = WITHHELD
    return public


def _public_name(source: str) -> str:
    """A Hub id as it is, and anything else as LOCAL.

    The source may be gone by now, so only the Hub's cache can tell `org/name` from a relative path.
    """
    from huggingface_hub.constants import HF_HUB_CACHE

    if not HUB_ID.fullmatch(source) or Path(source).exists():
        return LOCAL
    cached = (f"{kind}--{source.replace('/', '--')}" for kind in ("models", "datasets"))
    return source if any(Path(HF_HUB_CACHE, name).is_dir() for name in cached) else LOCAL


def _folder_name(source: str) -> str:
    return re.sub(r"[^\w.+-]", "_", Path(source).name) or "unnamed"


def _code_block(text: str) -> str:
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return f"{fence}yaml\n{text}{fence}\n"
