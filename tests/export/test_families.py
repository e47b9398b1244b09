"""Merged exports of wrappers, mixtures of experts and quantized folders."""

import json

import pytest
import torch
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from launcher.export.formats import export_model
from tests.export.helpers import family_run, logits
from tests.families import family_model, stock_model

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
