"""Quantized folders train as their dequantized twins do, in the bytes that the plan assumes."""

import gc
import json

import pytest
import torch

from launcher.errors import LaunchError
from launcher.export.formats import export_model
from launcher.model import quantized
from launcher.model.loader import load_model, open_folder
from launcher.model.shape import model_shape, shape_of_folder
from launcher.model.targets import nf4_weights
from launcher.model.weights import open_tensors
from launcher.plan.weights import weight_bytes
from launcher.train.layers.experts import use_grouped_experts
from tests.families import family_config, family_model, stock_model
from tests.model.folders import bitsandbytes_model, fp8_model, mxfp4_model
from tests.model.helpers import assert_matches_stock, recipe_for, through_nf4
from tests.train.harness import train_here

FOLDERS = {
    "fp8 blocks": lambda folder: fp8_model(folder, "qwen3_moe"),
    "fp8 tensor": lambda folder: fp8_model(folder, "ministral3", "tensor"),
    "fp8 rows": lambda folder: fp8_model(folder, "qwen3", "rows"),
    "mxfp4": mxfp4_model,
    "bitsandbytes": lambda folder: bitsandbytes_model(folder, "smollm3"),
}


@pytest.mark.parametrize("name", FOLDERS)
def test_each_format_reads_as_its_dequantized_twin(tmp_path, name):
    folder, plain = FOLDERS[name](tmp_path / "model")
    ours, expected = open_folder(folder)[1], open_tensors(plain)
    assert ours.keys() == expected.keys()
    for key, tensor in ours.items():
        assert tensor.shape == expected[key].shape
        assert tensor.load().float().equal(expected[key].load().float()), key


def nothing(name):
    return False


def attention(name):
    return name.endswith("proj.weight")


def attention_and_experts(name):
    return name.endswith(("proj.weight", "proj"))


@pytest.mark.parametrize(
    ("name", "method", "is_rounded"),
    [
        ("fp8 tensor", "lora", nothing),
        ("fp8 blocks", "qlora", attention_and_experts),
        ("mxfp4", "lora", nothing),
        ("mxfp4", "qlora", attention),
        ("bitsandbytes", "lora", nothing),
    ],
)
def test_each_format_trains_and_exports(tmp_path, name, method, is_rounded):
    from peft import PeftModel

    folder, plain = FOLDERS[name](tmp_path / "model")
    recipe = recipe_for(folder, tmp_path, method=method, repair=method == "lora")
    train_here(recipe)
    assert_matches_stock(recipe, lambda: through_nf4(plain, is_rounded))

    export_model(str(recipe.output / "final"), "merged", tmp_path / "merged")
    assert "quantization_config" not in (tmp_path / "merged/config.json").read_text()
    tuned = PeftModel.from_pretrained(through_nf4(plain, is_rounded), recipe.output / "final")
    ids = torch.arange(20)[None]
    ours, expected = (m(input_ids=ids).logits for m in (stock_model(tmp_path / "merged"), tuned))
    assert (ours - expected).norm() < 1e-3 * expected.norm()


@pytest.mark.parametrize("settings", [{"method": "full"}, {"run": {"zero": 3}}])
def test_a_full_run_and_stage_3_dequantize(tmp_path, settings):
    folder, plain = mxfp4_model(tmp_path / "model")
    recipe = recipe_for(folder, tmp_path, train={"learning_rate": 2e-5}, **settings)
    train_here(recipe)
    assert_matches_stock(recipe, lambda: through_nf4(plain, nothing))


def tensor_bytes():
    gc.collect()
    tensors = [each for each in gc.get_objects() if issubclass(type(each), torch.Tensor)]
    storages = [tensor.untyped_storage() for tensor in tensors if tensor.is_cpu]
    return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())


@pytest.mark.parametrize("published", [False, True])
def test_the_planned_bytes_are_those_in_memory(tmp_path, published):
    sizes = {"hidden_size": 256, "intermediate_size": 256, "num_local_experts": 8}
    if published:
        folder, method = mxfp4_model(tmp_path / "model", **sizes)[0], "lora"
    else:
        folder, method = family_model(tmp_path / "model", "gpt_oss", **sizes), "qlora"
    shape = shape_of_folder(folder)
    nf4 = nf4_weights(shape) if method == "qlora" else None
    before = tensor_bytes()
    model = load_model(folder, torch.bfloat16, "cpu", keep_4bit=True, nf4=nf4)
    use_grouped_experts(model)
    planned = weight_bytes(recipe_for(folder, tmp_path, method=method), shape, 2)
    assert tensor_bytes() - before == pytest.approx(planned, rel=0.02)
    assert planned < 0.75 * shape.parameters


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ({"quant_method": "gptq", "bits": 4}, "gptq"),
        ({"quant_method": "awq"}, "awq"),
        ({"quant_method": "compressed-tensors", "format": "pack-quantized"}, "compressed-tensors"),
        ({"quant_method": "bitsandbytes", "load_in_8bit": True}, "8-bit bitsandbytes"),
    ],
)
def test_other_formats_are_refused_from_the_config_alone(settings, named):
    with pytest.raises(LaunchError, match=f"quantized with {named}.*unquantized model"):
        model_shape(family_config("qwen3").to_dict() | {"quantization_config": settings})


def test_lost_scales_are_refused(tmp_path):
    folder, _ = fp8_model(tmp_path / "model", "qwen3")
    tensors = open_tensors(folder)
    del tensors["model.layers.1.mlp.up_proj.weight_scale_inv"]
    with pytest.raises(LaunchError, match=r"layers\.1\.mlp\.up_proj\.weight is quantized"):
        quantized.dequantized(json.loads((folder / "config.json").read_text()), tensors)
