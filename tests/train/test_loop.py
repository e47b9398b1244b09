"""Stopping, resuming, evaluation, bad steps and the trials before step 1."""

import json

import pytest
import torch
from peft import PeftModel
from safetensors.torch import load_file

from launcher.errors import LaunchError
from launcher.model import writer
from launcher.recipe import Recipe
from launcher.train.layers import kernels
from launcher.train.objective import Objective
from launcher.train.schedule import learning_rate
from launcher.train.setup import check_device
from tests.train.harness import (
    changed,
    lines_of,
    plain_recipe,
    planned,
    stop_after,
    train_here,
    use_zero,
)
from tests.train.reference import (
    assert_matches_plain_loop,
    examples_of,
    outcome_of_run,
    stock_model,
)


@pytest.mark.parametrize(
    "settings",
    [
        {"lora": {"dropout": 0.2}},
        {"train": {"optimizer": "adamw_8bit"}},
        {"run": {"zero": 0}, "deepspeed": True},
        {"method": "qlora"},
        {"train": {"precision": "bf16"}},
        {"train": {"precision": "fp16"}},
        {"method": "full", "train": {"precision": "bf16"}, "run": {"zero": 1}, "deepspeed": True},
        {"method": "full", "train": {"precision": "fp16"}, "deepspeed": True},
        {"method": "full", "train": {"precision": "fp16"}},
        {
            "method": "full",
            "train": {"precision": "bf16", "optimizer": "adamw_8bit", "gradient_accumulation": 2},
            "run": {"offload": True},
        },
        {"method": "full", "train": {"precision": "bf16"}, "run": {"offload": True}},
        {"method": "full", "train": {"precision": "bf16"}, "run": {"zero": 3}},
    ],
    ids=str,
)
def test_a_resumed_run_is_bit_identical(tmp_path, monkeypatch, settings):
    if (settings := dict(settings)).pop("deepspeed", False):
        use_zero(monkeypatch)
    whole, broken = (plain_recipe(tmp_path / name, **settings) for name in ("whole", "broken"))
    train_here(whole)
    train_here(broken, stop_after(1))
    assert not (broken.output / "final").exists()
    train_here(broken)
    ours, expected = outcome_of_run(broken), outcome_of_run(whole)
    assert (ours.losses, ours.norms) == (expected.losses, expected.norms)
    torch.testing.assert_close(ours.weights, expected.weights, rtol=0, atol=0)


@pytest.mark.parametrize("method", ["lora", "full"])
def test_a_checkpoint_resumes_at_any_stage_and_from_several_shards(tmp_path, monkeypatch, method):
    monkeypatch.setattr(writer, "SHARD_BYTES", 50_000)
    recipe = plain_recipe(tmp_path, method=method)
    train_here(changed(recipe, run={"zero": 3}), stop_after(1))
    train_here(changed(recipe, run={"zero": 0}), stop_after(1))
    train_here(changed(recipe, run={"offload": True}))
    assert_matches_plain_loop(recipe)


@pytest.mark.parametrize("method", ["lora", "full"])
def test_the_state_has_the_stock_libraries_names_and_no_second_copy_of_a_weight(tmp_path, method):
    recipe = plain_recipe(tmp_path, method=method)
    train_here(recipe, stop_after(1))
    checkpoint = recipe.output / "checkpoints/step-1"
    model = stock_model(recipe)
    if method == "lora":
        model = PeftModel.from_pretrained(model, checkpoint, is_trainable=True)
    shapes = {name: p.shape for name, p in model.named_parameters() if p.requires_grad}
    stored = load_file(checkpoint / "state/optimizer.safetensors")
    kinds = ("exp_avg", "exp_avg_sq")
    expected = {f"{kind}/{name}": shape for kind in kinds for name, shape in shapes.items()}
    assert {key: tensor.shape for key, tensor in stored.items()} == expected


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize("zero", [2, 3])
def test_untrained_rows_learn_in_the_embedding_and_the_head(tmp_path, monkeypatch, tied, zero):
    recipe = plain_recipe(tmp_path, config={"tie_word_embeddings": tied}, run={"zero": zero})
    rows = sorted(set(next(examples_of(recipe))[0][0, -3:].tolist()))
    monkeypatch.setattr("launcher.train.loading.rows_to_train", lambda _: rows)
    train_here(recipe)
    ends = ["embed_tokens"] if tied else ["embed_tokens", "lm_head"]
    assert_matches_plain_loop(recipe, rows=dict.fromkeys(ends, rows))


