import io

import pytest
from gguf import GGUFReader
from peft import PeftModel
from transformers import AutoTokenizer

from tests.export.helpers import TURN_END, edit_json, load, make_run
from tests.inference.helpers import greedy, wordy_model
from tests.pipeline.in_process import launch_here
from tests.tiny import TEMPLATE, tiny_data, tiny_model

THINKING_TEMPLATE = TEMPLATE + (
    "{% if add_generation_prompt and enable_thinking is false %}<think></think>{% endif %}"
)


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


@pytest.mark.parametrize("asked_for", [True, False])
def test_chat_and_gguf_use_the_mode_of_training(tmp_path, launch, asked_for):
    """The template thinks by default. The recipe, or else rows without reasoning, turn that off."""
    source = wordy_model(tmp_path / "model")
    (source / "chat_template.jinja").write_text(THINKING_TEMPLATE)
    tiny_data(tmp_path / "data.jsonl")
    (tmp_path / "recipe.yaml").write_text("{model: model, output: run, data: {path: data.jsonl}}")
    switch = ["tokenizer.chat_template_kwargs={enable_thinking: false}"] * asked_for
    launch_here("train.max_steps=1", "train.precision=fp32", *switch)
    tokenizer, chat = AutoTokenizer.from_pretrained(source), [{"role": "user", "content": "river"}]

    def prompt(**options):
        return tokenizer.apply_chat_template(chat, add_generation_prompt=True, **options)

    model = PeftModel.from_pretrained(load(tmp_path / "run/base"), tmp_path / "run/final")
    answers = []
    for thinks in (False, True):
        inputs = prompt(enable_thinking=thinks, return_tensors="pt")
        ids = model.generate(**inputs, max_new_tokens=8, do_sample=False)
        answers.append(tokenizer.decode(ids[0, -8:]) + "\n")
    assert launch("chat", "run", "--prompt", "river", "--max-tokens", 8)[1] == answers[0]
    assert answers[0] != answers[1]

    assert launch("export", "run", "--format", "merged", "--out", "merged")[0] == 0
    assert launch("export", "merged", "--format", "gguf", "--out", "model.gguf")[0] == 0
    stored = GGUFReader(tmp_path / "model.gguf").fields["tokenizer.chat_template"].contents()
    # llama.cpp passes enable_thinking=true of its own accord.
    assert prompt(chat_template=stored, enable_thinking=True) == prompt(enable_thinking=False)
    assert "</think>" in (tmp_path / "Modelfile").read_text()
