"""The chunked optimizer, its compact state, and checkpoints that move between optimizers."""

import json
from dataclasses import replace

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file

from launcher.plan import memory
from launcher.train.engine import compact, lean, ranks
from launcher.train.engine.offload import Store
from launcher.train.engine.zero import ZeroEngine
from tests.train.harness import (
    branching_data,
    changed,
    plain_recipe,
    stop_after,
    train_here,
    train_on_two_ranks,
    use_zero,
)
from tests.train.reference import (
    assert_matches_plain_loop,
    outcome_of_run,
    plain_loop,
    stock_model,
    trained_weights,
)

EIGHT_BIT = {"optimizer": "adamw_8bit"}


@pytest.fixture(autouse=True)
def several_chunks_a_tensor(monkeypatch):
    monkeypatch.setitem(memory.CHUNK_SIZE, "cpu", 4096)


def movement(recipe, weights):
    """All weights less the base model's, as one vector."""
    start = trained_weights(stock_model(recipe))
    return torch.cat([(weights[name] - start[name]).flatten() for name in start])


def master_weights(checkpoint):
    weights, state = (load_file(next(checkpoint.glob(f"{at}*.safetensors"))) for at in ("", "*/"))
    return {name: compact.master_of(w, state[f"remainder/{name}"]) for name, w in weights.items()}


def test_bf16_weights_and_their_remainder_are_the_fp32_master():
    torch.manual_seed(0)
    master = torch.randn(500_000) * torch.logspace(-30, 30, 500_000)
    weights = master.bfloat16()
    again = compact.master_of(weights, compact.remainder_of(master, weights))
    steps = (again.view(torch.int32) - master.view(torch.int32)).abs()
    assert steps.max() == 1
    assert steps.sum() < 20  # half of the ties


def test_8_bit_moments_keep_a_decay_smaller_than_their_spacing():
    torch.manual_seed(0)
    second = torch.rand(64, 256) * 0.5 + 0.1
    second[:, 0], first, start = 1, torch.zeros(64, 256), second[:, 1:].mean()
    for update in range(300):
        second[:, 1:] *= 0.999  # while the largest of each block stays
        coded = compact.encode_moments(first, second, *compact.rounding_offsets(update))
        first, second = compact.decode_moments(*coded)
    assert second[:, 1:].mean() / start == pytest.approx(0.999**300, rel=0.03)
    assert not first.any()


def test_8_bit_moments_never_make_a_large_update_of_a_small_gradient():
    torch.manual_seed(0)
    gradient = torch.randn(64, 256) * 10 ** -(8 * torch.rand(64, 256))
    coded = compact.encode_moments(gradient, gradient**2, *compact.rounding_offsets(1))
    first, second = compact.decode_moments(*coded)
    assert (first.abs() / second.sqrt()).max() < 4.1


@pytest.mark.parametrize("optimizer", ["adamw", "adamw_8bit"])
def test_updates_far_below_bf16s_spacing_add_up(tmp_path, optimizer):
    train = {"learning_rate": 1e-6, "epochs": 4, "precision": "bf16", "optimizer": optimizer}
    recipe = plain_recipe(tmp_path, method="full", train=train, run={"offload": True})
    stock_model(recipe).bfloat16().save_pretrained(recipe.model)
    train_here(recipe)
    ours = movement(recipe, master_weights(recipe.output / "checkpoints/step-12"))
    expected = movement(recipe, plain_loop(recipe).weights)
    assert float(ours.norm() / expected.norm()) == pytest.approx(1, abs=0.02)
    assert torch.cosine_similarity(ours, expected, 0) > 0.99


@pytest.mark.parametrize("method", ["lora", "full"])
def test_8_bit_moments_follow_the_plain_loop(tmp_path, method):
    recipe = plain_recipe(tmp_path, method=method, train=EIGHT_BIT | {"epochs": 3})
    assert train_here(recipe)["optimizer"] == "adamw_8bit"
    assert outcome_of_run(recipe).losses == pytest.approx(plain_loop(recipe).losses, rel=2e-3)


class CopyingStore(Store):
    """Works on copies, as a GPU does with offloaded state."""

    def fetch(self, held):
        return held.clone()

    def blank(self, held):
        return torch.full_like(held, torch.nan)


@pytest.mark.parametrize("optimizer", ["adamw", "adamw_8bit"])
def test_offload_changes_no_bit_under_accumulation(tmp_path, monkeypatch, optimizer):
    train = {"precision": "bf16", "optimizer": optimizer, "gradient_accumulation": 4}
    kept, offloaded = (plain_recipe(tmp_path / name, method="full", train=train) for name in "ab")
    train_here(kept)
    monkeypatch.setattr(lean, "Store", CopyingStore)
    train_here(changed(offloaded, run={"offload": True}))
    ours, expected = (master_weights(r.output / "checkpoints/step-3") for r in (offloaded, kept))
    torch.testing.assert_close(ours, expected, rtol=0, atol=0)


