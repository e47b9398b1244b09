"""Plans for LLaMA-7B at true size, from its dimensions alone."""

from dataclasses import replace
from pathlib import Path

import pytest

from launcher.errors import LaunchError
from launcher.model.shape import model_shape
from launcher.plan.hardware import Hardware
from launcher.plan.job import Job
from launcher.plan.planner import replan, why_8bit
from launcher.plan.workload import Workload, measure_workload
from launcher.recipe import load_recipe
from tests.train.harness import changed, plain_recipe, prepare

GIB = 2**30
RECIPES = Path(__file__).parents[2] / "recipes"
CONFIG = {
    "model_type": "llama",
    "hidden_size": 4096,
    "intermediate_size": 11008,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "vocab_size": 32000,
}
ALPACA = Workload(
    6500, 1400, sequences=8, tokens=1600, shared_tokens=200, spread=1.6, most_sequences=8
)


@pytest.fixture(scope="module")
def shape():
    return model_shape(CONFIG)


def job(shape, name="llama7b_sft", *overrides, work=ALPACA, gpus=1, card=23.5, host=256):
    hardware = Hardware(gpus, int(card * GIB), host * GIB, max(1, gpus), 16, fast_bf16=True)
    return Job(
        load_recipe(RECIPES / f"{name}.yaml", overrides), shape, work, hardware, max(1, gpus)
    )


def one_sequence(tokens):
    return Workload(
        10, tokens, sequences=1, tokens=tokens, shared_tokens=0, spread=1, most_sequences=1
    )


def test_the_published_parameter_counts(shape):
    assert shape.parameters == 6_738_415_616
    assert job(shape, "llama7b_sft", "lora.rank=16").trained == 39_976_960
    assert job(shape, "llama7b_sft", "lora.rank=8", "lora.targets=[q_proj,v_proj]").trained == 2**22


@pytest.mark.parametrize("name", ["llama7b_sft", "llama7b_qlora", "llama7b_full"])
def test_each_shipped_recipe_fits_24_gb_and_only_full_offloads(shape, name):
    plan = replan(job(shape, name))
    assert plan.peak <= 23.5 * GIB
    assert plan.choices.offload == (name == "llama7b_full")


def test_tensor_bytes_agree_with_a_fake_tensor_trace(shape):
    """torch's MemTracker gives 14.3 GiB for LoRA on 2,048 tokens with every layer recomputed."""
    plan = replan(job(shape, "llama7b_sft", "run.recompute=all", work=one_sequence(2048)))
    parts = plan.device_memory
    tensors = plan.peak - parts["reserve"] - parts["ZeRO buffers"]
    assert tensors == pytest.approx(14.3 * GIB, rel=0.03)


def test_less_memory_costs_recomputation_then_offloaded_activations(shape):
    plans = [replan(job(shape, work=one_sequence(n))).choices for n in (2048, 8192, 32768)]
    assert plans[0].recomputed_layers == 0 < plans[1].recomputed_layers < 32
    assert [choices.offload_activations for choices in plans] == [False, False, True]


def test_every_plan_keeps_to_its_budget(shape):
    for card in range(17, 60, 3):
        assert replan(job(shape, card=card)).peak <= card * GIB


def test_full_without_host_memory_is_refused_with_ways_out(shape):
    with pytest.raises(LaunchError, match=r"(?s)host memory.*--lora_rank 16.*method=qlora"):
        replan(job(shape, "llama7b_full", host=32))


def test_auto_is_exact_adamw_where_that_fits_and_else_has_8_bit_moments(shape):
    exact, lean = (replan(job(shape, "llama7b_full", host=host)) for host in (96, 58))
    assert [plan.choices.optimizer for plan in (exact, lean)] == ["adamw", "adamw_8bit"]
    assert "exact AdamW needs 92.9 GiB of host memory" in why_8bit(lean)
    sizes = [(p.host_memory["optimizer"], p.checkpoint_bytes) for p in (exact, lean)]
    assert [[round(n / shape.parameters, 1) for n in pair] for pair in sizes] == [[14, 12], [8, 6]]


def test_a_resumed_run_keeps_its_optimizer_or_is_told_how_to_change_it(shape):
    ample = replace(job(shape, "llama7b_full"), kept_optimizer="adamw_8bit")
    assert replan(ample).choices.optimizer == "adamw_8bit"
    with pytest.raises(LaunchError, match=r"fit:\n  train.optimizer=adamw_8bit"):
        replan(replace(job(shape, "llama7b_full", host=58), kept_optimizer="adamw"))


def test_two_cards_share_the_offloaded_state(shape):
    plan = replan(job(shape, "llama7b_full", gpus=2, host=62))
    assert (plan.choices.optimizer, plan.choices.zero) == ("adamw_8bit", 2)


def test_a_small_card_is_told_of_qlora_and_the_method_is_never_changed(shape):
    with pytest.raises(
        LaunchError, match=r"(?s)per GPU.*fit:\n  train.precision=int8\n  method=qlora$"
    ):
        replan(job(shape, card=11))


def test_eight_cards_shard_a_full_run_without_offload(shape):
    plan = replan(job(shape, "llama7b_full", "run.offload=auto", gpus=8, card=39))
    assert not plan.choices.offload


def test_an_older_card_gets_fp16(shape):
    modern = job(shape)
    older = replace(modern, hardware=replace(modern.hardware, fast_bf16=False))
    assert [replan(each).choices.precision for each in (modern, older)] == ["bf16", "fp16"]


def test_length_dependent_rope_keeps_sequences_apart(shape):
    rope = {"rope_scaling": {"type": "dynamic", "factor": 2.0}, "max_position_embeddings": 1024}
    scaled = model_shape(CONFIG | rope)
    assert replan(job(scaled)).choices.micro_batch_tokens == 1


def test_length_dependent_rope_is_found_in_one_type_of_layer():
    rope = {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e6}
    config = {"model_type": "gemma3_text", "max_position_embeddings": 1024}
    scaled = model_shape(config | {"rope_parameters": {"full_attention": rope}})
    assert replan(job(scaled)).choices.micro_batch_tokens == 1


@pytest.mark.parametrize(("window", "path"), [(1024, "general"), (4096, "packed")])
def test_a_window_that_is_only_a_mask_packs_only_shorter_examples(window, path):
    config = {"model_type": "phimoe", "num_hidden_layers": 2, "sliding_window": window}
    assert replan(job(model_shape(config))).choices.path == path


def test_queries_scaled_by_their_index_in_the_batch_are_never_packed():
    config = {"model_type": "llama4_text", "num_hidden_layers": 1, "attention_chunk_size": None}
    assert replan(job(model_shape(config))).choices.path == "general"


def test_a_longer_run_is_planned_from_the_same_sample(tmp_path):
    """Other micro-batches would round otherwise, and training on would not equal one long run."""
    recipe = plain_recipe(tmp_path, data={"shuffle": True})
    dataset = prepare(recipe)[1]
    two, three = (measure_workload(changed(recipe, train={"epochs": n}), dataset) for n in (2, 3))
    assert replace(two, steps=three.steps) == three
