"""What surrounds the GPU's flash kernel and CUDA graphs, with plain stand-ins for both."""

from dataclasses import replace
from itertools import pairwise
from types import SimpleNamespace

import pytest
import torch

from launcher.plan.batching import divide_step
from launcher.train import loading, trials
from launcher.train.layers import attention, graphs
from tests.train.harness import branching_data, plain_recipe, train_here
from tests.train.reference import assert_matches_plain_loop
from tests.train.test_attention import RULES, assert_attention_is_exact
from tests.train.test_paths import DEVICE, long_group, settled


def each_span(
    query, key, value, query_starts, key_starts, sizes, scale, window_size_left=None, **_
):
    """Per span: its slices, its tensors with heads first, and its masked scores."""
    for spans in zip(pairwise(query_starts.tolist()), pairwise(key_starts.tolist()), strict=True):
        own, keys = (slice(*span) for span in spans)
        q = query[own].transpose(0, 1)
        k, v = (
            x[keys].transpose(0, 1).repeat_interleave(len(q) // x.shape[1], 0) for x in (key, value)
        )
        assert q.shape[1] <= sizes[0] and k.shape[1] <= sizes[1]
        behind = torch.arange(k.shape[1] - q.shape[1], k.shape[1])[:, None] - torch.arange(
            k.shape[1]
        )
        hidden = (behind < 0) | (behind > (window_size_left or k.shape[1]))
        yield own, keys, q, k, v, (scale * q @ k.mT).masked_fill(hidden, -torch.inf)


def flash_forward(query, key, value, query_starts, key_starts, *sizes, **options):
    result, totals = torch.full_like(query, torch.nan), torch.empty(query.shape[1::-1])
    for own, *_, v, scores in each_span(
        query, key, value, query_starts, key_starts, sizes, **options
    ):
        result[own], totals[:, own] = (scores.softmax(-1) @ v).transpose(0, 1), scores.logsumexp(-1)
    return result, totals, None, None, None


def flash_backward(grad, query, key, value, result, totals, *starts_and_sizes, **options):
    """As the kernel does, it trusts `result` and `totals`, and leaves spare rows unwritten."""
    grads = [torch.full_like(x, torch.nan) for x in (query, key, value)]
    spans = each_span(query, key, value, *starts_and_sizes[:2], starts_and_sizes[2:], **options)
    for own, keys, q, k, v, scores in spans:
        weights, g = (scores - totals[:, own, None]).exp(), grad[own].transpose(0, 1)
        along = (grad[own] * result[own]).sum(-1).t()[..., None]
        grad_scores = options["scale"] * weights * (g @ v.mT - along)
        grads[0][own] = (grad_scores @ k).transpose(0, 1)
        for total, part in zip(grads[1:], (grad_scores.mT @ q, weights.mT @ g), strict=True):
            total[keys] = part.unflatten(0, (key.shape[1], -1)).sum(1).transpose(0, 1)
    return grads


@pytest.fixture
def flash_on_a_cpu(monkeypatch):
    kernels = {
        "_flash_attention_forward": flash_forward,
        "_flash_attention_backward": flash_backward,
    }
    monkeypatch.setattr(attention, "aten", SimpleNamespace(**kernels))
    monkeypatch.setattr(attention, "flash_serves", lambda *_: True)


@pytest.mark.parametrize("name", RULES)
def test_spans_sinks_and_shared_keys(name, flash_on_a_cpu):
    for seed in range(8):
        assert_attention_is_exact(seed, RULES[name])


def with_graphs(plan, **sizes):
    job = replace(plan.job, workload=replace(plan.job.workload, longest=160, sequences=8))
    sizes |= {"micro_batch_tokens": 400, "micro_batch_keys": 900, "micro_batch_sequences": 8}
    return replace(plan, job=job, choices=replace(plan.choices, graphs=True, **sizes))


def assert_graphs_change_no_gradient(folder, family, precision, tolerance, **choices):
    objective, plan, _ = settled(folder, family, precision=precision)
    plan = with_graphs(plan, **choices)
    objective.train().follow(plan.choices)
    objective.adapters.data.normal_(std=0.03)
    groups = [long_group(), long_group()[3:], long_group()[-1:], long_group()]
    groups = [divide_step(group, plan.choices.limits, 1)[0][0] for group in groups]
    trained = [x for x in objective.parameters() if x.requires_grad]

    def gradients():
        batches = [objective.micro_batch(group, DEVICE) for group in groups]
        assert all(bool(batch.layout.capacity) == bool(objective.graphs) for batch in batches)
        grads = [torch.autograd.grad(objective(batch), trained) for batch in batches]
        return [torch.stack(each).flatten(1).float() for each in zip(*grads, strict=True)]

    all_expected = gradients()
    assert trials.capture_graphs(objective, plan, DEVICE, pytest.fail).choices.graphs
    for found, expected in zip(gradients(), all_expected, strict=True):
        assert ((found - expected).norm(dim=1) <= tolerance * expected.norm(dim=1)).all()
    return trained


@pytest.fixture
def graphs_on_a_cpu(monkeypatch, flash_on_a_cpu):
    """A replay runs the pass again, on the same buffers and tables as a graph would."""

    def rehearse(*passes):
        for each in passes:
            each()

    recorder = SimpleNamespace(rehearse=rehearse, record=lambda work: work)
    monkeypatch.setattr(graphs, "Recorder", lambda: recorder)


@pytest.mark.parametrize("share", [False, True])
def test_padding_to_a_graphs_size_changes_no_gradient(tmp_path, graphs_on_a_cpu, share):
    choices = {"share_prefixes": share, "recomputed_layers": int(share)}
    assert_graphs_change_no_gradient(tmp_path, "qwen3", "fp32", 1e-4, **choices)


def test_graphs_pass_a_gradient_to_trained_tokens(tmp_path, graphs_on_a_cpu, monkeypatch):
    monkeypatch.setattr(loading, "rows_to_train", lambda _: list(range(0, 300, 3)))
    assert len(assert_graphs_change_no_gradient(tmp_path, "gemma3", "fp32", 1e-4)) > 1


def test_a_run_with_graphs_and_evaluation_matches_the_plain_loop(tmp_path, graphs_on_a_cpu):
    held_out = branching_data(tmp_path / "eval.jsonl", rows=30, seed=1)
    recipe = plain_recipe(tmp_path, data={"eval": str(held_out)})
    assert train_here(recipe, change=with_graphs)["graph_sizes"]
    assert_matches_plain_loop(recipe)


def fails_between_passes(work):
    assert work.__name__ == "_forward"
    work()


@pytest.mark.parametrize(
    ("record", "reason"),
    [(lambda work: lambda: None, "they change the gradient"), (fails_between_passes, "Assertion")],
)
def test_a_run_goes_on_without_graphs_that_do_not_work(
    tmp_path, graphs_on_a_cpu, monkeypatch, capsys, record, reason
):
    monkeypatch.setattr(graphs.Recorder(), "record", record)
    recipe = plain_recipe(tmp_path)
    assert not train_here(recipe, change=with_graphs)["graph_sizes"]
    assert f"Not using CUDA graphs: {reason}" in capsys.readouterr().err
    assert_matches_plain_loop(recipe)


@pytest.mark.parametrize(
    "message",
    [
        "CUDA error: out of memory",
        "Triton Error [CUDA]: out of memory",
        "CUDA driver error: CUDA_ERROR_OUT_OF_MEMORY",
        "CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`",
    ],
)
def test_each_librarys_way_of_running_out_of_memory_is_known(message):
    assert trials.is_out_of_memory(RuntimeError(message))
    assert not trials.is_out_of_memory(RuntimeError("CUDA error: an illegal memory access"))


def test_a_trial_that_leaves_no_room_for_exact_adamw_says_so(tmp_path, monkeypatch, capsys):
    def survives(objective, plan, device):
        return plan.choices.optimizer == "adamw_8bit"

    monkeypatch.setattr(trials, "needs_trial", lambda plan: True)
    monkeypatch.setattr(trials, "_survives", survives)
    monkeypatch.setattr(trials, "TIGHTER", 0.99)
    plan = train_here(plain_recipe(tmp_path, method="full", train={"max_steps": 1}))
    assert plan["optimizer"] == "adamw_8bit"
    assert "Training with 8-bit moments" in capsys.readouterr().err
