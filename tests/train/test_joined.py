"""Joined adapters equal PEFT's own, however they are spread over a model's layers."""

import copy
import random

import pytest
import torch
from peft import LoraConfig, inject_adapter_in_model
from torch import nn

from launcher.train.adapters import AdapterBank
from launcher.train.layers.chain import run
from launcher.train.layers.projection import Projection


def random_layers(rng):
    """Layers of two kinds in any order, each with adapters on any of its linear layers."""
    kinds = [(6, 4, 4), (5, 6, 2)]
    widths = [rng.choice(kinds) for _ in range(rng.randint(2, 12))]
    layers = nn.ModuleList(nn.ModuleList(nn.Linear(8, n) for n in each) for each in widths)
    share = rng.choice([0.5, 1])
    names = [f"{n}.{m}" for n in range(len(layers)) for m in range(3) if rng.random() < share]
    config = LoraConfig(r=3, lora_alpha=5, target_modules="|".join(["0.1", *names]))
    config.init_lora_weights = False  # so that B is not zero
    return inject_adapter_in_model(config, layers)


@pytest.mark.parametrize("seed", range(25))
def test_outputs_and_gradients_equal_pefts(seed):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    stock = random_layers(rng)
    ours = copy.deepcopy(stock)
    bank = AdapterBank(ours)
    flat = bank.take()
    projections = {layer: Projection(*layer) for layer in ours if rng.random() < 0.8}
    bank.lend_to([each.adapters for each in projections.values() if each.adapters])
    bank.lend(flat)

    x = torch.randn(7, 8)

    def output(layer):
        if layer in projections:
            return run(projections[layer], x)
        return torch.cat([linear(x) for linear in layer], 1)

    found, expected = (torch.cat(list(map(output, layers)), 1) for layers in (ours, stock))
    torch.testing.assert_close(found, expected)
    grad = torch.randn_like(found)
    found.backward(grad)
    expected.backward(grad)
    stock_grads = {name: x.grad for name, x in stock.named_parameters() if x.requires_grad}
    torch.testing.assert_close(bank.views(flat.grad), stock_grads)
