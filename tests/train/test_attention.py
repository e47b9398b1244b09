"""Packed attention on random prefix trees equals attention on each sequence alone."""

import numpy as np
import pytest
import torch

from launcher.data import Sequence
from launcher.plan.split import Limits, in_order, inputs_of
from launcher.train.layers.attention import attend
from launcher.train.layers.packing import micro_batch

LIMITS = Limits(10**6, 10**6, share_prefixes=True, padded=False)


def random_tree(rng, longest=14):
    """With two tokens to choose from, sequences branch at every depth and some repeat."""
    lengths = rng.integers(2, longest, rng.integers(1, 12))
    group = [Sequence(rng.integers(2, size=n).astype(np.int32), np.arange(n) > 0) for n in lengths]
    return in_order(group, LIMITS)


def assert_attention_is_exact(seed, window, device="cpu", dtype=torch.float32, tolerance=1e-4):
    group = random_tree(np.random.default_rng(seed))
    batch = micro_batch(group, LIMITS, torch.device(device))
    torch.manual_seed(seed)
    shapes = [(batch.ids.shape[1], heads, 16) for heads in (4, 2, 2)]
    inputs = [torch.randn(shape).to(device, dtype).requires_grad_() for shape in shapes]
    ours = attend(*inputs, batch.layout, 0.3, window)[batch.predictors].float()

    expected = []
    for slots in batch.predictors.split([len(inputs_of(sequence)) for sequence in group]):
        query, key, value = (x[slots].float().transpose(0, 1) for x in inputs)
        scores = 0.3 * query @ key.repeat_interleave(2, 0).mT
        behind = torch.arange(len(slots))[:, None] - torch.arange(len(slots))
        hidden = ((behind < 0) | (behind >= (window or len(slots)))).to(device)
        weights = scores.masked_fill(hidden, -torch.inf).softmax(-1)
        expected.append((weights @ value.repeat_interleave(2, 0)).transpose(0, 1))
    expected = torch.cat(expected)
    grad = torch.randn_like(expected)
    both = [(result, *torch.autograd.grad(result, inputs, grad)) for result in (ours, expected)]
    torch.testing.assert_close(*both, rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize("window", [None, 4])
def test_random_trees(window):
    for seed in range(60):
        assert_attention_is_exact(seed, window)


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
