"""Adapters that leave their run: exported for the original model, or copied alone."""

import shutil
from pathlib import Path

import pytest
import torch
from huggingface_hub.utils import DEFAULT_IGNORE_PATTERNS, filter_repo_objects
from peft import AutoPeftModelForCausalLM, PeftModel
from transformers import AutoTokenizer

from tests.export.helpers import IDS, load, logits
from tests.export.test_trained import train
from tests.train.harness import plain_recipe

NEW_TOKENS = {"add_tokens": ["river", "harbour lantern", "never in the data"]}


def uploaded(folder):
    """The files that `hf upload` would send."""
    names = [str(path.relative_to(folder)) for path in Path(folder).rglob("*") if path.is_file()]
    sent = filter_repo_objects(names, ignore_patterns=DEFAULT_IGNORE_PATTERNS)
    return {name: Path(folder, name).read_bytes() for name in sent}


@pytest.mark.parametrize(
    ("config", "tokenizer"),
    [
        ({}, {}),
        ({}, NEW_TOKENS),
        ({"tie_word_embeddings": True}, NEW_TOKENS),
        ({"vocab_size": 328}, NEW_TOKENS),  # the new tokens take spare rows
    ],
)
def test_the_result_outlives_its_run(tmp_path, launch, config, tokenizer):
    data = {"system": "quiet"}
    run = train(plain_recipe(tmp_path, config=config, tokenizer=tokenizer, data=data))
    last = len(AutoTokenizer.from_pretrained(run / "final")) - 1
    ids = torch.cat([IDS, torch.tensor([[last, last - 1, 5]])], dim=1)
    expected = logits(PeftModel.from_pretrained(load(run / "base"), run / "final"), ids)
    asking = ("--prompt", "river", "--max-tokens", 5)
    answer = launch("chat", run, *asking)[:2]
    status, _, notes = launch("export", run, "--format", "adapter", "--out", "adapter")
    assert (status, "vLLM refuses" in notes) == (0, bool(tokenizer))
    shutil.copytree(run / "final", tmp_path / "alone")
    shutil.rmtree(run)

    exported = AutoPeftModelForCausalLM.from_pretrained(tmp_path / "adapter")
    torch.testing.assert_close(logits(exported, ids), expected, atol=1e-5, rtol=0)
    assert not any(str(run).encode() in content for content in uploaded("adapter").values())
    for name in ("alone", "adapter"):
        assert launch("chat", name, *asking)[:2] == answer
    assert launch("export", "alone", "--format", "merged", "--out", "merged")[0] == 0
    torch.testing.assert_close(logits(load(tmp_path / "merged"), ids), expected, atol=1e-4, rtol=0)


def test_an_export_knows_its_system_prompt_and_an_upload_does_not(tmp_path, launch):
    system = "secret harbour words"
    run = train(plain_recipe(tmp_path, data={"system": system}))
    asking = ("--prompt", "river", "--max-tokens", 8)
    answer = launch("chat", run, *asking)[1]
    for kind, with_local_path in (("adapter", ["adapter_config.json"]), ("merged", [])):
        assert launch("export", run, "--format", kind, "--out", kind)[0] == 0
        assert launch("chat", kind, *asking)[1] == answer
        sent = uploaded(kind)
        assert not any(system.encode() in content for content in sent.values())
        assert [name for name in sent if str(tmp_path).encode() in sent[name]] == with_local_path
        shutil.rmtree(Path(kind, ".cache"))
        _, other, notes = launch("chat", kind, *asking)
        assert other != answer and "--system" in notes
        assert launch("chat", kind, *asking, "--system", system)[1] == answer


def test_an_upload_of_final_or_best_has_no_system_prompt(tmp_path, launch):
    system = "secret harbour words"
    run = train(plain_recipe(tmp_path, method="full", data={"system": system, "eval": 0.2}))
    asking = ("--prompt", "river", "--max-tokens", 8)
    for name in ("final", "best"):
        assert not any(system.encode() in content for content in uploaded(run / name).values())
        answer = launch("chat", run / name, *asking, "--system", system)[1]
        assert answer != launch("chat", run / name, *asking, "--system", "")[1]
        assert launch("chat", shutil.copytree(run / name, name), *asking)[1] == answer
        for folder in (run / name, Path(name)):
            shutil.rmtree(folder / ".cache")
        assert launch("chat", run / name, *asking)[1] == answer  # from the run's recipe
        assert "--system" in launch("chat", name, *asking)[2]


def test_what_has_no_portable_adapter_says_why(tmp_path, launch):
    run = train(plain_recipe(tmp_path / "full", method="full"))
    status, _, error = launch("export", run, "--format", "adapter", "--out", "out")
    assert (status, "whole model" in error) == (2, True)
    shutil.copytree(run / "final", tmp_path / "alone")
    rows = ("--data", tmp_path / "full/data.jsonl", "--json", "--max-tokens", 2)
    assert launch("eval", "alone", *rows)[:2] == launch("eval", run, *rows)[:2]

    run = train(plain_recipe(tmp_path / "biased", "phi", tokenizer=NEW_TOKENS))
    status, _, error = launch("export", run, "--format", "adapter", "--out", "out")
    assert (status, "rows of a bias" in error) == (2, True)
    assert not (tmp_path / "out").exists()
