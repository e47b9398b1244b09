"""Splitting loses nothing, keeps to its limits and balances ranks."""

from collections import Counter
from dataclasses import replace

import numpy as np

from launcher.data import Sequence
from launcher.plan.batching import Limits, computed_tokens, divide_step, inputs_of


def sequence(ids):
    return Sequence(np.array(ids, np.int32), np.arange(len(ids)) > 0)


def test_random_steps_keep_every_sequence_within_the_limits():
    for seed in range(300):
        rng = np.random.default_rng(seed)
        group = [
            sequence(rng.integers(3, size=n)) for n in rng.integers(2, 30, rng.integers(1, 20))
        ]
        padded = bool(rng.integers(2))
        limits = Limits(*rng.integers(10, 120, 2).tolist(), not padded and seed % 2, padded)
        limits = replace(limits, sequences=seed % 5)
        ranks, at_least = rng.integers(1, 5, 2).tolist()
        shares = divide_step(group, limits, ranks, at_least)
        assert len(shares) == ranks
        assert len({len(share) for share in shares}) == 1
        assert any(share[-1] for share in shares)
        batches = [batch for share in shares for batch in share]
        assert Counter(id(s) for batch in batches for s in batch) == Counter(map(id, group))
        for batch in (batch for batch in batches if len(batch) > 1):
            assert computed_tokens(batch, limits) <= limits.tokens
            assert sum(len(inputs_of(s)) for s in batch) <= limits.keys
            assert len(batch) <= (limits.sequences or len(group))


def test_questions_about_one_document_stay_on_one_rank():
    group = [sequence([document] * 100 + [ask] * 5) for ask in (7, 8, 9) for document in (1, 2)]
    limits = Limits(1000, 1000, share_prefixes=True, padded=False)
    for (batch,) in divide_step(group, limits, ranks=2):
        assert computed_tokens(batch, limits) == 100 + 3 * 4


def test_ranks_are_balanced_by_tokens_and_not_by_examples():
    group = [sequence([first] * length) for first, length in enumerate([31, 31, 91, 31])]
    limits = Limits(1000, 1000, share_prefixes=True, padded=False)
    assert [computed_tokens(batch, limits) for (batch,) in divide_step(group, limits, 2)] == [
        90,
        90,
    ]


def test_tokens_after_the_last_target_are_not_computed():
    trailing = Sequence(np.arange(6, dtype=np.int32), np.array([0, 0, 1, 1, 0, 0], bool))
    assert inputs_of(trailing).tolist() == [0, 1, 2]
