"""A result that has left its run goes back onto the model that it was trained from."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from huggingface_hub import constants
from peft import AutoPeftModelForCausalLM, PeftModel

from launcher.hub import Location
from tests.export.helpers import add_adapter, edit_json, lively_model, load
from tests.pipeline.in_process import launch_here, logits
from tests.tiny import tiny_data

RECIPE = """
model: model
output: run
data: {path: data.jsonl}
train: {global_batch_size: 4, max_steps: 2, learning_rate: 0.02, warmup: 0, precision: fp32}
"""


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    lively_model(tmp_path / "model")
    tiny_data(tmp_path / "data.jsonl")
    Path("recipe.yaml").write_text(RECIPE)


def assert_merges_to(launch, name, expected):
    status, _, error = launch("export", name, "--format", "merged", "--out", f"{name}-merged")
    assert status == 0, error
    np.testing.assert_allclose(logits(f"{name}-merged"), expected, atol=1e-4)


def test_a_result_stays_on_its_hub_revision(tmp_path, launch, monkeypatch):
    repository = tmp_path / "cache/models--team--model"
    (repository / "refs").mkdir(parents=True)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(repository.parent))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    main = repository / "refs/main"
    monkeypatch.setattr(
        "launcher.hub._from_hub",
        lambda name: Location(repository / "snapshots" / main.read_text(), name),
    )
    shutil.copytree("model", repository / "snapshots" / ("a" * 40))
    main.write_text("a" * 40)
    launch_here("model=team/model")
    expected = logits("run/final", base="run/base")
    lively_model(repository / "snapshots" / ("b" * 40), initializer_range=0.1)
    main.write_text("b" * 40)

    assert launch("export", "run", "--format", "adapter", "--out", "adapter")[0] == 0
    shutil.copytree("run/final", "alone")
    shutil.copytree("run/checkpoints/step-2", "checkpoint")
    shutil.rmtree("run")
    assert json.loads(Path("adapter/adapter_config.json").read_text())["revision"] == "a" * 40
    np.testing.assert_allclose(stock_logits("adapter"), expected, atol=1e-5)
    for name in ("adapter", "alone", "checkpoint"):
        assert_merges_to(launch, name, expected)


def stock_logits(adapter):
    model = AutoPeftModelForCausalLM.from_pretrained(adapter)
    return model(torch.arange(250, 290)[None]).logits.detach().numpy()


def test_a_copy_does_not_go_onto_the_new_base_of_a_run_that_was_started_again(tmp_path, launch):
    launch_here()
    expected = logits(shutil.copytree("run/final", "alone"), base="run/base")
    lively_model(tmp_path / "other", initializer_range=0.1)
    launch_here("model=other", overwrite=True)
    assert_merges_to(launch, "alone", expected)


def test_a_copy_that_was_trained_on_top_of_a_result_needs_its_own_run(launch):
    launch_here("method=full")
    launch_here("model=run/final", "output=second")
    expected = logits(shutil.copytree("second/final", "alone"), base="second/base")
    assert_merges_to(launch, "alone", expected)
    for name in ("second", "alone"):
        status, _, error = launch("export", name, "--format", "adapter", "--out", "adapter")
        assert (status, "--format merged" in error) == (2, True)
    shutil.rmtree("second")  # run/final is no stand-in: training on replaces it
    status, _, error = launch("chat", "alone", "--prompt", "river")
    assert (status, "`base/` of its own run" in error) == (2, True)


def test_a_run_that_began_with_an_adapter_exports_one_adapter_for_the_original(launch):
    add_adapter(Path("model"), "foreign", target_modules=["q_proj"], use_rslora=True)
    launch_here("model=foreign", "tokenizer.add_tokens=[river, harbour lantern]", "lora.rank=2")
    launch_here("model=run", "output=second", "lora.targets=[q_proj, up_proj]")
    ids = torch.tensor([[5, 264, 307, 300, 12]])  # the two added tokens are 264 and 307
    expected = PeftModel.from_pretrained(load("second/base"), "second/final")(ids).logits
    for folder in ("foreign", "run"):
        shutil.rmtree(folder)
    assert launch("export", "second", "--format", "adapter", "--out", "adapter")[0] == 0
    shutil.rmtree("second")
    assert "a local model, `model`" in Path("adapter/README.md").read_text()
    exported = AutoPeftModelForCausalLM.from_pretrained("adapter")
    torch.testing.assert_close(exported(ids).logits, expected, atol=1e-4, rtol=0)


def test_a_rewritten_original_is_noticed(tmp_path, launch):
    launch_here()
    lively_model(tmp_path / "model", initializer_range=0.1)
    notes = launch("export", "run", "--format", "adapter", "--out", "adapter")[2]
    assert "has changed since the run began" in notes
    shutil.copytree("run/final", "alone")
    shutil.move("run", "moved")
    status, _, error = launch("chat", "alone", "--prompt", "river")
    assert (status, "has changed" in error) == (2, True)
    edit_json(Path("alone/adapter_config.json"), base_model_name_or_path="moved/base")
    assert_merges_to(launch, "alone", logits("moved/final", base="moved/base"))
