"""Wrappers, hybrids and mixtures train as a plain loop does, and come back as they were brought."""

import json

import pytest
import torch
import transformers
from peft import PeftModel
from safetensors.torch import load_file, save_file

from launcher.model.shape import model_shape
from launcher.train.loading import load_objective
from tests.families import family_model, stock_model
from tests.model.helpers import assert_matches_stock, metrics_of, recipe_for, through_nf4
from tests.tiny import tiny_model
from tests.train.harness import planned, train_here, train_on_two_ranks

ALL_THREE = "qwen3_5_moe"  # a wrapper around a hybrid mixture
FULL = {"method": "full", "train": {"learning_rate": 2e-5}}
SETTINGS = {
    "lora": {},
    "qlora": {"method": "qlora"},
    "full": FULL,
    "stage 3, lora": {"run": {"zero": 3, "recompute": "all"}},
    "stage 3, full": FULL | {"run": {"zero": 3}},
}


def base_of(recipe):
    def is_rounded(name):
        matrix = "proj" in name and "language_model.layers" in name
        return recipe.method == "qlora" and matrix

    return lambda: through_nf4(recipe.model, is_rounded)


@pytest.mark.parametrize("name", ["qlora", "full", "stage 3, full"])
def test_stopped_and_resumed(tmp_path, name):
    recipe = recipe_for(family_model(tmp_path / "model", ALL_THREE), tmp_path, **SETTINGS[name])
    train_here(recipe, stop=lambda: True)
    train_here(recipe)
    assert_matches_stock(recipe, base_of(recipe))


def test_two_ranks(tmp_path):
    model = family_model(tmp_path / "model", ALL_THREE)
    names = ["lora", "full", "stage 3, lora"]
    recipes = [recipe_for(model, tmp_path / name, **SETTINGS[name]) for name in names]
    train_on_two_ranks(recipes, tmp_path)
    for recipe in recipes:
        assert_matches_stock(recipe, base_of(recipe))


@pytest.mark.parametrize(("family", "zero"), [("gemma3", 2), ("qwen3_moe", 3)])
def test_a_full_run_keeps_the_sources_tensors_and_files(tmp_path, family, zero):
    model = family_model(tmp_path / "model", family)
    source = load_file(model / "model.safetensors") | {"mtp.fc.weight": torch.randn(8, 8)}
    save_file(source, model / "model.safetensors", {"format": "pt"})
    recipe = recipe_for(model, tmp_path, method="full", run={"zero": zero}, repair=True)
    train_here(recipe)
    final = recipe.output / "final"
    result = load_file(final / "model.safetensors")
    assert result.keys() == source.keys()
    for name, tensor in source.items():
        is_frozen = any(part in name for part in ("vision", "projector", "mtp"))
        assert result[name].float().equal(tensor.float()) == is_frozen, name
    assert all((final / path.name).exists() for path in model.glob("*processor*"))
    ours, theirs = (json.loads((each / "config.json").read_text()) for each in (final, model))
    assert ours["architectures"] == theirs["architectures"]


def test_towers_are_never_loaded(tmp_path):
    run, plan = planned(recipe_for(family_model(tmp_path / "model", "gemma4"), tmp_path))
    objective = load_objective(run.base, plan, torch.device("cpu"))
    held = sum(weight.numel() for weight in objective.parameters() if not weight.requires_grad)
    assert held == plan.job.shape.parameters < stock_model(run.base).num_parameters()


def test_dropout_reaches_the_experts_adapters_and_peft_still_loads_them(tmp_path):
    model, norms = family_model(tmp_path / "model", "qwen3_moe"), []
    for rate in (0.0, 0.5):
        lora = {"dropout": rate, "targets": ["experts"]}
        recipe = recipe_for(model, tmp_path / str(rate), lora=lora)
        train_here(recipe)
        norms.append(metrics_of(recipe)[0][1])
    assert norms[1] != pytest.approx(norms[0], rel=0.01)
    PeftModel.from_pretrained(stock_model(model), recipe.output / "final")


def test_nemotron_h_trains_on_the_default_targets(tmp_path):
    sizes = {"mamba_num_heads": 4, "mamba_head_dim": 16, "n_groups": 1, "ssm_state_size": 8}
    sizes |= {"moe_intermediate_size": 32, "moe_shared_expert_intermediate_size": 32}
    layers = {"layers_block_type": ["mamba", "moe", "attention"], "chunk_size": 16}
    recipe = recipe_for(tiny_model(tmp_path / "model", "nemotron_h", **sizes, **layers), tmp_path)
    train_here(recipe)
    assert_matches_stock(recipe)


def test_a_resumed_run_keeps_the_adapters_that_it_began_with(tmp_path, monkeypatch):
    """Format 1 has PEFT's own `all-linear`: the routers too, and other ranks on the experts."""
    from peft import LoraConfig, get_peft_model

    from launcher.train.adapters import PLACEMENT

    recipe = recipe_for(family_model(tmp_path / "model", "qwen3_moe"), tmp_path)
    config = LoraConfig(r=16, lora_alpha=32, target_modules="all-linear")
    get_peft_model(stock_model(tmp_path / "model"), config)
    with monkeypatch.context() as patch:
        placement = {key: getattr(config, key) for key in PLACEMENT}
        patch.setattr("launcher.train.adapters._placement", lambda *_: placement)
        train_here(recipe, stop=lambda: True)
    train_here(recipe)
    assert "gate.weight" in (recipe.output / "final/adapter_config.json").read_text()
    assert_matches_stock(recipe)


def test_a_wrapper_keeps_a_module_that_caps_its_logits():
    if "inkling2" not in transformers.CONFIG_MAPPING:
        pytest.skip(f"transformers {transformers.__version__} has no Inkling 2")
    shape = model_shape({"model_type": "inkling2"})
    assert shape.model.model.vision_tower is None
    assert shape.model.logit_softcap is not None


def test_a_family_that_multiplies_its_logits_stays_on_the_packed_path(tmp_path):
    model = tiny_model(tmp_path / "model", "hyperclovax", logits_scaling=0.125)
    recipe = recipe_for(model, tmp_path)
    assert train_here(recipe)["path"] == "packed"
    assert_matches_stock(recipe)


def test_stock_peft_loads_every_adapter_of_a_family_whose_names_it_would_mangle(tmp_path):
    if "laguna" not in transformers.CONFIG_MAPPING:
        pytest.skip(f"transformers {transformers.__version__} has no Laguna")
    sizes = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
    model = tiny_model(tmp_path / "model", "laguna", shared_expert_intermediate_size=32, **sizes)
    recipe = recipe_for(model, tmp_path)
    train_here(recipe)
    loaded = PeftModel.from_pretrained(stock_model(model), recipe.output / "final")
    assert {bool(x.any()) for name, x in loaded.named_parameters() if "lora_B" in name} == {True}
