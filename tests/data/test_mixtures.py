"""Entries of `data.path` with settings of their own, and long plain text."""

import random
from collections import Counter
from itertools import pairwise

import numpy as np
import pytest
import tokenizers

from launcher.data.holdout import related_groups
from launcher.data.steps import Steps
from launcher.errors import LaunchError
from launcher.recipe.schema import TrainSettings
from tests import tiny
from tests.data.helpers import (
    NAMED,
    exchanges,
    notes,
    prepare,
    prepare_rows,
    tiny_tokenizer,
    tokenizer_of,
    write_rows,
)


def data_set(folder, name, count, prompt="question", response="answer"):
    rows = [{prompt: f"{name}{number}", response: "a"} for number in range(count)]
    return write_rows(folder / f"{name}.jsonl", rows)


def epochs(dataset, count, **train):
    """The prompts of each epoch, from its steps."""
    steps = Steps(dataset.train, TrainSettings(epochs=count, global_batch_size=3, **train), True)
    prompts = [example[-2] for example in exchanges(dataset.train)]
    batches = [[prompts[i] for i in steps.examples(step + 1)] for step in range(steps.total)]
    starts = range(0, steps.total + 1, steps.per_epoch)
    return [[name for batch in batches[a:b] for name in batch] for a, b in pairwise(starts)]


def test_each_entry_has_its_own_columns_system_split_and_limit(tmp_path):
    data_set(tmp_path / "folder", "train", 2)
    data_set(tmp_path / "folder", "test", 1)
    columns = {"prompt": "Message", "response": "Label"}
    tickets = data_set(tmp_path, "t", 5, *columns.values())
    entries = [
        {"path": tickets, "columns": columns, "system": "Sort.", "limit": 2},
        data_set(tmp_path, "g", 1),
        {"path": tmp_path / "folder", "split": "test", "system": ""},
    ]
    held_out = data_set(tmp_path, "h", 1, *columns.values())
    dataset = prepare(tmp_path, entries, system="Help.", eval=str(held_out))
    assert exchanges(dataset.train) == [
        *[("Sort.", "t0", "a"), ("Sort.", "t1", "a"), ("Help.", "g0", "a"), ("test0", "a")]
    ]
    assert exchanges(dataset.eval) == [("Sort.", "h0", "a")]


def test_an_entrys_settings_are_never_passed_over(tmp_path):
    chats, texts = data_set(tmp_path, "a", 1), write_rows(tmp_path / "b.jsonl", [{"text": "t"}])
    with pytest.raises(LaunchError, match="names `typo`, but there is no such column"):
        prepare(tmp_path, [{"path": chats, "columns": {"prompt": "typo"}}, texts])
    with pytest.raises(LaunchError, match="no place for a system prompt"):
        prepare(tmp_path, [chats, {"path": texts, "system": "s"}])
    with pytest.raises(LaunchError, match="weights make an epoch of over"):
        prepare(tmp_path, [{"path": chats, "weight": 1e12}])
    (line,) = prepare(tmp_path, [chats, texts], limit=1).summary["left_out"]
    assert line.endswith("b.jsonl: the row limit was reached before it")


def test_weights_say_how_often_an_epoch_takes_each_row(tmp_path):
    weights = {"a": 3, "b": 0.25, "c": 1.5}
    entries = [{"path": data_set(tmp_path, n, 8), "weight": w} for n, w in weights.items()]
    dataset = prepare(tmp_path, entries)
    four = epochs(dataset, 4)
    for epoch in four:
        assert Counter(name[0] for name in epoch) == {"a": 24, "b": 2, "c": 12}
    assert Counter(name for epoch in four for name in epoch) == {
        f"{name}{number}": 4 * weight for name, weight in weights.items() for number in range(8)
    }
    assert epochs(dataset, 2) == four[:2] != epochs(dataset, 2, seed=1)


def test_a_held_out_row_never_reaches_training_through_a_repeat(tmp_path):
    path = data_set(tmp_path, "a", 20)
    entries = [{"path": path, "weight": 3, "system": "One."}, {"path": path, "system": "Two."}]
    dataset = prepare(tmp_path, entries, eval=0.25)
    held_out = {example[-2] for example in exchanges(dataset.eval)}
    (epoch,) = epochs(dataset, 1)
    assert len(held_out) == 5
    assert Counter(epoch) == {f"a{n}": 4 for n in range(20) if f"a{n}" not in held_out}


def test_groups_are_the_connected_components():
    rng = np.random.RandomState(0)
    for _ in range(30):
        tokens, rows = rng.randint(25, size=(2, 30))
        linked = (tokens[:, None] == tokens) | (rows[:, None] == rows)
        expected = np.linalg.matrix_power(linked, 32).argmax(axis=1)
        assert related_groups(tokens, rows).tolist() == expected.tolist()


@pytest.mark.parametrize("has_bos", [True, False])
def test_long_text_is_split_so_that_each_token_is_a_target_once(has_bos, tmp_path):
    backend = tokenizers.Tokenizer.from_str(tiny.tokenizer_json())
    backend.post_processor = backend.post_processor if has_bos else None
    tokenizer = tokenizer_of(backend.to_str(), tiny.TEMPLATE, NAMED)
    text = " ".join(random.Random(0).choices(tiny.WORDS, k=60))
    whole = backend.encode(text + "<|im_end|>").ids
    for limit in (2, 7, len(whole) - 1):
        examples = prepare_rows(tmp_path, [{"text": text}], tokenizer, max_length=limit).train
        parts = [examples.sequences(index)[0] for index in range(len(examples))]
        assert [id_ for part in parts for id_ in part.ids[part.targets]] == whole[1:]
        assert examples.longest_sequence == limit
        firsts = whole[:1] * len(parts) if has_bos else whole[: -1 : limit - 1]
        assert [part.ids[0] for part in parts] == firsts


def test_the_parts_of_a_text_stay_on_one_side(tmp_path):
    rng = random.Random(0)
    rows = [{"text": " ".join(rng.choices(tiny.WORDS, k=40))} for _ in range(4)]
    dataset = prepare_rows(tmp_path, rows, tiny_tokenizer(), max_length=30, eval=0.25)
    train, held_out = (
        {side.origin(index).partition(" (")[0] for index in range(len(side))}
        for side in (dataset.train, dataset.eval)
    )
    assert len(train | held_out) == len(train) + len(held_out) == 4
    assert notes(dataset)[0].startswith("rows.jsonl:1: in parts: ")
