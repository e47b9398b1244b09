"""LoRA on a base model whose turn markers are new or blank learns to stop on the end of a turn."""

import json

import torch
from peft import AutoPeftModelForCausalLM
from safetensors.torch import load_file

from launcher.preflight import inspect
from tests.pipeline.in_process import launch_here
from tests.preflight import cases
from tests.preflight.helpers import repaired, stock_tokenizer, written
from tests.preflight.vocabularies import EMBEDDING, HEAD, TURN_END

DIALOGUE = [{"role": "user", "content": "where?"}, {"role": "assistant", "content": "the river"}]
TRAINING = ["train.max_steps=150", "train.global_batch_size=1", "train.learning_rate=6e-3"]


def base_model(folder, path):
    """With tables as small as at initialisation, the frozen rows could never win a logit."""
    for name in folder.tensors.keys() & {EMBEDDING, HEAD}:
        folder.tensors[name] *= 20
    return written(folder, path)


def train(model, run):
    data, recipe = run.with_name("data.jsonl"), run.with_name("recipe.yaml")
    data.write_text((json.dumps({"messages": DIALOGUE}) + "\n") * 4)
    recipe.write_text(
        json.dumps({"model": str(model), "output": str(run), "data": {"path": str(data)}})
    )
    assert launch_here(*TRAINING, recipe=recipe) == 0
    return run / "final"


def assert_answers_and_stops(final):
    tokenizer, model = stock_tokenizer(final), AutoPeftModelForCausalLM.from_pretrained(final)
    prompt = tokenizer.apply_chat_template(
        DIALOGUE[:1], add_generation_prompt=True, return_tensors="pt"
    )
    answer = model.generate(**prompt, max_new_tokens=30)[0, prompt["input_ids"].shape[1] :]
    assert tokenizer.decode(answer) == DIALOGUE[1]["content"] + TURN_END
    assert inspect(final).verdict == "healthy"


def test_new_markers_are_learned_the_same_with_or_without_repairing_first(tmp_path):
    source = base_model(cases.template_markers_not_in_vocabulary().folder, tmp_path / "source")
    alone = train(source, tmp_path / "alone")
    after = train(repaired(source, tmp_path / "repaired"), tmp_path / "after")
    for final in (alone, after):
        assert_answers_and_stops(final)
    ours, theirs = (load_file(final / "adapter_model.safetensors") for final in (alone, after))
    torch.testing.assert_close(ours, theirs)
    rows = [tensor for name, tensor in ours.items() if "lora_" not in name]
    assert [len(tensor) for tensor in rows] == [2, 2]  # the markers alone, in embedding and head


def test_blank_markers_are_learned_with_a_tied_head(tmp_path):
    folder = cases.untrained_chat_rows().folder
    folder.files["config.json"]["tie_word_embeddings"] = True
    del folder.tensors[HEAD]
    assert_answers_and_stops(train(base_model(folder, tmp_path / "source"), tmp_path / "run"))
