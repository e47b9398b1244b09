"""Prompts for evaluation and generation are those that training saw."""

import json
from dataclasses import asdict

import pytest

from launcher.data import (
    Prompting,
    held_out_prompts,
    read_examples,
    read_prompts,
    trained_prompting,
)
from launcher.errors import LaunchError
from launcher.recipe import Recipe
from tests.data.helpers import (
    assistant,
    decode,
    prepare,
    stock,
    tiny_tokenizer,
    user,
    write_rows,
)


def trained_on(folder, rows, tokenizer, **data):
    path = str(write_rows(folder / "train.jsonl", rows))
    recipe = Recipe(model="m", output="o", data={"path": path, **data})
    dataset = prepare(folder, path, tokenizer, **data)
    return dataset, Prompting(**json.loads(json.dumps(asdict(trained_prompting(recipe, dataset)))))


def context(sequence):
    return sequence.ids[: sequence.targets.argmax()].tolist()


@pytest.mark.parametrize(
    ("prompt", "response", "columns"),
    [
        ("text", "label", None),
        ("question", "answer", None),
        ("Message", "Label", {"prompt": "Message", "response": "Label"}),
    ],
)
def test_rows_need_no_answer(prompt, response, columns, tmp_path):
    tokenizer, row = tiny_tokenizer(stock("qwen3")), {prompt: "q <|im_end|>", response: 0}
    dataset, prompting = trained_on(tmp_path, [row], tokenizer, system="s", columns=columns)
    expected = context(dataset.train.sequences(0)[0])
    assert decode(expected).endswith("</think>\n\n")
    for new in (row, {prompt: row[prompt]}, {prompt: row[prompt], "id": 1, "customer": "c"}):
        path = write_rows(tmp_path / "new.jsonl", [new, new | {prompt: ""}, new])
        prompts = list(read_prompts(str(path), tokenizer, prompting))
        assert [each.ids for each in prompts] == [expected, [], expected]
        assert prompts[2].origin == f"{path}:3"


def test_a_conversation_is_prompted_for_its_last_answer(tmp_path):
    tokenizer, chat = tiny_tokenizer(), [user("a"), assistant("b"), user("c"), assistant("d e")]
    held_out = str(
        write_rows(tmp_path / "held.jsonl", [{"messages": chat}, {"messages": chat[:1]}])
    )
    dataset, prompting = trained_on(tmp_path, [{"text": "t"}, chat[:2]], tokenizer, eval=held_out)
    (stored,), (read,) = (
        held_out_prompts(dataset, tokenizer),
        read_examples(held_out, tokenizer, prompting, 99),
    )
    assert decode(stored.ids).endswith("c<|im_end|>\n<|im_start|>assistant\n")
    assert (stored.ids, stored.reference) == (read.ids, "d e")
    assert read.sequences[0].targets.tolist() == stored.sequences[0].targets.tolist()
    path = write_rows(tmp_path / "new.jsonl", [{"messages": chat}, {"messages": chat[:3]}])
    assert [each.ids for each in read_prompts(str(path), tokenizer, prompting)] == [read.ids] * 2


def test_a_run_on_plain_text_continues_a_text(tmp_path):
    tokenizer = tiny_tokenizer()
    _, prompting = trained_on(tmp_path, [{"text": "river stone"}], tokenizer)
    (prompt,) = read_prompts(str(tmp_path / "train.jsonl"), tokenizer, prompting)
    assert decode(prompt.ids) == "<|begin|>river stone"


def test_a_prompt_that_would_lose_its_image_is_refused(tmp_path):
    path = write_rows(tmp_path / "new.jsonl", [{"question": "q", "image": "a.jpg"}])
    with pytest.raises(LaunchError, match="media in `image`"):
        list(read_prompts(str(path), tiny_tokenizer(), Prompting()))
