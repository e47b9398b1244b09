"""The cache, the held-out rows and the steps of an epoch."""

from datetime import date
from unittest.mock import Mock

import numpy as np
import pytest

from launcher.data import Examples, open_data, sample_with_mask, shared_cache
from launcher.data.steps import Steps
from launcher.errors import LaunchError
from launcher.recipe.schema import TrainSettings
from tests import tiny
from tests.data.helpers import (
    decode,
    exchanges,
    notes,
    prepare,
    prepare_rows,
    tiny_tokenizer,
    write_rows,
)


def numbered(numbers):
    return [{"question": str(number), "answer": "a"} for number in numbers]


def numbers_in(examples):
    return [int(pair[0]) for pair in exchanges(examples)]


def stamp(dataset):
    return (dataset.folder / "ids.bin").stat().st_mtime_ns, dataset.summary["key"]


def test_the_same_input_reuses_the_cache(tmp_path):
    first = prepare_rows(tmp_path, numbered(range(5)))
    before = stamp(first)
    assert stamp(prepare_rows(tmp_path, numbered(range(5)), shuffle=False, seed=7)) == before


@pytest.mark.parametrize(
    "change",
    [
        {"rows": numbered([0, 1, 2, 3, 5])},
        {"tokenizer": tiny_tokenizer(tiny.TEMPLATE + " ")},
        {"tokenizer": tiny_tokenizer(words=("new",))},
        *({"system": "s"}, {"limit": 4}, {"max_length": 99}, {"context": 99}, {"seed": 1}),
        {"kwargs": {"enable_thinking": False}},
    ],
)
def test_any_other_input_makes_it_again(change, tmp_path):
    settings = {"rows": numbered(range(5)), "eval": 0.2}
    before = prepare_rows(tmp_path, **settings).summary["key"]
    assert prepare_rows(tmp_path, **settings | change).summary["key"] != before


def test_the_cache_needs_no_source_and_survives_a_failed_rebuild(tmp_path):
    dataset = prepare_rows(tmp_path, numbered([1, 22]))
    with pytest.raises(LaunchError):
        prepare_rows(tmp_path, [{"x": "y"}])
    (tmp_path / "rows.jsonl").unlink()
    again = open_data(dataset.folder.rename(tmp_path / "moved"))
    sequences = [again.train.sequences(index)[0] for index in (0, 1)]
    assert numbers_in(again.train) == [1, 22]
    assert again.train.origin(1) == f"{tmp_path}/rows.jsonl:2"
    assert again.train.token_counts.tolist() == [len(sequence.ids) for sequence in sequences]
    assert again.train.longest_sequence == len(sequences[1].ids)
    assert again.used_ids == sorted({*sequences[0].ids, *sequences[1].ids})
    assert again.sample_texts == [decode(sequence.ids) for sequence in sequences]
    assert sample_with_mask(again.folder) == [
        ("<|begin|><|im_start|>user\n1<|im_end|>\n<|im_start|>assistant\n", False),
        ("a<|im_end|>", True),
        ("\n", False),
    ]


def test_a_cut_cache_is_refused_and_made_again(tmp_path):
    folder = prepare_rows(tmp_path, numbered([1])).folder
    (folder / "ids.bin").write_bytes(b"1234")
    with pytest.raises(LaunchError, match=r"ids\.bin has changed"):
        open_data(folder)
    assert numbers_in(prepare_rows(tmp_path, numbered([1])).train) == [1]


def test_data_is_tokenized_once_for_any_number_of_folders(tmp_path, monkeypatch):
    path = write_rows(tmp_path / "rows.jsonl", numbered([1, 2]))
    first = prepare(tmp_path / "plan", path)
    with monkeypatch.context() as patch:
        patch.setattr("launcher.data.prepare.ExampleMaker", Mock(side_effect=AssertionError))
        second = prepare(tmp_path / "launch", path)
    assert second.summary == first.summary
    assert numbers_in(second.train) == [1, 2]

    (kept,) = shared_cache.cache_folder().iterdir()
    (kept / "ids.bin").write_bytes(bytes((kept / "ids.bin").stat().st_size))
    assert numbers_in(second.train) == numbers_in(prepare(tmp_path / "third", path).train) == [1, 2]


