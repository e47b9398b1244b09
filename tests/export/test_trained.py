"""Exports of runs that this package trained itself."""

from pathlib import Path

import pytest
import torch
import yaml
from peft import PeftModel
from transformers import AutoTokenizer

from launcher.export.formats import export_model
from launcher.preflight import inspect
from launcher.recipe import load_recipe
from tests.export.helpers import (
    IDS,
    four_bit_config,
    llama_greedy,
    llama_ids,
    load,
    logits,
    needs_llama_cpp,
)
from tests.train.harness import plain_recipe, train_here

ROOT = Path(__file__).parents[2]


def train(recipe):
    train_here(recipe)
    saved = recipe.model_dump(mode="json", warnings=False)
    (recipe.output / "recipe.yaml").write_text(yaml.safe_dump(saved))
    return recipe.output


@pytest.mark.parametrize(
    ("method", "model_type"),
    [("lora", "llama"), ("qlora", "llama"), ("qlora", "gpt2"), ("full", "llama")],
)
def test_a_run_with_a_new_token_is_merged(tmp_path, method, model_type):
    new_token = {"add_tokens": ["harbour lantern", "river"]}
    run = train(plain_recipe(tmp_path, model_type, method=method, tokenizer=new_token))
    (tmp_path / "model").rename(tmp_path / "gone")
    assert export_model(str(run), "merged", tmp_path / "out").notes == []
    if method == "full":
        trained = load(run / "final")
    else:
        options = {"quantization_config": four_bit_config()} if method == "qlora" else {}
        trained = PeftModel.from_pretrained(load(run / "base", **options), run / "final")
        trained.train(method == "qlora")
    [new_id] = AutoTokenizer.from_pretrained(tmp_path / "out").encode("harbour lantern")[1:]
    ids = torch.cat([IDS, torch.tensor([[new_id, 5]])], dim=1)
    merged = logits(load(tmp_path / "out"), ids)
    torch.testing.assert_close(merged, logits(trained, ids), atol=1e-4, rtol=0)
    assert (merged - logits(load(run / "base"), ids)).abs().max() > 0.01


@needs_llama_cpp
def test_smollm2_answers_in_llama_cpp_as_in_transformers(tmp_path, monkeypatch):
    monkeypatch.chdir(ROOT)
    short = ["train.max_steps=10", "train.global_batch_size=2", "train.learning_rate=2e-3"]
    short += ["train.schedule=constant"]
    recipe = load_recipe(ROOT / "recipes/quickstart.yaml", [f"output={tmp_path / 'run'}", *short])
    if any(found.code == "model-unavailable" for found in inspect(recipe.model).findings):
        pytest.skip("SmolLM2 cannot be downloaded")
    run = train(recipe)
    path = export_model(str(run), "gguf", tmp_path / "model.gguf").paths[0]
    model = PeftModel.from_pretrained(load(run / "base"), run / "final")
    tokenizer = AutoTokenizer.from_pretrained(run / "final")

    def continued(prompt, count):
        inputs = tokenizer(prompt, return_tensors="pt")
        assert llama_ids(path, prompt) == inputs.input_ids[0].tolist()
        ids = model.generate(**inputs, max_new_tokens=count, do_sample=False)
        return ids[0, inputs.input_ids.shape[1] :], llama_greedy(path, prompt, count)

    ids, text = continued("The days of the week:\n\n1. Monday\n\n2.", 20)
    assert len(ids) == 20
    assert text.rstrip("\n") == tokenizer.decode(ids).rstrip("\n")

    chat = [{"role": "user", "content": "Why is the sky blue?"}]
    prompt = tokenizer.apply_chat_template(chat, tokenize=False, add_generation_prompt=True)
    ids, text = continued(prompt, 80)
    assert text.startswith("Ahoy!")
    assert ids[-1] == tokenizer.eos_token_id
    assert text.rstrip() == tokenizer.decode(ids) + " [end of text]"
