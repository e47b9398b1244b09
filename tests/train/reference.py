"""Training as plainly as it can be written: stock libraries, one example at a time."""

import json
from dataclasses import dataclass
from pathlib import Path

import torch
from peft import LoraConfig, PeftModel, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer, BitsAndBytesConfig


@dataclass
class Outcome:
    losses: list
    norms: list
    weights: dict


def examples_of(recipe):
    """Ids and labels of `messages` rows that end in their only answer."""
    tokenizer = AutoTokenizer.from_pretrained(recipe.model)
    for line in Path(recipe.data.path).read_text().splitlines():
        turns = json.loads(line)["messages"]
        prompt = tokenizer.apply_chat_template(
            turns[:-1], add_generation_prompt=True, return_dict=False
        )
        answer = tokenizer.encode(turns[-1]["content"] + "<|im_end|>", add_special_tokens=False)
        yield torch.tensor([prompt + answer]), torch.tensor([[-100] * len(prompt) + answer])


def summed_loss(model, ids, labels):
    logits = model(input_ids=ids.to(model.device)).logits[0, :-1].float()
    return torch.nn.functional.cross_entropy(logits.cpu(), labels[0, 1:], reduction="sum")


def stock_model(recipe, folder=None):
    options = {"dtype": torch.float32, "attn_implementation": "eager"}
    if recipe.method == "qlora":
        options["quantization_config"] = BitsAndBytesConfig(
            load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True
        )
    return AutoModelForCausalLM.from_pretrained(folder or recipe.model, **options).train()


def trained_weights(model):
    named = model.named_parameters()
    return {name: weight.detach().cpu() for name, weight in named if weight.requires_grad}


def plain_loop(recipe, rows=None):
    """For recipes with a constant rate, no warm-up and no shuffling."""
    model = stock_model(recipe)
    if recipe.method != "full":
        torch.manual_seed(recipe.train.seed)
        is_mamba = model.config.model_type == "mamba"
        config = LoraConfig(
            r=recipe.lora.rank,
            lora_alpha=recipe.lora.alpha,
            target_modules=["in_proj", "x_proj"] if is_mamba else recipe.lora.targets,
            trainable_token_indices=rows,
        )
        model = get_peft_model(model, config)
    trained = [weight for weight in model.parameters() if weight.requires_grad]
    groups = [
        {"params": [w for w in trained if w.dim() > 1], "weight_decay": recipe.train.weight_decay},
        {"params": [w for w in trained if w.dim() == 1], "weight_decay": 0.0},
    ]
    optimizer = torch.optim.AdamW(groups, lr=recipe.learning_rate)
    examples, size = list(examples_of(recipe)), recipe.train.global_batch_size
    losses, norms = [], []
    for first in int(recipe.train.epochs) * list(range(0, len(examples), size)):
        batch = examples[first : first + size]
        targets = sum(int((labels != -100).sum()) for _, labels in batch)
        losses.append(0.0)
        for ids, labels in batch:
            loss = summed_loss(model, ids, labels) / targets
            loss.backward()
            losses[-1] += loss.item()
        norms.append(torch.nn.utils.clip_grad_norm_(trained, recipe.train.max_grad_norm).item())
        optimizer.step()
        optimizer.zero_grad()
    return Outcome(losses, norms, trained_weights(model))


def outcome_of_run(recipe):
    """What a finished run left, read with stock libraries."""
    final = recipe.output / "final"
    if recipe.method == "full":
        model = stock_model(recipe, final)
    else:
        model = PeftModel.from_pretrained(stock_model(recipe), final, is_trainable=True)
    lines = (recipe.output / "metrics.jsonl").read_text().splitlines()
    metrics = [json.loads(line) for line in lines]
    losses, norms = ([line[key] for line in metrics] for key in ("loss", "grad_norm"))
    return Outcome(losses, norms, trained_weights(model))


def assert_matches_plain_loop(recipe, tolerance=1e-4, rows=None):
    ours, expected = outcome_of_run(recipe), plain_loop(recipe, rows)
    assert expected.weights
    torch.testing.assert_close(ours.losses, expected.losses, rtol=tolerance, atol=0)
    torch.testing.assert_close(ours.norms, expected.norms, rtol=tolerance, atol=0)
    torch.testing.assert_close(ours.weights, expected.weights, rtol=0, atol=tolerance)
