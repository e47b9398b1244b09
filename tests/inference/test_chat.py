import io

import pytest

from tests.export.helpers import TURN_END, edit_json, load, make_run
from tests.inference.helpers import greedy, wordy_model
from tests.tiny import tiny_model


@pytest.mark.parametrize("four_bit", [False, True])
def test_chat_answers_with_the_adapter_and_the_recipes_system_prompt(tmp_path, launch, four_bit):
    source = wordy_model(tmp_path / "source")
    edit_json(source / "generation_config.json", do_sample=True, repetition_penalty=5.0)
    adapted = make_run(source, tmp_path / "run", system="quiet", four_bit=four_bit)
    chat = [{"role": "system", "content": "quiet"}, {"role": "user", "content": "river"}]
    ids, tokenizer = greedy(adapted, tmp_path / "run/final", chat, 30)
    status, answer, error = launch("chat", "run", "--prompt", "river", "--max-tokens", 30)
    assert (status, answer) == (0, tokenizer.decode(ids) + "\n")
    assert "did not stop by itself" in error


def test_chat_stops_at_a_stop_token_and_says_so(tmp_path, launch):
    adapted = make_run(wordy_model(tmp_path / "source"), tmp_path / "run")
    final = tmp_path / "run/final"
    ids, tokenizer = greedy(adapted, final, [{"role": "user", "content": "river"}], 4)
    edit_json(final / "generation_config.json", eos_token_id=[TURN_END, ids[-1]])
    _, answer, error = launch("chat", "run", "--prompt", "river")
    assert answer == tokenizer.decode(ids[: ids.index(ids[-1])]) + "\n"
    assert "(stopped by itself" in error


def test_chat_remembers_the_conversation_until_told_to_forget(tmp_path, launch, monkeypatch):
    folder = wordy_model(tmp_path / "model")
    monkeypatch.setattr("sys.stdin", io.StringIO("river\n\nstone\n/new\nriver\n"))
    first, second, third = launch("chat", "model", "--max-tokens", 8)[1].splitlines()
    turns = zip(["user", "assistant", "user"], ["river", first, "stone"], strict=True)
    chat = [{"role": role, "content": content} for role, content in turns]
    ids, tokenizer = greedy(load(folder), folder, chat, 8)
    assert (second, third) == (tokenizer.decode(ids), first)


@pytest.mark.parametrize("model_type", ["gpt2", "bloom", "mamba"])
def test_chat_gives_a_model_without_a_template_the_alpaca_prompt(tmp_path, launch, model_type):
    (tiny_model(tmp_path / "model", model_type) / "chat_template.jinja").unlink()
    options = ("--max-tokens", 3, "--temperature", 0.7)
    status, _, error = launch("chat", "model", "--prompt", "river", *options)
    assert status == 0
    assert "Alpaca prompt" in error


def test_a_prompt_longer_than_the_context_is_refused(tmp_path, launch):
    tiny_model(tmp_path / "model")
    status, _, error = launch("chat", "model", "--prompt", "x" * 600)
    assert status == 2
    assert "context is 512" in error
