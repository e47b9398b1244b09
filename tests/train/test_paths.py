"""Each family's fast path against its stock forward, and what the self-check catches."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from peft import get_peft_model
from torch.utils.flop_counter import FlopCounterMode

from launcher.data import Sequence
from launcher.errors import LaunchError
from launcher.model import traits
from launcher.plan.batching import in_order
from launcher.train.layers import delta, int8, kernels, projection
from launcher.train.layers.packing import micro_batch
from launcher.train.loading import load_objective
from launcher.train.self_check import settle_path
from tests.families import FAMILIES, family_model, stock_model
from tests.train.harness import branching_data, plain_recipe, planned

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
ONE_RANK = SimpleNamespace(device=DEVICE, any=bool)


def settled(folder, family, method="lora", precision="fp32", **config):
    """The objective and plan after the self-check, and what that said."""
    recipe = plain_recipe(folder, method=method, train={"precision": "fp32"})
    model = family_model(folder / family, family, "float32", **config)
    branching_data(folder / "data.jsonl")
    train = recipe.train.model_copy(update={"precision": precision})
    run, plan = planned(recipe.model_copy(update={"model": str(model), "train": train}))
    objective, notes = load_objective(run.base, plan, DEVICE), []
    sample = long_group()[0]
    return objective, settle_path(objective, plan, sample, ONE_RANK, notes.append), notes


def long_group():
    """Longer than a tile or a chunk, with branches inside one and on its edge."""
    rng = np.random.default_rng(0)
    trunk = rng.integers(300, size=150)
    cuts = [(150, 0), (70, 30), (64, 5), (128, 9), (3, 80), (0, 20), (40, 0)]
    rows = [np.append(trunk[:shared], rng.integers(300, size=own)) for shared, own in cuts]
    return [Sequence(ids.astype(np.int32), np.arange(len(ids)) > len(ids) // 2) for ids in rows]


def packed_loss(objective, plan, group):
    limits = replace(plan.choices.limits, share_prefixes=True)
    return objective(micro_batch(in_order(group, limits), limits, DEVICE))


def plain_loss(model, group):
    total = 0
    for sequence in group:
        ids = torch.tensor(sequence.ids, device=DEVICE).long()
        logits = model(input_ids=ids[None], use_cache=False).logits[0, :-1].float()
        losses = torch.nn.functional.cross_entropy(logits, ids[1:], reduction="none")
        total = total + losses[torch.tensor(sequence.targets[1:])].sum()
    return total


def assert_close_by_name(ours, expected, tolerance):
    assert ours.keys() <= expected.keys() and ours
    floor = 1e-2 * max(grad.norm() for grad in expected.values())
    gaps = {
        x: (grad - expected[x]).norm() / expected[x].norm().clamp(floor) for x, grad in ours.items()
    }
    assert not {name: float(gap) for name, gap in gaps.items() if not gap < tolerance}


def gradients(model):
    return {name: x.grad for name, x in model.named_parameters() if x.grad is not None}


@pytest.mark.parametrize("family", FAMILIES)
def test_every_weights_gradient_is_that_of_one_sequence_at_a_time(tmp_path, family):
    # With few heads, Qwen4's indexer meets ties, and its choice among them is arbitrary.
    untied = {"indexer_n_heads": 24} if family == "qwen4" else {}
    objective, plan, notes = settled(tmp_path, family, "full", **untied)
    assert (plan.choices.path, notes) == ("packed" if "granite" in family else "fused", [])
    objective.follow(replace(plan.choices, recomputed_layers=2 * (family == "gemma4")))
    stock = stock_model(tmp_path / family, attn_implementation="eager").to(DEVICE)
    ours, expected = packed_loss(objective, plan, long_group()), plain_loss(stock, long_group())
    torch.testing.assert_close(ours, expected, rtol=1e-5, atol=0)
    (ours + expected).backward()
    assert gradients(objective.model).keys() == gradients(stock).keys()
    assert_close_by_name(gradients(objective.model), gradients(stock), 1e-4)


def test_recomputing_a_layer_leaves_out_its_last_product(tmp_path):
    objective, plan, _ = settled(tmp_path, "qwen3", "full")

    def multiplications(recomputed):
        objective.follow(replace(plan.choices, recomputed_layers=recomputed))
        with FlopCounterMode(display=False) as counter:
            packed_loss(objective, plan, long_group()).backward()
        return counter.get_flop_counts()["Global"][torch.ops.aten.mm] // 2

    with torch.backends.mkldnn.flags(enabled=False):  # whose products the counter does not know
        added = multiplications(1) - multiplications(0)
    weights = objective.model.model.layers[0].named_parameters()
    used = sum(x.numel() for name, x in weights if x.dim() == 2 and "down_proj" not in name)
    assert added == used * objective.current.layout.tokens


def assert_adapters_match_peft(folder, family, precision, tolerance):
    objective, plan, notes = settled(folder, family, precision=precision)
    assert not notes
    torch.manual_seed(0)
    objective.adapters.data.normal_(std=0.03)
    config = objective.model.peft_config["default"]
    stock = stock_model(folder / family, attn_implementation="eager").to(DEVICE)
    stock = get_peft_model(stock, replace(config, base_model_name_or_path=None))
    assert not stock.load_state_dict(objective.bank.views(objective.adapters.data), strict=False)[1]
    (packed_loss(objective, plan, long_group()) + plain_loss(stock, long_group())).backward()
    ours = objective.bank.views(objective.adapters.grad)
    assert_close_by_name(
        {name: ours[name] for name in gradients(stock)}, gradients(stock), tolerance
    )
    return objective


@pytest.mark.parametrize("family", ["gemma4", "qwen3_5", "lfm2", "phi3"])
def test_adapter_gradients_are_pefts(tmp_path, family):
    assert_adapters_match_peft(tmp_path, family, "fp32", 1e-4)


@pytest.fixture
def fast_int8(monkeypatch):
    monkeypatch.setattr("launcher.plan.path._check_int8", lambda job: None)


@pytest.mark.parametrize("family", ["qwen3", "lfm2"])
def test_int8_gradients_are_near_those_of_the_original_model(tmp_path, family, fast_int8):
    objective = assert_adapters_match_peft(tmp_path, family, "int8", 0.25)
    held = {x.dtype for name, x in objective.named_parameters() if "base_layer.weight" in name}
    assert held == {torch.int8}


def test_rotation_keeps_an_outlier_channel_from_taking_up_int8s_range():
    torch.manual_seed(0)
    linear, x = torch.nn.Linear(256, 64, bias=False), torch.randn(50, 256)
    x[:, 7] *= 100
    linear.weight.data[:, 7] /= 100
    scale = x.abs().amax(1, keepdim=True) / 127
    unrotated, exact = linear((x / scale).round() * scale), linear(x)
    ours = int8.Int8Linear(linear)(x)
    assert (ours - exact).norm() < 0.6 * (unrotated - exact).norm()


def test_the_check_refuses_int8_products_that_are_wrong(tmp_path, monkeypatch, fast_int8):
    product = int8._product
    monkeypatch.setattr(int8, "_product", lambda left, right: product(left, right) // 2)
    with pytest.raises(LaunchError, match="int8 rounds this model too coarsely"):
        settled(tmp_path, "qwen3", precision="int8")


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_the_check_catches_a_wrong_gradient_for_one_adapter(tmp_path, monkeypatch, precision):
    backward = projection.Projection.backward

    def halved(layers, *arguments):
        grads = list(backward(layers, *arguments))
        if len(layers.bases) == 3:
            grads[-2] = grads[-2] / 2  # the query's A
        return grads

    monkeypatch.setattr(projection.Projection, "backward", halved)
    _, plan, notes = settled(tmp_path, "qwen3", precision=precision)
    assert plan.choices.path == "packed" and "q_proj.lora_A" in notes[0]


def test_the_check_catches_a_state_that_is_lost_between_chunks(tmp_path, monkeypatch):
    exact = delta._recurrence

    def forgetful(chunks, *tensors):
        return exact(chunks, *tensors[:6], 0 * tensors[6], tensors[7])

    monkeypatch.setattr(delta, "_recurrence", forgetful)
    _, plan, notes = settled(tmp_path, "qwen3_5")
    assert plan.choices.path == "packed" and "on long examples" in notes[0]


def test_the_check_catches_a_missing_logit_cap_in_bf16(tmp_path, monkeypatch):
    monkeypatch.setattr(kernels, "final_logits", lambda logits, scale, cap: logits.float())
    _, plan, notes = settled(tmp_path, "gemma4", precision="bf16", initializer_range=0.02)
    assert plan.choices.path == "general" and "logits" in notes[0]


def test_the_check_catches_the_faintest_leak_between_examples(tmp_path, monkeypatch):
    monkeypatch.delitem(traits.FAMILIES, "lfm2")
    monkeypatch.setattr("launcher.train.objective.mixer_forwards", lambda *_: {})
    _, plan, notes = settled(tmp_path, "lfm2", precision="bf16", initializer_range=0.002)
    assert plan.choices.path == "general" and "see each other" in notes[0]


@pytest.mark.parametrize("native", [False, True])
def test_bf16_with_and_without_the_processors_help(tmp_path, monkeypatch, native):
    monkeypatch.setattr(kernels, "_cpu_multiplies", lambda dtype: native or dtype.itemsize == 4)
    monkeypatch.setattr(kernels, "WIDENED_AT_ONCE", 1000)
    assert_adapters_match_peft(tmp_path, "qwen3_5", "bf16", 0.1)


@pytest.mark.parametrize("has_bf16", [False, True])
def test_avx512_alone_does_not_count_as_bf16(monkeypatch, has_bf16):
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: "AVX512")
    monkeypatch.setattr(kernels, "cpu_has_bf16", lambda: has_bf16)
    assert kernels._cpu_multiplies.__wrapped__(torch.bfloat16) == has_bf16


@pytest.mark.parametrize(("model_type", "path"), [("phimoe", "general"), ("olmo", "packed")])
def test_the_check_tells_a_window_in_the_mask_from_one_that_is_ignored(
    tmp_path, monkeypatch, model_type, path
):
    monkeypatch.delitem(traits.FAMILIES, "phimoe")
    run, plan = planned(plain_recipe(tmp_path, model_type, {"sliding_window": 20}))
    objective = load_objective(run.base, plan, DEVICE)
    assert plan.choices.path == "packed"
    assert settle_path(objective, plan, long_group()[0], ONE_RANK, print).choices.path == path
