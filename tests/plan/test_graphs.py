"""Which plans use CUDA graphs, and that their sizes suit every micro-batch."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from launcher.model.shape import model_shape
from launcher.plan.batching import computed_tokens, divide_step, inputs_of, shared_lengths
from launcher.plan.graphs import capacities
from launcher.plan.planner import replan
from launcher.plan.workload import Workload
from launcher.train.layers.chunks import depth_first
from launcher.train.layers.packing import micro_batch, padded_to, spans_of
from launcher.train.trials import heaviest_group
from tests.plan.test_batching import sequence
from tests.plan.test_planner import CONFIG, job, one_sequence

# As on a GPU, a batch gets no spare tokens until it is padded for a graph.
DEVICE = torch.device("meta")


@pytest.fixture(scope="module")
def shape():
    return model_shape(CONFIG)


def on_a_fast_card(slow):
    return replace(slow, hardware=replace(slow.hardware, matmul_rate=6e14))


def test_graphs_are_used_where_python_would_hold_the_card_up(shape):
    assert replan(on_a_fast_card(job(shape))).choices.graphs
    assert not replan(on_a_fast_card(job(shape, work=one_sequence(8192)))).choices.graphs
    assert not replan(on_a_fast_card(job(shape, "llama7b_full"))).choices.graphs
    assert not replan(job(shape, gpus=0)).choices.graphs


@pytest.mark.parametrize(
    ("model_type", "graphs"),
    [("qwen3_5_text", True), ("gemma3_text", True), ("gemma4_text", False), ("qwen3_moe", False)],
)
def test_graphs_need_kernels_with_fixed_shapes(model_type, graphs):
    shape = model_shape({"model_type": model_type, "hidden_size": 1024})
    assert replan(on_a_fast_card(job(shape))).choices.graphs == graphs


def random_step(rng, prefix, scale):
    lengths = 2 + np.minimum(rng.exponential(scale, 16), 998).astype(int)
    return [sequence([*range(prefix), *rng.integers(99, size=length)]) for length in lengths]


@pytest.mark.parametrize("prefix", [0, 500])
def test_every_micro_batch_has_a_graph_and_usual_ones_little_padding(shape, prefix):
    rng = np.random.default_rng(prefix)
    usual = [random_step(rng, prefix, 200) for _ in range(30)]
    tokens = np.mean([sum(len(inputs_of(each)) for each in step) for step in usual])
    work = Workload(99, prefix + 1000, 16, tokens, sum(shared_lengths(usual[0])), 1.5, 16)
    plan = replan(on_a_fast_card(job(shape, work=work)))
    limits, sizes = plan.choices.limits, capacities(plan.job, plan.choices)
    assert limits.share_prefixes == bool(prefix)
    shapes = {}

    def padding(steps):
        groups = [group for step in steps for group in divide_step(step, limits, 1)[0]]
        layouts = [padded_to(micro_batch(x, limits, DEVICE), sizes) for x in groups]
        for layout in (batch.layout for batch in layouts):
            fields = *spans_of(layout), *depth_first(layout, 3)
            own = [getattr(field, "shape", field) for field in fields]
            assert shapes.setdefault(layout.capacity, own) == own
        computed = sum(computed_tokens(group, limits) for group in groups)
        return sum(batch.layout.tokens for batch in layouts) / computed

    assert padding(usual) < 1.04
    # Evaluation data may be of any other kind.
    for start in (0, prefix, prefix + 990):
        padding([16 * random_step(rng, start, 1), random_step(rng, 0, 9999), []])


def test_any_workload_has_graphs_that_can_be_captured_and_hold_its_heaviest_batch(shape):
    for seed in range(40):
        rng = np.random.default_rng(seed)
        longest, count = int(2 ** rng.uniform(1, 11)), int(2 ** rng.uniform(0, 7))
        tokens = count * rng.uniform(1, longest)
        shared = tokens * rng.choice([0, 0.9]) * (count - 1) / count
        work = Workload(99, longest, count, tokens, shared, rng.uniform(1, 2), count)
        plan = replan(on_a_fast_card(job(shape, "llama7b_sft", "run.recompute=0", work=work)))
        limits, sizes = plan.choices.limits, capacities(plan.job, plan.choices)
        empty, heaviest = (micro_batch(x, limits, DEVICE) for x in ([], heaviest_group(plan)))
        for size in sizes:
            assert padded_to(empty, [size]).ids.shape == (1, size.tokens)
        assert not sizes or padded_to(heaviest, sizes).layout.capacity
