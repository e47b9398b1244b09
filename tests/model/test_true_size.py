"""The shipped recipes for today's models, planned at true size from their configs alone."""

from pathlib import Path

import pytest

from launcher.model.shape import model_shape
from launcher.plan.hardware import Hardware
from launcher.plan.job import Job
from launcher.plan.planner import replan
from launcher.plan.workload import Workload
from launcher.recipe import load_recipe

GIB = 2**30
RECIPES = Path(__file__).parents[2] / "recipes"
CHATS = Workload(
    1000, 2048, sequences=16, tokens=14000, shared_tokens=50, spread=1.5, most_sequences=16
)

# fmt: off
# Each recipe's config, and the billions of parameters in its language model.
MODELS = {
    "qwen3_30b_a3b_qlora": (30.5, {
        "model_type": "qwen3_moe", "hidden_size": 2048, "num_hidden_layers": 48, "head_dim": 128,
        "num_attention_heads": 32, "num_key_value_heads": 4, "moe_intermediate_size": 768,
        "num_experts": 128, "num_experts_per_tok": 8, "vocab_size": 151936}),
    "gpt_oss_20b_chat": (20.9, {
        "model_type": "gpt_oss", "num_hidden_layers": 24, "num_local_experts": 32,
        "quantization_config": {"quant_method": "mxfp4"}}),
    "qwen3_5_9b_chat": (9.0, {"model_type": "qwen3_5"}),
    "gemma4_e4b_chat": (7.5, {"model_type": "gemma4", "text_config": {
        "hidden_size": 2560, "intermediate_size": 10240, "num_hidden_layers": 42,
        "num_key_value_heads": 2, "num_kv_shared_layers": 18}}),
}
# fmt: on


@pytest.mark.parametrize("name", MODELS)
def test_each_recipe_plans_within_24_gb(name):
    billions, config = MODELS[name]
    shape = model_shape(config)
    assert round(shape.parameters / 1e9, 1) == billions
    # A card that is sold as 24 GB has about 23.5 GiB free, and `run.gpu_memory=24GB` is less.
    hardware = Hardware(1, 24 * 10**9, 32 * GIB, 1, 16, fast_bf16=True)
    plan = replan(Job(load_recipe(RECIPES / f"{name}.yaml"), shape, CHATS, hardware, 1))
    assert plan.peak <= 24 * 10**9
    assert plan.choices.path != "general"
