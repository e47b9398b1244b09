"""Merged exports of wrappers, mixtures of experts and quantized folders."""

import json

import pytest
import torch
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from launcher.export.formats import export_model
from launcher.inference import loading
from tests.export.helpers import add_adapter, edit_json, family_run, logits
from tests.export.test_trained import train
from tests.families import family_model, stock_model
from tests.model.folders import bitsandbytes_model, fp8_model, mxfp4_model
from tests.train.harness import plain_recipe

RANKS = {"rank_pattern": {"experts.down_proj": 2}, "alpha_pattern": {"experts.down_proj": 3}}


def merge(tmp_path, name="run"):
    assert export_model(str(tmp_path / name), "merged", tmp_path / "out").notes == []
    return stock_model(tmp_path / "out")


def shapes(folder):
    return {name: tensor.shape for name, tensor in load_file(folder / "model.safetensors").items()}


@pytest.mark.parametrize(
    "family", ["qwen3_moe", "qwen3_5_moe", "gemma3", "gemma4", "ministral3", "gpt_oss"]
)
def test_the_merged_model_is_the_one_that_came_with_the_adapters_logits(tmp_path, family):
    adapted = family_run(tmp_path, family, RANKS if "moe" in family else None)
    torch.testing.assert_close(logits(merge(tmp_path)), logits(adapted), atol=2e-4, rtol=0)
    base, out = tmp_path / "run/base", tmp_path / "out"
    assert shapes(out) == shapes(base)
    for path in base.glob("*processor*"):
        assert (out / path.name).read_bytes() == path.read_bytes()
    for key in ("architectures", "model_type"):
        ours, theirs = (json.loads((f / "config.json").read_text())[key] for f in (out, base))
        assert ours == theirs


def test_an_adapter_of_a_wrappers_text_model_goes_onto_the_whole_wrapper(tmp_path, launch):
    text_model = AutoModelForCausalLM.from_pretrained(
        family_model(tmp_path / "base", "qwen3_5", "float32")
    )
    config = LoraConfig(target_modules=["q_proj", "in_proj_qkv"], init_lora_weights=False)
    adapted = get_peft_model(text_model, config)
    adapted.save_pretrained(tmp_path / "adapter")
    merged = merge(tmp_path, "adapter")
    torch.testing.assert_close(logits(merged), logits(adapted), atol=2e-4, rtol=0)
    asking = ("--prompt", "river", "--max-tokens", 6)
    assert launch("chat", "adapter", *asking)[:2] == launch("chat", "out", *asking)[:2]


@pytest.mark.parametrize(
    ("write", "family"),
    [(fp8_model, ["qwen3_moe"]), (mxfp4_model, []), (bitsandbytes_model, ["qwen3"])],
)
def test_an_adapter_on_a_quantized_base_is_merged_into_its_dequantized_weights(
    tmp_path, launch, write, family
):
    base, plain = write(tmp_path / "base", *family)
    experts = {} if family == ["qwen3"] else {"target_parameters": ["experts.down_proj"]}
    adapted = add_adapter(plain, tmp_path / "adapter", target_modules=["v_proj"], **experts)
    edit_json(tmp_path / "adapter/adapter_config.json", base_model_name_or_path=str(base))
    merged = merge(tmp_path, "adapter")
    torch.testing.assert_close(logits(merged), logits(adapted), atol=2e-4, rtol=0)
    asking = ("--prompt", "river", "--max-tokens", 6)
    assert launch("chat", "adapter", *asking)[:2] == launch("chat", "out", *asking)[:2]


def test_qlora_on_a_mixture_is_merged_and_answers_as_it_was_trained(tmp_path, launch, monkeypatch):
    model = str(family_model(tmp_path / "mixture", "qwen3_moe"))
    recipe = plain_recipe(tmp_path, method="qlora", data={"eval": 0.3}, train={"epochs": 2})
    run = train(recipe.model_copy(update={"model": model}))
    trained = json.loads((run / "eval.jsonl").read_text().splitlines()[-1])["loss"]

    def loss(*arguments):
        return json.loads(launch("eval", *arguments, "--json", "--max-tokens", 2)[1])["tuned"][
            "loss"
        ]

    assert loss("run") == pytest.approx(trained, rel=1e-4)
    merge(tmp_path)
    expected = loss("run", "--data", "data.jsonl")
    assert loss("out", "--data", "data.jsonl") == pytest.approx(expected, rel=1e-4)
    monkeypatch.setattr(loading, "USABLE_MEMORY", 0)  # so it stays in 4 bits, and runs in bf16
    assert loss("run") == pytest.approx(trained, rel=2e-2)