def test_one_and_sixteen_micro_batches_agree_as_closely_with_offload(tmp_path, monkeypatch):
    def gradient(micro_batches, offload):
        train = {"precision": "bf16", "optimizer": "adamw", "global_batch_size": 16}
        train |= {"max_steps": 1, "gradient_accumulation": micro_batches}
        folder = tmp_path / f"{micro_batches}-{offload}"
        recipe = plain_recipe(folder, method="full", train=train, run={"offload": offload})
        branching_data(folder / "data.jsonl", rows=16)
        monkeypatch.setattr(lean, "Store", CopyingStore if offload else Store)
        assert train_here(recipe)["gradient_accumulation"] == micro_batches
        state = load_file(recipe.output / "checkpoints/step-1/state/optimizer.safetensors")
        return torch.cat([x.flatten() for name, x in state.items() if name.startswith("exp_avg/")])

    wholes = [gradient(1, offload) for offload in (False, True)]
    gaps = [
        (whole - gradient(16, offload)).norm()
        for whole, offload in zip(wholes, (False, True), strict=True)
    ]
    assert gaps[1] == gaps[0] < 0.03 * wholes[0].norm()


def test_gradients_are_summed_in_fp32_as_deepspeeds_are(tmp_path, monkeypatch):
    train = {"precision": "bf16", "gradient_accumulation": 4, "max_steps": 1}
    recipes = [plain_recipe(tmp_path / name, method="full", train=train) for name in "ab"]
    train_here(changed(recipes[0], run={"offload": True}))
    use_zero(monkeypatch)
    train_here(recipes[1])
    path = "checkpoints/step-1/state/optimizer.safetensors"
    ours, theirs = (load_file(r.output / path)["exp_avg/lm_head.weight"] for r in recipes)
    assert (ours - theirs).norm() < 1e-5 * theirs.norm()


@pytest.mark.parametrize(("method", "precision"), [("full", "bf16"), ("lora", "fp32")])
def test_an_8_bit_checkpoint_has_six_bytes_a_parameter(tmp_path, method, precision):
    wide = {"hidden_size": 256, "intermediate_size": 512}
    train = EIGHT_BIT | {"precision": precision, "max_steps": 1}
    recipe = plain_recipe(tmp_path, "llama", wide, method=method, train=train)
    plan = train_here(recipe)
    files = recipe.output.glob("checkpoints/step-1/**/*.safetensors")
    stored = sum(tensor.nbytes for path in files for tensor in load_file(path).values())
    assert stored / plan["trained_parameters"] < 6.04
    assert stored == pytest.approx(plan["checkpoint_bytes"], rel=1e-3)


@pytest.mark.parametrize("method", ["lora", "full"])
def test_a_run_moves_between_optimizers_and_auto_keeps_its_choice(tmp_path, method):
    recipe = plain_recipe(tmp_path, method=method, train={"epochs": 2})
    train_here(recipe, stop_after(1))
    train_here(changed(recipe, train=EIGHT_BIT), stop_after(1))
    assert train_here(recipe, stop_after(1))["optimizer"] == "adamw_8bit"
    train_here(changed(recipe, train={"optimizer": "adamw"}, run={"zero": 3}))
    assert_matches_plain_loop(recipe, tolerance=2e-3)


def test_checkpoints_move_between_one_rank_and_two(tmp_path):
    settings = [
        {"method": "full", "run": {"offload": True}},
        {"method": "full", "train": EIGHT_BIT | {"gradient_accumulation": 2}},
        {"method": "full", "train": {"precision": "bf16"}},
        {"train": EIGHT_BIT},
    ]
    recipes = [plain_recipe(tmp_path / str(n), **each) for n, each in enumerate(settings)]
    for recipe in recipes:
        train_here(recipe, stop_after(1))
    train_on_two_ranks([changed(recipe, train={"max_steps": 2}) for recipe in recipes], tmp_path)
    for recipe, tolerance in zip(recipes, (1e-4, 2e-3, 0.05, 2e-3), strict=True):
        train_here(recipe)
        assert_matches_plain_loop(recipe, tolerance)


def test_master_weights_survive_a_change_of_precision(tmp_path):
    def in_bf16(plan):
        return replace(plan, choices=replace(plan.choices, precision="bf16"))

    recipe = plain_recipe(tmp_path, method="full", train={"learning_rate": 1e-6})
    train_here(recipe, stop_after(1))
    train_here(recipe, stop_after(1), in_bf16)
    train_here(recipe)
    expected = plain_loop(recipe).weights
    torch.testing.assert_close(outcome_of_run(recipe).weights, expected, rtol=0, atol=1e-5)


def test_deepspeed_gets_the_long_timeout_and_the_users_settings(tmp_path, monkeypatch):
    path, engines, update = tmp_path / "mine.json", [], ZeroEngine.update
    path.write_text(json.dumps({"zero_optimization": {"reduce_bucket_size": 5e3}}))
    monkeypatch.setattr(ZeroEngine, "update", lambda *at: engines.append(at[0]) or update(*at))
    use_zero(monkeypatch)
    recipe = plain_recipe(tmp_path, run={"deepspeed": str(path)})
    train_here(recipe)
    assert_matches_plain_loop(recipe)
    optimizer = engines[0].deepspeed.optimizer
    assert optimizer.reduce_bucket_size == 5000
    assert optimizer.dp_process_group is dist.group.WORLD  # which `join_ranks` gives this:
    assert ranks.TIMEOUT.total_seconds() >= 3600
