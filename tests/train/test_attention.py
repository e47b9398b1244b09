"""Packed attention on random prefix trees equals attention on each sequence alone."""

import numpy as np
import pytest
import torch

from launcher.data import Sequence
from launcher.plan.batching import Limits, in_order, inputs_of
from launcher.train.layers import attention
from launcher.train.layers.attention import attend
from launcher.train.layers.packing import micro_batch
from launcher.train.layers.tiles import Rule

LIMITS = Limits(10**6, 10**6, share_prefixes=True, padded=False)
RULES = {
    "causal": {},
    "window": {"window": 4},
    "long window": {"window": 70},
    "cap": {"cap": 1.5, "window": 70},
    "sinks": {"sinks": True, "window": 9},
    "narrow values": {"value_size": 8},
}


def random_tree(rng, longest=14):
    """Each sequence leaves an earlier one at a random depth, and some repeat or contain another."""
    rows = [np.zeros(0, np.int32)]
    for length in rng.integers(2, longest, rng.integers(1, 12)):
        start = rows[rng.integers(len(rows))][: rng.integers(longest)]
        rows.append(np.append(start, rng.integers(2, size=length)).astype(np.int32)[:length])
    return in_order([Sequence(ids, np.arange(len(ids)) > 0) for ids in rows[1:]], LIMITS)


def assert_attention_is_exact(seed, settings, device="cpu", dtype=torch.float32, tolerance=1e-4):
    window, cap = settings.get("window"), settings.get("cap")
    group = random_tree(np.random.default_rng(seed), 200 if seed % 2 else 14)
    batch = micro_batch(group, LIMITS, torch.device(device))
    torch.manual_seed(seed)
    tokens = batch.ids.shape[1]
    shapes = [(tokens, 4, 16), (tokens, 2, 16), (tokens, 2, settings.get("value_size", 16))]
    shapes += [(4,)] * settings.get("sinks", 0)
    inputs = [torch.randn(shape).to(device, dtype).requires_grad_() for shape in shapes]
    ours = attend(*inputs[:3], batch.layout, Rule(0.3, window, cap), *inputs[3:])
    ours = ours[batch.predictors].float()

    expected = []
    for slots in batch.predictors.split([len(inputs_of(sequence)) for sequence in group]):
        query, key, value = (x[slots].float().transpose(0, 1) for x in inputs[:3])
        scores = 0.3 * query @ key.repeat_interleave(2, 0).mT
        scores = cap * torch.tanh(scores / cap) if cap else scores
        behind = torch.arange(len(slots))[:, None] - torch.arange(len(slots))
        hidden = ((behind < 0) | (behind >= (window or len(slots)))).to(device)
        sinks = [x.float()[:, None, None].expand(-1, len(slots), 1) for x in inputs[3:]]
        weights = torch.cat([scores.masked_fill(hidden, -torch.inf), *sinks], -1).softmax(-1)
        weights = weights[..., : len(slots)]
        expected.append((weights @ value.repeat_interleave(2, 0)).transpose(0, 1))
    expected = torch.cat(expected)
    grad = torch.randn_like(expected)
    both = [(result, *torch.autograd.grad(result, inputs, grad)) for result in (ours, expected)]
    for result, truth in zip(*both, strict=True):
        assert (result - truth).abs().max() <= tolerance * max(1, truth.abs().max())


@pytest.mark.parametrize("name", RULES)
@pytest.mark.parametrize("small_batch", [0, 2**40], ids=["by parts", "at once"])
def test_random_trees(name, small_batch, monkeypatch):
    monkeypatch.setattr(attention, "SMALL_BATCH", small_batch)
    for seed in range(30):
        assert_attention_is_exact(seed, RULES[name])


def test_the_gradient_under_dropout_is_that_of_the_same_draw():
    batch = micro_batch(random_tree(np.random.default_rng(3), 6), LIMITS, torch.device("cpu"))
    inputs = [torch.randn(batch.ids.shape[1], 2, 2).double().requires_grad_() for _ in range(3)]

    def dropped(*tensors):
        torch.manual_seed(0)
        return attend(*tensors, batch.layout, Rule(0.5, dropout=0.4))

    assert not torch.allclose(dropped(*inputs), attend(*inputs, batch.layout, Rule(0.5)))
    assert torch.autograd.gradcheck(dropped, inputs, atol=1e-4)


def test_each_distinct_prefix_is_computed_once_and_predicts_its_own_labels():
    for seed in range(200):
        group = random_tree(np.random.default_rng(seed))
        batch = micro_batch(group, LIMITS, torch.device("cpu"))
        prefixes = [tuple(s.ids[:end]) for s in group for end in range(1, len(s.ids))]
        assert batch.ids.shape[1] == len(set(prefixes))
        assert len(set(zip(prefixes, batch.predictors.tolist(), strict=True))) == len(set(prefixes))
        assert batch.ids[0, batch.predictors].tolist() == [prefix[-1] for prefix in prefixes]
        assert batch.positions[0, batch.predictors].tolist() == [len(p) - 1 for p in prefixes]
        assert batch.labels.tolist() == [label for s in group for label in s.ids[1:]]
