import json
import shutil
import subprocess
import sys

import pytest
import torch
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file, save_file
from transformers import AutoTokenizer, GenerationConfig

from launcher.errors import LaunchError
from launcher.export import merged
from launcher.export.formats import export_model
from launcher.model import writer
from launcher.preflight import inspect
from tests.export.helpers import (
    TURN_END,
    TURN_START,
    add_adapter,
    edit_json,
    lively_model,
    load,
    logits,
    make_run,
    sentencepiece_folder,
)
from tests.tiny import TEMPLATE, tiny_model

ROWS = [TURN_START, TURN_END]
BOTH_ENDS = {"embed_tokens": ROWS, "lm_head": ROWS}


def merge(tmp_path, source="run", **options):
    return export_model(str(tmp_path / source), "merged", tmp_path / "out", **options)


def assert_same_logits(tmp_path, adapted):
    torch.testing.assert_close(logits(load(tmp_path / "out")), logits(adapted), atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("model_type", "settings", "lora"),
    [
        ("llama", {}, {"trainable_token_indices": BOTH_ENDS}),
        ("llama", {"tie_word_embeddings": True}, {"trainable_token_indices": ROWS}),
        ("qwen3", {}, {"use_rslora": True, "target_modules": ["q_proj", "lm_head"]}),
        ("gemma", {}, {"trainable_token_indices": ROWS}),
        ("phi3", {}, {}),
        ("gpt2", {}, {"trainable_token_indices": ROWS, "fan_in_fan_out": True}),
        ("opt", {}, {"trainable_token_indices": ROWS}),
        ("bloom", {}, {"rank_pattern": {"dense": 2}, "alpha_pattern": {r"h\.1.*": 5}}),
        ("mixtral", {"num_local_experts": 2}, {}),
        ("mamba", {}, {"target_modules": ["in_proj", "x_proj"], "trainable_token_indices": ROWS}),
    ],
)
def test_merged_logits_equal_the_adapters(tmp_path, model_type, settings, lora):
    source = tiny_model(tmp_path / "source", model_type, **settings)
    before = logits(load(source))
    adapted = make_run(source, tmp_path / "run", **lora)
    assert (logits(adapted) - before).abs().max() > 0.01
    assert merge(tmp_path).notes == []  # a note would say that the whole model was loaded
    assert_same_logits(tmp_path, adapted)


@pytest.mark.parametrize(
    ("model_type", "lora"),
    [
        ("llama", {"trainable_token_indices": BOTH_ENDS}),
        ("llama", {"target_modules": ["q_proj"]}),  # the other layers were 4-bit too
        ("gpt2", {}),
    ],
)
def test_qlora_is_merged_into_the_weights_that_it_was_trained_on(tmp_path, model_type, lora):
    source = tiny_model(tmp_path / "source", model_type, hidden_size=64)
    adapted = make_run(source, tmp_path / "run", four_bit=True, **lora)
    assert merge(tmp_path).notes == []
    assert_same_logits(tmp_path, adapted)


def test_qlora_in_bf16_rounds_the_base_as_training_did(tmp_path):
    from bitsandbytes.functional import dequantize_4bit

    options = {"four_bit": True, "dtype": torch.bfloat16, "target_modules": ["q_proj"]}
    adapted = make_run(tiny_model(tmp_path / "s"), tmp_path / "run", precision="bf16", **options)
    merge(tmp_path)
    name = "model.layers.1.mlp.up_proj.weight"
    packed = adapted.get_base_model().get_parameter(name)
    written = load_file(tmp_path / "out/model.safetensors")[name]
    assert written.equal(dequantize_4bit(packed.data, packed.quant_state))


@pytest.mark.parametrize(
    ("model_type", "settings", "lora"),
    [
        ("llama", {}, {"use_dora": True, "modules_to_save": ["lm_head"]}),
        ("llama", {"tie_word_embeddings": True}, {"target_modules": ["lm_head", "v_proj"]}),
    ],
)
def test_other_adapters_are_merged_by_peft(tmp_path, model_type, settings, lora):
    adapted = make_run(tiny_model(tmp_path / "s", model_type, **settings), tmp_path / "run", **lora)
    assert "whole model in memory" in merge(tmp_path).notes[0]
    assert_same_logits(tmp_path, adapted)


def test_old_checkpoints_with_short_names_and_a_second_copy_of_the_head(tmp_path):
    source = tiny_model(tmp_path / "source", "gpt2")
    tensors = load_file(source / "model.safetensors")
    tensors = {name.removeprefix("transformer."): tensor for name, tensor in tensors.items()}
    tensors["lm_head.weight"] = tensors["wte.weight"]
    tensors["h.0.mlp.c_fc.weight"] = tensors["h.0.mlp.c_fc.weight"].T.contiguous().T
    torch.save(tensors, source / "pytorch_model.bin")
    (source / "model.safetensors").unlink()
    adapted = make_run(source, tmp_path / "run", trainable_token_indices=ROWS, fan_in_fan_out=True)
    assert merge(tmp_path).notes == []
    assert_same_logits(tmp_path, adapted)


