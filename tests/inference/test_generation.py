"""Batched answers and losses against a plain loop over stock PEFT, one row at a time."""

import random

import numpy as np
import pytest
import torch

from launcher.data import Sequence
from launcher.inference import generation
from launcher.inference.generation import Generator
from launcher.inference.result import open_result
from launcher.inference.sampling import Sampling
from tests.export.helpers import edit_json, family_run, lively_model, make_run

STOPS = list(range(0, 300, 9))  # many, so that rows end at different steps
LONG_ROPE = {"rope_type": "longrope", "short_factor": [1.0] * 8, "long_factor": [4.0] * 8}


def prompts_behind_a_prefix(count=9):
    rng = random.Random(0)
    prefix = rng.choices(range(300), k=24)
    return [prefix + rng.choices(range(300), k=rng.randint(1, 14)) for _ in range(count)]


@torch.no_grad()
def assert_greedy(model, answer, limit, stop_ids):
    """One stock forward pass of the row alone gives the likeliest token at every place."""
    ids = torch.tensor([answer.prompt + answer.ids])
    *likeliest, following = model(input_ids=ids).logits[0, len(answer.prompt) - 1 :].argmax(-1)
    assert answer.ids == likeliest
    assert set(answer.ids).isdisjoint(stop_ids)
    assert following in stop_ids if answer.finished else len(answer.ids) == limit


def check(run, adapted, prompts, limit=8, context=10**6):
    """Compare answers and losses. Returns how many tokens were computed for the answers."""
    edit_json(run / "final/generation_config.json", eos_token_id=STOPS)
    with open_result(str(run)) as result:
        generator = Generator(result)
        list(generator.answers(prompts[:3], Sampling(1)))  # the self-checks
        counts = []
        embedding = generator._model.get_input_embeddings()
        hook = embedding.register_forward_pre_hook(
            lambda _, inputs: counts.append(inputs[0].numel())
        )
        answers = list(generator.answers(prompts, Sampling(limit)))
        hook.remove()
        assert [answer.prompt for answer in answers] == prompts
        for answer in answers:
            room = min(limit, context - len(answer.prompt))
            assert_greedy(adapted, answer, room, result.stop_ids)

        sequences = [Sequence(np.array(p), np.arange(len(p)) % 24 < 3) for p in prompts]
        for sequence in sequences:
            sequence.targets[:24] = False
        for sequence, loss in zip(sequences, generator.losses(sequences), strict=True):
            ids = torch.tensor(sequence.ids)
            with torch.no_grad():
                logits = adapted(input_ids=ids[None]).logits[0, :-1]
            each = torch.nn.functional.cross_entropy(logits, ids[1:], reduction="none")
            assert loss == pytest.approx(each[sequence.targets[1:]].sum().item(), rel=1e-4)
    return sum(counts)


@pytest.mark.parametrize(
    ("family", "settings", "shares"),
    [
        ("qwen3_moe", {}, True),
        ("deepseek_v3", {}, True),
        ("ministral3", {}, True),
        ("gemma4", {"sliding_window": 64}, True),
        ("gemma3", {}, False),  # the rows are longer than its window
        ("gpt_oss", {}, False),
        ("qwen3_5", {}, False),
        ("phi3", {"rope_parameters": LONG_ROPE, "original_max_position_embeddings": 33}, None),
    ],
)
def test_every_family_answers_as_it_does_alone(tmp_path, family, settings, shares):
    adapted = family_run(tmp_path, family, **settings)
    prompts = prompts_behind_a_prefix()
    if shares is None:  # LongRoPE: rows that stay short, beside rows that are long from the start
        prompts = [prompts[0][:25], prompts[1][:25], *(p * 2 for p in prompts[:2])]
    computed = check(tmp_path / "run", adapted, prompts)
    assert shares is None or (computed < sum(map(len, prompts))) == shares


@pytest.mark.parametrize(
    ("model_type", "settings"),
    [("bloom", {}), ("mamba", {}), ("rwkv", {"attention_hidden_size": 32}), ("opt", {})],
)
def test_older_models_answer_as_they_do_alone(tmp_path, model_type, settings):
    source = lively_model(tmp_path / "source", model_type, **settings)
    targets = {"target_modules": ["in_proj"]} if model_type == "mamba" else {}
    check(
        tmp_path / "run", make_run(source, tmp_path / "run", **targets), prompts_behind_a_prefix(5)
    )


def test_a_row_at_the_end_of_the_context_does_not_cut_the_others_short(tmp_path):
    source = lively_model(tmp_path / "source", "gpt2", n_positions=40)
    adapted = make_run(source, tmp_path / "run", fan_in_fan_out=True)
    check(tmp_path / "run", adapted, prompts_behind_a_prefix(), context=40)


def test_rows_that_outlast_their_batch_are_carried_on_across_windows(tmp_path, monkeypatch):
    monkeypatch.setattr(generation, "RESTART_COST", -(10**6))  # every step ends its batch
    monkeypatch.setattr(generation, "WINDOWS", (3, 5))
    source = lively_model(tmp_path / "source", tie_word_embeddings=True)
    adapted = make_run(source, tmp_path / "run", trainable_token_indices=[5, 7])
    check(tmp_path / "run", adapted, prompts_behind_a_prefix(14))
