"""The delta rule on prefix trees, against its definition, one token at a time."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from launcher.data import Sequence
from launcher.plan.batching import in_order
from launcher.plan.graphs import Capacity
from launcher.train.layers.chunks import CHUNK, by_depth, depth_first
from launcher.train.layers.delta import delta_rule
from launcher.train.layers.packing import micro_batch, padded_to
from tests.train.test_attention import LIMITS

HEADS, KEYS, VALUES = 2, 12, 40


def random_tree(seed, device):
    """Branches within chunks and on their edges, and sequences that begin others."""
    rng, rows = np.random.default_rng(seed), [np.zeros(0, np.int32)]
    for _ in range(5):
        start = rows[rng.integers(len(rows))][: rng.choice([0, 5, CHUNK, 100, 2 * CHUNK, 999])]
        count = rng.choice([2, 30, CHUNK + 1, -len(start) % CHUNK + 1, 140])
        rows.append(np.append(start, rng.integers(1000, size=max(2, count))).astype(np.int32))
    group = [Sequence(ids, np.arange(len(ids)) > 0) for ids in rows[1:]]
    return micro_batch(in_order(group, LIMITS), LIMITS, torch.device(device))


def by_definition(layout, query, key, value, decay, beta):
    results = {}
    for path in layout.paths:
        state = query.new_zeros(HEADS, KEYS, VALUES)
        for slot in path.tolist():
            state = state * decay[slot, :, None].exp()
            new = beta[slot] * (value[slot] - (key[slot, :, None] @ state)[:, 0])
            state = state + key[slot, :, :, None] * new[:, None]
            results[slot] = (query[slot, :, None] @ state)[:, 0]
    return torch.stack([results[slot] for slot in range(layout.tokens)])


def assert_delta_rule_is_exact(order, seed, device="cpu", dtype=torch.float32, tolerance=1e-4):
    batch = random_tree(seed, device)
    if order is depth_first and seed % 2:
        batch = padded_to(batch, [Capacity(batch.layout.tokens + 20, 9999, 7, 999)])
    layout = batch.layout
    torch.manual_seed(seed)
    query, key, value, decay, beta, weights = (
        torch.randn(layout.tokens, HEADS, size) for size in (KEYS, KEYS, VALUES, 1, 1, VALUES)
    )
    inputs = [query, F.normalize(key, dim=2), value, -0.02 * decay.abs(), beta.sigmoid()]
    inputs = [x.requires_grad_() for x in inputs]

    chunks = order(layout, 0)
    *heads, decay, beta = (x.to(device)[chunks.slots].transpose(1, 2) for x in inputs)
    chunked = delta_rule(chunks, *(x.to(dtype) for x in heads), decay.cumsum(2), beta)
    ours = chunked.transpose(1, 2).flatten(0, 1)[chunks.places].float().cpu()
    found, expected = (
        (x, *torch.autograd.grad(x, inputs, weights))
        for x in (ours, by_definition(layout, *inputs))
    )
    for each, truth in zip(found, expected, strict=True):
        assert (each - truth).norm() < tolerance * truth.norm()


@pytest.mark.parametrize("seed", range(6))
def test_the_loop_by_depth(seed):
    assert_delta_rule_is_exact(by_depth, seed)


@pytest.mark.parametrize("seed", range(4))
def test_the_gpus_kernels_in_tritons_interpreter(seed):
    pytest.importorskip("triton")
    assert_delta_rule_is_exact(depth_first, seed)
