"""Loss, gradient norm and weights equal those of a plain PyTorch loop."""

from dataclasses import replace

import pytest
import torch

from tests.train.harness import plain_recipe, train_here, train_on_two_ranks
from tests.train.reference import assert_matches_plain_loop, stock_model

ARCHITECTURES = [
    ("llama", {"attention_bias": True, "mlp_bias": True}, "fused"),
    ("mistral", {"sliding_window": 12}, "fused"),
    ("qwen2", {"tie_word_embeddings": True}, "fused"),
    ("qwen3", {"use_sliding_window": True, "sliding_window": 9, "max_window_layers": 1}, "fused"),
    ("gemma", {}, "fused"),
    ("phi3", {"partial_rotary_factor": 0.5}, "fused"),
    ("granite", {"logits_scaling": 4.0}, "fused"),
    ("gpt2", {}, "packed"),
    ("opt", {}, "packed"),
    ("mamba", {}, "packed"),
    ("bloom", {}, "general"),
]


@pytest.mark.parametrize("method", ["lora", "full"])
@pytest.mark.parametrize(("model_type", "config", "path"), ARCHITECTURES)
def test_each_architecture(tmp_path, model_type, config, path, method):
    # Where a gradient is zero but for rounding, as a key's bias has, Adam makes steps of the noise.
    rate = {"learning_rate": 2e-5} if method == "full" else {}
    recipe = plain_recipe(tmp_path, model_type, config, method=method, train=rate)
    assert train_here(recipe)["path"] == path
    assert_matches_plain_loop(recipe)


SETTINGS = {
    "stage 0": {"run": {"zero": 0}, "train": {"gradient_accumulation": 2}},
    "stage 1": {"run": {"zero": 1}, "method": "full", "train": {"gradient_accumulation": 2}},
    "stage 2": {"method": "full", "train": {"gradient_accumulation": 4}},
    "stage 2, lora": {"train": {"gradient_accumulation": 3}},
    "stage 3": {"run": {"zero": 3}, "method": "full", "train": {"gradient_accumulation": 2}},
    "stage 3, lora": {"run": {"zero": 3, "recompute": "all"}},
    "offload": {"run": {"offload": True}, "method": "full", "train": {"gradient_accumulation": 2}},
    "recomputed": {"run": {"recompute": 1}, "lora": {"targets": ["v_proj", "up_proj"]}},
    "qlora": {"method": "qlora"},
}


@pytest.mark.parametrize("name", SETTINGS)
def test_each_setting_on_one_rank(tmp_path, name):
    recipe = plain_recipe(tmp_path, **SETTINGS[name])
    train_here(recipe)
    assert_matches_plain_loop(recipe)


@pytest.mark.parametrize("recompute", [0, "all"])
@pytest.mark.parametrize("target", ["k_proj", "o_proj", "gate_proj", "down_proj"])
def test_gradients_begin_at_any_step_of_the_first_layer(tmp_path, target, recompute):
    settings = {"run": {"recompute": recompute}, "lora": {"targets": [target]}}
    recipe = plain_recipe(tmp_path, "qwen3", **settings)
    assert train_here(recipe)["path"] == "fused"
    assert_matches_plain_loop(recipe)


def test_each_setting_on_two_ranks(tmp_path):
    recipes = [plain_recipe(tmp_path / name, **settings) for name, settings in SETTINGS.items()]
    train_on_two_ranks(recipes, tmp_path)
    for recipe in recipes:
        assert_matches_plain_loop(recipe)


def test_small_micro_batches_and_head_chunks_change_nothing(tmp_path):
    def cramped(plan):
        small = {"micro_batch_tokens": 50, "head_chunk": 3, "recomputed_layers": 2}
        return replace(plan, choices=replace(plan.choices, **small))

    recipe = plain_recipe(tmp_path, method="full")
    with torch.backends.mkldnn.flags(enabled=False):  # the products that other processors use
        train_here(recipe, change=cramped)
    assert_matches_plain_loop(recipe)


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
@pytest.mark.parametrize("name", ["stage 0", "stage 1", "stage 2", "stage 3, lora", "offload"])
def test_sixteen_bits_stay_close(tmp_path, name, precision):
    settings = dict(SETTINGS[name])
    settings["train"] = settings.get("train", {}) | {"precision": precision}
    recipe = plain_recipe(tmp_path, **settings)
    train_here(recipe)
    assert_matches_plain_loop(recipe, tolerance=0.05)


@pytest.mark.parametrize("model_type", ["qwen2", "gpt2"])
def test_weights_stored_in_another_dtype(tmp_path, model_type):
    recipe = plain_recipe(tmp_path, model_type, {"tie_word_embeddings": True})
    stock_model(recipe).half().save_pretrained(recipe.model)
    train_here(recipe)
    assert_matches_plain_loop(recipe)