@pytest.mark.parametrize(
    ("precision", "asked", "written"),
    [("fp32", None, torch.float32), ("bf16", None, torch.bfloat16), ("fp32", "F16", torch.float16)],
)
def test_a_16_bit_base_is_merged_in_the_precision_of_training(tmp_path, precision, asked, written):
    source = tiny_model(tmp_path / "source")
    load(source, dtype=torch.bfloat16).save_pretrained(source)
    adapted = make_run(source, tmp_path / "run", precision=precision)
    merge(tmp_path, dtype=asked)
    assert load(tmp_path / "out", dtype="auto").dtype == written
    tolerance = 1e-4 if written == torch.float32 else 1e-2
    assert (logits(load(tmp_path / "out")) - logits(adapted)).abs().max() < tolerance


def test_a_moved_run_gives_a_sharded_folder_that_needs_nothing_else(tmp_path, monkeypatch):
    monkeypatch.setattr(writer, "SHARD_BYTES", 50_000)
    adapted = make_run(tiny_model(tmp_path / "source"), tmp_path / "first")
    (tmp_path / "first").rename(tmp_path / "run")
    merge(tmp_path)
    shutil.rmtree(tmp_path / "run")
    out = tmp_path / "out"
    assert len(list(out.glob("*.safetensors"))) > 2
    assert_same_logits(tmp_path, adapted)
    assert AutoTokenizer.from_pretrained(out).chat_template == TEMPLATE
    assert GenerationConfig.from_pretrained(out).eos_token_id in (TURN_END, [TURN_END])
    assert inspect(str(out)).verdict == "healthy"
    assert "library_name: transformers" in (out / "README.md").read_text()
    assert not any(str(tmp_path).encode() in path.read_bytes() for path in out.iterdir())
    assert [path.name for path in tmp_path.iterdir()] == ["out"]


def test_an_adapter_from_elsewhere_has_its_base_repaired_first(tmp_path):
    base = sentencepiece_folder(tmp_path / "base", spare_rows=2)
    (base / "added_tokens.json").write_text(json.dumps({"<tool>": 320}))
    edit_json(base / "tokenizer_config.json", tokenizer_class="LLaMATokenizer")
    adapted = add_adapter(base, tmp_path / "adapter")
    merge(tmp_path, "adapter")
    out = tmp_path / "out"
    assert_same_logits(tmp_path, adapted)
    assert (out / "tokenizer.model").read_bytes() == (base / "tokenizer.model").read_bytes()
    assert AutoTokenizer.from_pretrained(out).convert_tokens_to_ids("<tool>") == 320
    assert json.loads((out / "added_tokens.json").read_text()) == {"<tool>": 320}


def test_an_adapter_from_elsewhere_with_a_grown_embedding(tmp_path):
    model = load(base := tiny_model(tmp_path / "base"))
    tokenizer = AutoTokenizer.from_pretrained(base)
    tokenizer.add_tokens(["<tool>"])
    model.resize_token_embeddings(len(tokenizer))
    adapted = get_peft_model(model, LoraConfig(target_modules=["v_proj"], init_lora_weights=False))
    adapted.save_pretrained(tmp_path / "adapter", save_embedding_layers=True)
    tokenizer.save_pretrained(tmp_path / "adapter")
    merge(tmp_path, "adapter")
    assert_same_logits(tmp_path, adapted)
    assert AutoTokenizer.from_pretrained(tmp_path / "out").get_vocab() == tokenizer.get_vocab()


def test_an_adapter_of_another_model_is_refused(tmp_path):
    add_adapter(tiny_model(tmp_path / "base"), tmp_path / "adapter")
    tiny_model(tmp_path / "base", intermediate_size=48)
    with pytest.raises(LaunchError, match="trained on another model"):
        merge(tmp_path, "adapter")


@pytest.mark.parametrize(("value", "message"), [(1e6, "--dtype bf16"), (torch.nan, "NaN")])
def test_weights_that_would_not_be_finite_are_refused(tmp_path, value, message):
    path = lively_model(tmp_path / "model") / "model.safetensors"
    tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
    tensors["model.layers.1.mlp.up_proj.weight"][3, 3] = value
    save_file(tensors, path, {"format": "pt"})
    with pytest.raises(LaunchError, match=message):
        merge(tmp_path, "model", dtype="f16")
    assert [path.name for path in tmp_path.iterdir()] == ["model"]


def test_a_file_that_does_not_read_back_is_not_kept(tmp_path, monkeypatch):
    def write_badly(tensors, folder):
        writer.write_shards(tensors, folder)
        path = folder / "model.safetensors"
        path.write_bytes(path.read_bytes()[:-4] + bytes(4))

    monkeypatch.setattr(merged, "write_shards", write_badly)
    tiny_model(tmp_path / "model")
    with pytest.raises(LaunchError, match="did not read back"):
        merge(tmp_path, "model")
    assert not (tmp_path / "out").exists()


MEASURE = """
import re, sys
from pathlib import Path
from launcher.export.formats import export_model
for run in sys.argv[1:]:
    export_model(run, "merged", Path(run) / "out")
    print(re.search(r"VmHWM:\\s+(\\d+)", Path("/proc/self/status").read_text())[1])
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_merging_holds_a_tensor_at_a_time(tmp_path):
    large = {"hidden_size": 512, "intermediate_size": 2048, "num_hidden_layers": 16}
    for name, settings in {"small": {}, "large": large}.items():
        make_run(tiny_model(tmp_path / "source", **settings), tmp_path / name)
    command = [sys.executable, "-c", MEASURE, tmp_path / "small", tmp_path / "large"]
    small, large = map(int, subprocess.check_output(command).split())
    written = (tmp_path / "large/out/model.safetensors").stat().st_size
    assert written > 200e6
    assert (large - small) * 1024 < written / 4
