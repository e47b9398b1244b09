"""Recipes for the stand-in families, and a plain loop of stock transformers and PEFT."""

import json
import shutil
from pathlib import Path

import torch
from peft import PeftConfig, PeftModel, get_peft_model

from launcher.recipe import Recipe
from tests.families import stock_model
from tests.train.harness import PLAIN, branching_data
from tests.train.reference import examples_of, summed_loss


def recipe_for(model, folder, *, train=None, repair=False, **others):
    """Six rows in two steps. Without `repair` the base is a plain copy, which saves seconds."""
    folder.mkdir(exist_ok=True)
    if not repair:
        shutil.copytree(model, folder / "run/base")
    return Recipe(
        model=str(model),
        output=folder / "run",
        data={"path": str(branching_data(folder / "data.jsonl", rows=6)), "shuffle": False},
        train=PLAIN | {"weight_decay": 0.0} | (train or {}),
        **others,
    )


def through_nf4(folder, is_rounded):
    """The stock model, with the chosen weights taken through NF4 by bitsandbytes."""
    from bitsandbytes.functional import dequantize_4bit, quantize_4bit

    model = stock_model(Path(folder), attn_implementation="eager")
    for name, weight in model.named_parameters():
        if is_rounded(name):
            packed = quantize_4bit(weight.data, quant_type="nf4", compress_statistics=True)
            weight.data = dequantize_4bit(*packed)
    return model


def metrics_of(recipe):
    lines = (recipe.output / "metrics.jsonl").read_text().splitlines()
    return [(line["loss"], line["grad_norm"]) for line in map(json.loads, lines)]


def assert_matches_stock(recipe, base=None, tolerance=1e-4):
    """Each step's loss and gradient norm, and the result's logits as stock libraries load it.

    `base` makes the fp32 model that the run should have computed with.
    """
    base = base or (lambda: stock_model(recipe.output / "base", attn_implementation="eager"))
    final, model = recipe.output / "final", base()
    if recipe.method == "full":
        ours = stock_model(final, attn_implementation="eager")
    else:
        ours = PeftModel.from_pretrained(base(), final)
        config = PeftConfig.from_pretrained(final)
        config.inference_mode, config.base_model_name_or_path = False, None
        torch.manual_seed(recipe.train.seed)
        model = get_peft_model(model, config)
    model.config.get_text_config().use_cache = False
    trained = [weight for weight in model.parameters() if weight.requires_grad]
    optimizer = torch.optim.AdamW(trained, lr=recipe.learning_rate, weight_decay=0.0)
    examples, size = list(examples_of(recipe)), recipe.train.global_batch_size
    expected = []
    for first in range(0, len(examples), size):
        batch = examples[first : first + size]
        targets = sum(int((labels != -100).sum()) for _, labels in batch)
        loss = sum(summed_loss(model, ids, labels) for ids, labels in batch) / targets
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(trained, recipe.train.max_grad_norm)
        expected.append((loss.item(), norm.item()))
        optimizer.step()
        optimizer.zero_grad()
    torch.testing.assert_close(metrics_of(recipe), expected, rtol=tolerance, atol=0)
    with torch.no_grad():
        logits, reference = (
            each(input_ids=examples[0][0], use_cache=False).logits for each in (ours, model)
        )
    torch.testing.assert_close(logits, reference, rtol=0, atol=20 * tolerance)
