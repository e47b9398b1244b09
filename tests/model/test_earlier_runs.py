"""Runs that format 1 began on today's families go on as they began."""

import json

from safetensors.torch import load_file, save_file

from launcher.run.checkpoints import checkpoint_path, seal
from launcher.run.folder import RunFolder
from tests.families import family_model
from tests.model.helpers import assert_matches_stock, recipe_for, through_nf4
from tests.train.harness import stop_after, train_here


def test_adapters_named_for_the_text_model_alone_resume(tmp_path):
    recipe = recipe_for(family_model(tmp_path / "model", "qwen3_5", "float32"), tmp_path)
    train_here(recipe, stop_after(1))
    run = RunFolder(recipe.output)
    draft = checkpoint_path(run, 1).rename(tmp_path / "draft")
    tensors = load_file(state := draft / "state/optimizer.safetensors")
    for name, tensor in load_file(draft / "adapter_model.safetensors").items():
        tensors[f"master/{name.replace('.weight', '.default.weight')}"] = tensor
    save_file({name.replace("language_model.", ""): x for name, x in tensors.items()}, state)
    for name in ("adapter_model.safetensors", "manifest.json"):
        (draft / name).unlink()
    seal(run, draft, 1, keep=2)
    train_here(recipe)
    assert_matches_stock(recipe)


def test_qlora_keeps_experts_in_16_bits_if_it_began_so(tmp_path, monkeypatch):
    model = family_model(tmp_path / "model", "qwen3_moe", "float32")
    recipe = recipe_for(model, tmp_path, method="qlora")
    with monkeypatch.context() as then:
        for module in ("loading", "result"):
            then.setattr(f"launcher.train.{module}.rounds_experts", lambda _: False)
        train_here(recipe, stop_after(1))
    train_here(recipe)
    assert not json.loads((recipe.output / "final/launch.json").read_text())["rounds_experts"]
    assert_matches_stock(
        recipe, lambda: through_nf4(model, lambda name: "self_attn" in name and "proj" in name)
    )