def test_the_shared_cache_is_bounded_and_may_be_unwritable(tmp_path, monkeypatch):
    monkeypatch.setattr(shared_cache, "KEPT_BYTES", 1)
    for number in range(3):
        prepare_rows(tmp_path, numbered([number]))
    assert len(list(shared_cache.cache_folder().iterdir())) == 1
    monkeypatch.setenv("LAUNCH_CACHE", str(tmp_path / "rows.jsonl"))
    assert numbers_in(prepare_rows(tmp_path, numbered([7])).train) == [7]


def test_a_stated_length_holds_for_a_model_without_a_limit(tmp_path):
    dataset = prepare_rows(tmp_path, numbered([1]), context=None, max_length=8192)
    assert dataset.summary["max_length"] == 8192


def test_a_dated_template_keeps_its_first_day(tmp_path, monkeypatch):
    tokenizer, days = tiny_tokenizer("{{ strftime_now('%d') }}" + tiny.TEMPLATE), []
    for day, folder in ((11, tmp_path), (12, tmp_path), (13, tmp_path / "another")):
        for module in ("launcher.tokenizer.template", "launcher.data.prepare"):
            monkeypatch.setattr(f"{module}.date", Mock(today=lambda day=day: date(2030, 1, day)))
        days.append(prepare_rows(folder, numbered([1]), tokenizer).sample_texts[0][:2])
    assert days == ["11", "11", "13"]


def test_a_share_is_held_out_by_the_seed_with_no_row_on_both_sides(tmp_path):
    rows, drawn = numbered([*range(80), *range(20)]), []
    for seed in (0, 1, 0):
        dataset = prepare_rows(tmp_path, rows, eval=0.2, seed=seed)
        train, held_out = numbers_in(dataset.train), numbers_in(dataset.eval)
        assert set(train).isdisjoint(held_out)
        assert len(train) + len(held_out) == 100
        assert len(held_out) in (19, 20)
        drawn.append(held_out)
    assert drawn[0] == drawn[2] != drawn[1]


@pytest.mark.parametrize("share", [0.01, 0.99])
def test_each_side_gets_at_least_one_row(share, tmp_path):
    dataset = prepare_rows(tmp_path, numbered([1, 2]), eval=share)
    assert len(dataset.train) == len(dataset.eval) == 1
    with pytest.raises(LaunchError, match="leaves no row to train on"):
        prepare_rows(tmp_path, numbered([1, 1]), eval=share)


def test_a_row_of_the_evaluation_file_is_not_trained_on(tmp_path):
    path = tmp_path / "held.csv"
    path.write_text("prompt,completion\n2,a\n9,a\n")
    dataset = prepare_rows(tmp_path, numbered([1, 2, 3, 4]), eval=str(path), limit=3)
    assert (numbers_in(dataset.train), numbers_in(dataset.eval)) == ([1, 3], [2, 9])
    assert notes(dataset) == [
        "rows.jsonl:2: skipped, in the evaluation data: it is only evaluated on"
    ]


def test_each_epoch_holds_every_example_once_in_a_new_order():
    steps = Steps(
        Examples({}, np.arange(10)), TrainSettings(global_batch_size=4, epochs=2), shuffle=True
    )
    batches = [steps.examples(step) for step in range(1, steps.total + 1)]
    assert list(map(len, batches)) == [4, 4, 2, 4, 4, 2]
    first, second = np.concatenate(batches).reshape(2, 10).tolist()
    assert sorted(first) == sorted(second) == list(range(10))
    assert first != second
    # A resumed run depends on this order never changing.
    assert first == np.random.RandomState([42, 0]).permutation(10).tolist()


def test_steps_follow_the_settings():
    assert (
        Steps(
            Examples({}, np.arange(50)), TrainSettings(global_batch_size=1, epochs=1.1), True
        ).total
        == 55
    )
    assert Steps(Examples({}, np.arange(3)), TrainSettings(epochs=0.01), True).total == 1
    steps = Steps(
        Examples({}, np.arange(3)), TrainSettings(global_batch_size=2, max_steps=5), shuffle=False
    )
    assert steps.total == 5
    assert [steps.examples(step).tolist() for step in (4, 5)] == [[2], [0, 1]]
