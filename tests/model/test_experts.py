"""Grouped experts give the outputs and gradients of transformers' loop with PEFT's adapters."""

import copy

import pytest
import torch
from peft import LoraConfig, inject_adapter_in_model
from transformers import AutoConfig

from launcher.model import quantized, skeleton
from launcher.train.layers import experts
from tests.families import family_class, family_config

KINDS = ["qwen3_moe", "gpt_oss", "nemotron_h", "muse_spark"]  # plain; biased; no gate; a norm


def block_of(kind):
    """A module that holds one stack of four experts, 64 wide."""
    if kind in ("qwen3_moe", "gpt_oss"):
        model = family_class(kind)(family_config(kind))
    elif kind not in skeleton.transformers.CONFIG_MAPPING:
        pytest.skip(f"this transformers has no {kind}")
    else:
        model = skeleton.meta_model(AutoConfig.for_model(kind))
    stack = next(filter(skeleton.is_experts, model.modules()))
    config = copy.deepcopy(stack.config)
    for key in ("hidden_size", "moe_hidden_size", "moe_intermediate_size", "intermediate_size"):
        setattr(config, key, 64)
    for key in ("num_experts", "num_local_experts", "n_routed_experts"):
        setattr(config, key, 4)
    config._experts_implementation = "eager"
    return torch.nn.ModuleDict({"experts": type(stack)(config)})


def randomized(block):
    torch.manual_seed(0)
    for weight in block.parameters():
        torch.nn.init.normal_(weight, std=0.2)
    return block


def with_adapters(block):
    names = [f"experts.{name}" for name in skeleton.expert_matrices(block.experts)]
    config = LoraConfig(r=3, lora_alpha=5, target_modules=[], target_parameters=names)
    return inject_adapter_in_model(config, block)


def outputs_and_gradients(block, tokens=37, device="cpu", dtype=torch.float32):
    torch.manual_seed(1)
    x, weights, grad = (torch.randn(tokens, width) for width in (64, 2, 64))
    index = torch.tensor([0, 1, 3])[torch.rand(tokens, 3).argsort()[:, :2]]  # expert 2 is idle
    x, weights = (t.to(device, dtype).requires_grad_() for t in (x, weights))
    output = block.experts(x, index.to(device), weights)
    trained = [weight for weight in block.parameters() if weight.requires_grad]
    gradients = torch.autograd.grad(output, [x, weights, *trained], grad.to(output))
    return [tensor.detach().float().cpu() for tensor in (output, *gradients)]


def assert_same(ours, expected, tolerance=1e-5):
    for result, truth in zip(ours, expected, strict=True):
        assert (result - truth).norm() <= tolerance * truth.norm()


@pytest.fixture(params=["loop", "grouped_mm"])
def kernel(request, monkeypatch):
    """A GPU's branch also runs on a CPU."""
    if request.param == "grouped_mm":
        monkeypatch.setattr(experts, "has_grouped_kernel", lambda *_: True)


@pytest.mark.parametrize("adapted", [False, True])
@pytest.mark.parametrize("kind", KINDS)
def test_each_kind_of_expert(kind, adapted, kernel):
    block = randomized(with_adapters(block_of(kind)) if adapted else block_of(kind))
    expected = [outputs_and_gradients(block, tokens) for tokens in (1, 37)]
    experts.use_grouped_experts(block)
    for tokens, truth in zip((1, 37), expected, strict=True):
        assert_same(outputs_and_gradients(block, tokens), truth)


def test_every_token_may_choose_the_same_expert(kernel):
    block = randomized(with_adapters(block_of("qwen3_moe")))
    inputs = torch.randn(5, 64, requires_grad=True), torch.full((5, 1), 2), torch.rand(5, 1)
    expected = block.experts(*inputs)
    experts.use_grouped_experts(block)
    assert_same([block.experts(*inputs)], [expected])


def packed_pair(kind, device="cpu"):
    """Adapted experts in NF4, and stock ones with the rounded weights."""
    stock = randomized(with_adapters(block_of(kind)))
    ours = copy.deepcopy(stock).to(device)
    plain, packed = (block.experts.get_base_layer() for block in (stock, ours))
    for name in skeleton.expert_matrices(plain):
        weight = getattr(packed, name)
        getattr(plain, name).data = quantized.through_nf4(torch.float32, False, weight.data).cpu()
        weight.packed = quantized.nf4_experts(weight.data, weight.device)
    experts.use_grouped_experts(ours)
    return ours, stock


@pytest.mark.parametrize("experts_a_part", [1, 3, 4])
@pytest.mark.parametrize("kind", ["qwen3_moe", "gpt_oss"])
def test_experts_in_four_bits(kind, experts_a_part, kernel, monkeypatch):
    monkeypatch.setattr(quantized, "PART_SIZE", experts_a_part * 128 * 64)
    ours, stock = packed_pair(kind)
    assert_same(outputs_and_gradients(ours), outputs_and_gradients(stock))


def test_adapters_can_be_switched_off():
    block = randomized(with_adapters(block_of("qwen3_moe")))
    base = block.experts.get_base_layer()
    inputs = torch.randn(5, 64), torch.tensor([[0, 1]] * 5), torch.rand(5, 2)
    expected = base(*inputs)
    experts.use_grouped_experts(block)
    assert not torch.allclose(block.experts(*inputs), expected, atol=1e-2)
    block.experts.enable_adapters(False)
    block.experts.base_layer.enable_adapters(False)
    torch.testing.assert_close(block.experts(*inputs), expected, rtol=1e-4, atol=1e-4)
