"""The kernels and the paths that only a GPU has. Run with LAUNCH_TEST_GPU=1."""

import json
import subprocess
import sys
from dataclasses import replace

import pytest
import torch
import yaml

from launcher.train.layers.chunks import depth_first
from launcher.train.layers.compiler import use_compiler
from tests.train.harness import plain_recipe, stop_after, train_here, train_without_recompiling
from tests.train.reference import assert_matches_plain_loop
from tests.train.test_attention import RULES, assert_attention_is_exact
from tests.train.test_delta import assert_delta_rule_is_exact
from tests.train.test_gpu_logic import assert_graphs_change_no_gradient
from tests.train.test_paths import assert_adapters_match_peft

pytestmark = pytest.mark.skipif(
    not torch.cuda.is_available(), reason="needs a GPU and LAUNCH_TEST_GPU=1"
)
BF16 = {"precision": "bf16"}
SETTINGS = {
    "fp32": ({"method": "full"}, "fused", 1e-4),
    "lora": ({"train": BF16 | {"gradient_accumulation": 2}}, "fused", 0.05),
    "qlora": ({"train": BF16, "method": "qlora"}, "fused", 0.05),
    "full": ({"train": BF16, "method": "full"}, "fused", 0.05),
    "fp16": ({"train": {"precision": "fp16"}}, "fused", 0.05),
    "offload": (
        {"train": BF16 | {"gradient_accumulation": 2}, "method": "full", "run": {"offload": True}},
        "fused",
        0.05,
    ),
    "stage 3": ({"train": BF16, "method": "full", "run": {"zero": 3}}, "packed", 0.05),
    "qwen3": ({"train": BF16, "model_type": "qwen3"}, "fused", 0.05),
    "int8": ({"train": {"precision": "int8"}}, "fused", 0.1),
    "gpt2": ({"train": BF16, "model_type": "gpt2"}, "packed", 0.05),
    "bloom": ({"train": BF16, "model_type": "bloom"}, "general", 0.05),
}


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()  # a run has one model, and this process has many


@pytest.mark.parametrize("name", RULES)
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float16, 0.02), (torch.float32, 1e-3)])
def test_attention_on_random_trees(name, dtype, tolerance):
    use_compiler(name == "cap")
    for seed in range(12):
        assert_attention_is_exact(seed, RULES[name], "cuda", dtype, tolerance)


@pytest.mark.parametrize("name", SETTINGS)
def test_a_stopped_and_resumed_run_matches_the_plain_loop(tmp_path, name):
    settings, path, tolerance = SETTINGS[name]
    recipe = plain_recipe(tmp_path, **settings)
    train_here(recipe, stop_after(1))
    plan = train_here(recipe)
    assert (plan["device"], plan["path"]) == ("gpu", path)
    assert plan["graphs"] == (name in ("lora", "qlora", "qwen3", "int8"))
    assert_matches_plain_loop(recipe, tolerance)


@pytest.mark.parametrize("family", ["gemma2", "gemma4", "qwen3_5", "gpt_oss", "lfm2"])
def test_adapter_gradients_in_bf16(tmp_path, family):
    # gpt-oss's routing flips under rounding, and stock Gemma 4 in bf16 is itself 0.53 from fp32.
    tolerance = 0.5 if family in ("gpt_oss", "gemma4") else 0.2
    assert_adapters_match_peft(tmp_path, family, "bf16", tolerance)


@pytest.mark.parametrize(
    ("family", "choices"),
    [
        ("qwen3", {"share_prefixes": False}),
        ("qwen3", {"share_prefixes": True, "recomputed_layers": 1}),
        ("qwen3_5", {"share_prefixes": True}),
    ],
)
def test_cuda_graphs_change_no_gradient(tmp_path, family, choices):
    assert_graphs_change_no_gradient(tmp_path, family, "bf16", 0.05, **choices)


def test_the_delta_rules_kernels():
    for seed in range(8):
        assert_delta_rule_is_exact(depth_first, seed, "cuda", torch.float16, 0.01)


def test_offloaded_activations_and_new_shapes_without_recompiling(tmp_path):
    def offloaded(plan):
        choices = replace(plan.choices, recomputed_layers=2, offload_activations=True, graphs=False)
        return replace(plan, choices=choices)

    recipe = plain_recipe(tmp_path, train=BF16)
    train_without_recompiling(recipe, offloaded)
    assert_matches_plain_loop(recipe, 0.05)


def test_forward_and_backward_never_wait_for_the_gpu(tmp_path, monkeypatch):
    from launcher.train.engine.base import Engine

    accumulate, checked = Engine.accumulate, []

    def strict(self, batch, weight, is_last):
        torch.cuda.set_sync_debug_mode("default" if is_last else "error")
        checked.append(not is_last)
        try:
            return accumulate(self, batch, weight, is_last)
        finally:
            torch.cuda.set_sync_debug_mode("default")

    monkeypatch.setattr(Engine, "accumulate", strict)
    train_here(plain_recipe(tmp_path, train=BF16 | {"gradient_accumulation": 2}))
    assert any(checked)


@pytest.mark.parametrize("method", ["lora", "qlora"])
def test_the_launch_and_chat_commands(tmp_path, method):
    recipe = plain_recipe(tmp_path, method=method, train={"precision": "auto"})
    (tmp_path / "recipe.yaml").write_text(yaml.safe_dump(recipe.model_dump(mode="json")))
    subprocess.run([sys.executable, "-m", "launcher", tmp_path / "recipe.yaml"], check=True)
    assert json.loads((recipe.output / "plan.json").read_text())["device"] == "gpu"
    assert_matches_plain_loop(recipe, 0.05)
    chat = [sys.executable, "-m", "launcher", "chat", recipe.output, "--prompt", "river"]
    assert subprocess.run([*chat, "--max-tokens", "8"], check=True, capture_output=True).stdout
