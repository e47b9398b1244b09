"""Folders whose files might not all be meant for training."""

import pytest

from launcher.errors import LaunchError
from tests.data.helpers import prepare, write_rows


def folder_of(tmp_path, *names):
    for name in names:
        write_rows(tmp_path / "rows" / name, [{"prompt": name, "response": "stone"}])
    return tmp_path / "rows"


@pytest.mark.parametrize(
    ("other", "cause"),
    [
        ("test.jsonl", "evaluation data"),
        ("Val.json", "evaluation data"),
        ("dev/part1.jsonl", "evaluation data"),
        ("test-00000-of-00001.jsonl", "evaluation data"),
        ("chats.json", "two formats"),
    ],
)
def test_a_doubtful_file_is_named_and_the_advised_glob_takes_it(tmp_path, other, cause):
    folder = folder_of(tmp_path, "chats.jsonl", other)
    with pytest.raises(LaunchError, match=cause) as refusal:
        prepare(tmp_path / "a", folder)
    advised = str(refusal.value).split("`")[-2]
    assert len(prepare(tmp_path / "b", advised).train) == 2


def test_a_name_that_only_mentions_tests_is_training_data(tmp_path):
    folder = folder_of(tmp_path, "chats.jsonl", "unit_test_help.jsonl", "developers.jsonl")
    assert len(prepare(tmp_path / "a", folder).train) == 3


def test_a_test_file_that_is_the_evaluation_data_is_only_evaluated_on(tmp_path):
    folder = folder_of(tmp_path, "chats.jsonl", "test.jsonl")
    dataset = prepare(tmp_path / "a", folder, eval=str(folder / "test.jsonl"))
    assert (len(dataset.train), len(dataset.eval)) == (1, 1)
