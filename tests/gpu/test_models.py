"""Experts, 4-bit weights and wrappers on a GPU. Run with LAUNCH_TEST_GPU=1."""

import copy

import pytest
import torch

from launcher.model import quantized
from launcher.train.layers.experts import use_grouped_experts
from tests.families import family_model
from tests.model.folders import fp8_model, mxfp4_model
from tests.model.helpers import assert_matches_stock, recipe_for, through_nf4
from tests.model.test_experts import (
    assert_same,
    block_of,
    outputs_and_gradients,
    packed_pair,
    randomized,
    with_adapters,
)
from tests.train.harness import train_here

pytestmark = pytest.mark.skipif(
    not torch.cuda.is_available(), reason="needs a GPU and LAUNCH_TEST_GPU=1"
)
TOLERANCES = {torch.float32: 1e-4, torch.float16: 0.03, torch.bfloat16: 0.1}


@pytest.mark.parametrize("dtype", TOLERANCES, ids=str)
@pytest.mark.parametrize("adapted", [False, True])
@pytest.mark.parametrize("kind", ["qwen3_moe", "gpt_oss"])
def test_experts_match_the_stock_loop_and_repeat_exactly(kind, adapted, dtype):
    stock = randomized(with_adapters(block_of(kind)) if adapted else block_of(kind))
    ours = copy.deepcopy(stock).to("cuda", dtype)
    use_grouped_experts(ours)
    for tokens in (3, 301):
        first, again = (outputs_and_gradients(ours, tokens, "cuda", dtype) for _ in range(2))
        assert_same(first, outputs_and_gradients(stock, tokens), TOLERANCES[dtype])
        assert_same(first, again, 0)


@pytest.mark.parametrize("experts_a_part", [1, 4])
def test_experts_in_four_bits(experts_a_part, monkeypatch):
    monkeypatch.setattr(quantized, "PART_SIZE", experts_a_part * 128 * 64)
    ours, stock = packed_pair("qwen3_moe", "cuda")
    results = outputs_and_gradients(ours, 301, "cuda", torch.bfloat16)
    assert_same(results, outputs_and_gradients(stock, 301), 0.03)


def test_the_host_never_waits_for_the_experts():
    if torch.cuda.get_device_capability()[0] not in (9, 10):
        pytest.skip("on this card, torch's grouped product reads the group sizes on the host")
    block = randomized(with_adapters(block_of("qwen3_moe"))).to("cuda", torch.bfloat16)
    use_grouped_experts(block)
    x = torch.randn(64, 64, device="cuda", dtype=torch.bfloat16, requires_grad=True)
    weights, index = torch.rand(64, 4, device="cuda").topk(2)
    torch.cuda.set_sync_debug_mode("error")
    try:
        block.experts(x, index, weights).sum().backward()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert x.grad.any()


RUNS = {
    "wrapper": (lambda folder: 2 * [family_model(folder, "gemma3")], "lora"),
    "hybrid mixture": (lambda folder: 2 * [family_model(folder, "qwen3_5_moe")], "full"),
    "fp8": (lambda folder: fp8_model(folder, "qwen3_moe"), "qlora"),
    "mxfp4": (mxfp4_model, "lora"),
}


@pytest.mark.parametrize("name", RUNS)
def test_a_run_in_bf16_stays_near_the_plain_loop(tmp_path, name):
    write, method = RUNS[name]
    folder, plain = write(tmp_path / "model")
    settings = {"precision": "bf16", "learning_rate": 2e-5}
    recipe = recipe_for(folder, tmp_path, method=method, train=settings)
    with torch.compiler.set_stance("force_eager"):  # test_gpu.py covers the compiled kernels
        assert train_here(recipe)["device"] == "gpu"

    def is_rounded(name):
        return method == "qlora" and "proj" in name

    assert_matches_stock(recipe, lambda: through_nf4(plain, is_rounded), tolerance=0.1)