def test_shared_tokens_are_computed_once_unless_there_is_dropout(tmp_path):
    computed = {}
    for dropout in (0.0, 0.1):
        recipe = plain_recipe(tmp_path / str(dropout), lora={"dropout": dropout})
        train_here(recipe)
        computed[dropout] = lines_of(recipe.output / "metrics.jsonl")[0]["computed_tokens"]
    inputs = [tuple(ids[0, :-1].tolist()) for ids, _ in examples_of(recipe)][:4]
    assert computed[0.1] == sum(map(len, inputs))
    assert computed[0.0] == len({ids[: end + 1] for ids in inputs for end in range(len(ids))})


def test_a_short_run_is_planned_for_its_fullest_micro_batch(tmp_path):
    recipe = plain_recipe(tmp_path)
    plan = train_here(recipe)
    steps = lines_of(recipe.output / "metrics.jsonl")
    assert plan["micro_batch_tokens"] == max(step["computed_tokens"] for step in steps)


def test_dropout_that_only_the_models_class_knows_of_also_stops_sharing(tmp_path):
    stated, silent = (plain_recipe(tmp_path / name, "gpt2") for name in ("stated", "silent"))
    path = tmp_path / "silent/model/config.json"
    config = json.loads(path.read_text())
    del config["resid_pdrop"]  # GPT-2's default is 0.1
    path.write_text(json.dumps(config))
    assert [train_here(recipe)["share_prefixes"] for recipe in (stated, silent)] == [True, False]


def test_a_gpu_that_the_plan_missed_is_not_left_idle_in_silence(tmp_path, monkeypatch):
    _, plan = planned(plain_recipe(tmp_path))
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    with pytest.raises(LaunchError, match="nvidia-smi"):
        check_device(plan)


def test_a_wrong_kernel_is_caught_before_step_one(tmp_path, monkeypatch):
    rotated = kernels._rotated  # the backward pass turns the wrong way
    monkeypatch.setattr(kernels, "_rotated", lambda *inputs: rotated(*inputs[:-1], 1))
    recipe = plain_recipe(tmp_path)
    assert train_here(recipe)["path"] == "packed"
    assert_matches_plain_loop(recipe)


def test_running_out_of_memory_in_the_trial_tightens_the_plan(tmp_path, monkeypatch):
    forward = Objective.forward

    def cramped(self, batch, **options):
        if batch.ids.numel() > 100 and self.choices.recomputed_layers < 2:
            raise torch.OutOfMemoryError
        return forward(self, batch, **options)

    recipe = plain_recipe(tmp_path / "ample")
    ample = train_here(recipe)
    monkeypatch.setattr(Objective, "forward", cramped)
    monkeypatch.setattr("launcher.train.trials.needs_trial", lambda _: True)
    recipe = plain_recipe(tmp_path / "cramped")
    assert train_here(recipe)["peak_bytes"] < ample["peak_bytes"]
    assert_matches_plain_loop(recipe)


def test_a_misspelt_target_is_refused_though_another_matches(tmp_path):
    recipe = plain_recipe(tmp_path, lora={"targets": ["q_proj", "v_prj"]})
    with pytest.raises(LaunchError, match=r"no `v_prj`.*v_proj"):
        train_here(recipe)


@pytest.mark.parametrize(
    ("schedule", "expected"),
    [
        ("constant", [0.5, 1, 1, 1, 1, 1]),
        ("linear", [0.5, 1, 1, 0.75, 0.5, 0.25]),
        ("cosine", [0.5, 1, 1, 0.853553, 0.5, 0.146447]),
    ],
)
@pytest.mark.parametrize("warmup", [2, 0.3])
def test_schedules(schedule, expected, warmup):
    train = {"schedule": schedule, "warmup": warmup, "learning_rate": 1}
    recipe = Recipe(model="m", output="o", data={"path": "d"}, train=train)
    assert [learning_rate(recipe, n, 6) for n in range(1, 7)] == pytest.approx(expected, abs=1e-6)
