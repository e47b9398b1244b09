"""Folders whose files might not all be meant for training."""

import pytest

from launcher.errors import LaunchError
from tests.data.helpers import prepare, write_rows


def folder_of(tmp_path, *names):
    for name in names:
        write_rows(tmp_path / "rows" / name, [{"prompt": name, "response": "stone"}])
    return tmp_path / "rows"


def advised_glob(refusal):
    return str(refusal.value).split("`")[-2]


@pytest.mark.parametrize(
    "other", ["test.jsonl", "Val.json", "dev/part1.jsonl", "test-00000-of-00001.jsonl"]
)
def test_a_test_file_is_named_and_the_advised_glob_takes_it(tmp_path, other):
    with pytest.raises(LaunchError, match="evaluation data") as refusal:
        prepare(tmp_path / "a", folder_of(tmp_path, "chats.jsonl", other))
    assert len(prepare(tmp_path / "b", advised_glob(refusal)).train) == 2


@pytest.mark.parametrize("copy", ["data/train-1.json", "alpaca.json", "backup/train-1.jsonl"])
def test_a_copy_of_the_data_is_named_and_the_advised_glob_takes_it(tmp_path, copy):
    rows = [{"prompt": f"q{number}", "response": "a"} for number in range(4)]
    write_rows(tmp_path / "rows/data/train-1.jsonl", rows[:2])
    write_rows(tmp_path / "rows/data/train-2.jsonl", rows[2:])
    write_rows(tmp_path / "rows" / copy, rows[::-1])
    with pytest.raises(LaunchError, match=r"4 row\(s\) would be trained twice") as refusal:
        prepare(tmp_path / "a", tmp_path / "rows")
    assert copy in str(refusal.value)
    assert len(prepare(tmp_path / "b", advised_glob(refusal)).train) == 8


def test_files_of_one_name_that_share_few_rows_are_all_read(tmp_path):
    for name in ("2023/rows.jsonl", "2024/rows.jsonl", "2024/rows.json"):
        own = [{"prompt": name, "response": answer} for answer in "ab"]
        write_rows(tmp_path / "rows" / name, [*own, *[{"prompt": "Hi", "response": "Hello"}] * 3])
    assert len(prepare(tmp_path / "a", tmp_path / "rows").train) == 15


def test_a_name_that_only_mentions_tests_is_training_data(tmp_path):
    folder = folder_of(tmp_path, "chats.jsonl", "unit_test_help.jsonl", "developers.jsonl")
    assert len(prepare(tmp_path / "a", folder).train) == 3


def test_a_test_file_that_is_the_evaluation_data_is_only_evaluated_on(tmp_path):
    folder = folder_of(tmp_path, "chats.jsonl", "test.jsonl")
    dataset = prepare(tmp_path / "a", folder, eval=str(folder / "test.jsonl"))
    assert (len(dataset.train), len(dataset.eval)) == (1, 1)
