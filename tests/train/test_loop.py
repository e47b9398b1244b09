"""Stopping, resuming, evaluation, bad steps and the trials before step 1."""

import json
from itertools import count

import pytest
import torch
from peft import PeftModel
from safetensors.torch import load_file, save_file

from launcher.errors import LaunchError
from launcher.recipe import Recipe
from launcher.train.layers import kernels, shards
from launcher.train.objective import Objective
from launcher.train.schedule import learning_rate
from launcher.train.setup import check_device
from tests.train.harness import plain_recipe, planned, train_here
from tests.train.reference import (
    assert_matches_plain_loop,
    examples_of,
    outcome_of_run,
    stock_model,
    summed_loss,
)


def lines_of(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def stop_after(steps):
    polls = count(1)
    return lambda: next(polls) >= steps


def changed(recipe, **run):
    return recipe.model_copy(update={"run": recipe.run.model_copy(update=run)})


@pytest.mark.parametrize(
    "settings",
    [
        {"lora": {"dropout": 0.2}},
        {"run": {"zero": 0}},
        {"method": "qlora"},
        {"train": {"precision": "bf16"}},
        {"train": {"precision": "fp16"}},
        {"method": "full", "train": {"precision": "bf16"}, "run": {"zero": 1}},
        {"method": "full", "train": {"precision": "bf16"}, "run": {"offload": True}},
        {"method": "full", "train": {"precision": "bf16"}, "run": {"zero": 3}},
    ],
    ids=str,
)
def test_a_resumed_run_is_bit_identical(tmp_path, settings):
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
    monkeypatch.setattr(shards, "SHARD_BYTES", 50_000)
    recipe = plain_recipe(tmp_path, method=method)
    train_here(changed(recipe, zero=3), stop_after(1))
    train_here(changed(recipe, zero=0), stop_after(1))
    train_here(changed(recipe, offload=True))
    assert_matches_plain_loop(recipe)


@pytest.mark.parametrize("method", ["lora", "full"])
def test_format_one_stores_the_state_under_the_stock_libraries_names(tmp_path, method):
    recipe = plain_recipe(tmp_path, method=method)
    train_here(recipe, stop_after(1))
    checkpoint = recipe.output / "checkpoints/step-1"
    model = stock_model(recipe)
    if method == "lora":
        model = PeftModel.from_pretrained(model, checkpoint, is_trainable=True)
    shapes = {name: p.shape for name, p in model.named_parameters() if p.requires_grad}
    stored = load_file(checkpoint / "state/optimizer.safetensors")
    kinds = ("master", "exp_avg", "exp_avg_sq")
    expected = {f"{kind}/{name}": shape for kind in kinds for name, shape in shapes.items()}
    assert {key: tensor.shape for key, tensor in stored.items()} == expected
    counters = json.loads((checkpoint / "state/counters.json").read_text())
    assert counters == {"updates": 1, "skipped_in_a_row": 0, "loss_scaler": {}}


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize("zero", [2, 3])
def test_untrained_rows_learn_in_the_embedding_and_the_head(tmp_path, monkeypatch, tied, zero):
    recipe = plain_recipe(tmp_path, config={"tie_word_embeddings": tied}, run={"zero": zero})
    rows = sorted(set(next(examples_of(recipe))[0][0, -3:].tolist()))
    monkeypatch.setattr("launcher.train.loading.rows_to_train", lambda _: rows)
    train_here(recipe)
    ends = ["embed_tokens"] if tied else ["embed_tokens", "lm_head"]
    assert_matches_plain_loop(recipe, rows=dict.fromkeys(ends, rows))


def test_evaluation_is_the_stock_loss_before_at_checkpoints_and_after(tmp_path):
    data = {"eval": str(tmp_path / "held.jsonl")}
    recipe = plain_recipe(tmp_path, method="full", data=data, checkpoint={"every": 2})
    held = plain_recipe(tmp_path / "other")
    text = (tmp_path / "data.jsonl").read_text().replace("river", "stream").replace('"}]', '."}]')
    (tmp_path / "held.jsonl").write_text(text)
    (tmp_path / "other" / "data.jsonl").write_text(text)
    train_here(recipe)
    folders = [recipe.model, recipe.output / "checkpoints/step-2", recipe.output / "final"]
    lines = lines_of(recipe.output / "eval.jsonl")
    assert [line["step"] for line in lines] == [0, 2, 3]
    for line, folder in zip(lines, folders, strict=True):
        model, examples = stock_model(recipe, folder), list(examples_of(held))
        total = sum(summed_loss(model, *example).item() for example in examples)
        targets = sum(int((labels != -100).sum()) for _, labels in examples)
        assert line["loss"] == pytest.approx(total / targets, rel=1e-5)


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


@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
@pytest.mark.parametrize("zero", [0, 2, 3])
def test_one_bad_step_changes_no_weight(tmp_path, monkeypatch, zero, precision):
    settings = {"run": {"zero": zero}, "train": {"precision": precision}}
    recipe = plain_recipe(tmp_path, method="full", checkpoint={"every": 1, "keep": 3}, **settings)
    forward = Objective.forward

    def poisoned(self, batch, **options):
        in_step_two = len(list(recipe.output.glob("checkpoints/step-*"))) == 1
        return forward(self, batch, **options) * (torch.nan if in_step_two else 1)

    monkeypatch.setattr(Objective, "forward", poisoned)
    train_here(recipe)
    first, second, third = (
        load_file(recipe.output / f"checkpoints/step-{n}/model.safetensors") for n in (1, 2, 3)
    )
    torch.testing.assert_close(first, second, rtol=0, atol=0)
    assert all(weight.isfinite().all() for weight in third.values())
    assert not torch.equal(second["lm_head.weight"], third["lm_head.weight"])


def test_a_loss_that_stays_non_finite_stops_the_run_and_names_the_rows(tmp_path):
    recipe = plain_recipe(tmp_path)
    weights = load_file(tmp_path / "model/model.safetensors")
    weights["model.norm.weight"][0] = torch.nan
    save_file(weights, tmp_path / "model/model.safetensors", {"format": "pt"})
    with pytest.raises(LaunchError, match=r"steps 1 to 3.*data.jsonl:1, .*data.jsonl:9\."):
        train_here(recipe)
    assert not (recipe.output / "final").exists()


def test_a_wrong_kernel_is_caught_before_step_one(tmp_path, monkeypatch):
    rotate = kernels.rotate
    monkeypatch.setattr(kernels, "rotate", lambda *inputs: rotate(*inputs[:-1], 1))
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
