"""Model folders in the quantized formats that people publish, made without the code under test.

Each writer also returns the folder of the same model with its weights dequantized.
"""

import json
import re
import shutil

import torch
from safetensors.torch import load_file, save_file

from tests.families import family_class, family_model, family_tokenizer

MATRICES = re.compile(r"layers\.\d+\.(self_attn|mlp)\..*proj\.weight$")
FP8_SETTINGS = {
    "blocks": {
        "quant_method": "fp8",
        "activation_scheme": "dynamic",
        "weight_block_size": [16, 48],
    },
    "tensor": {"quant_method": "fp8", "activation_scheme": "static", "weight_block_size": None},
    "rows": {"quant_method": "compressed-tensors", "format": "float-quantized"},
}


def _rewrite(folder, tensors, plain_tensors, settings):
    plain = shutil.copytree(folder, folder.with_name(f"{folder.name}-plain"))
    for where, contents in ((folder, tensors), (plain, plain_tensors)):
        (where / "model.safetensors").unlink()
        save_file(contents, where / "model.safetensors", {"format": "pt"})
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": settings}))
    return folder, plain


def fp8_model(folder, family, scaling="blocks"):
    """Scales are powers of two, so that bf16 holds the dequantized weights exactly."""
    tensors = load_file(family_model(folder, family) / "model.safetensors")
    plain = dict(tensors)
    for name in filter(MATRICES.search, list(tensors)):
        weight = tensors[name].float()
        rows, columns = weight.shape
        height, width = {"blocks": (16, 48), "tensor": (rows, columns), "rows": (1, columns)}[
            scaling
        ]
        scales = 2.0 ** torch.randint(-8, -4, (-(-rows // height), -(-columns // width)))
        each = torch.kron(scales, torch.ones(height, width))[:rows, :columns]
        tensors[name] = (weight / each).to(torch.float8_e4m3fn)
        plain[name] = (tensors[name].float() * each).bfloat16()
        suffix = "_scale" if scaling == "rows" else "_scale_inv"
        tensors[name + suffix] = scales.squeeze() if scaling == "tensor" else scales
        if scaling == "tensor":
            tensors[name.replace(".weight", ".activation_scale")] = torch.tensor(1.0)
    return _rewrite(folder, tensors, plain, FP8_SETTINGS[scaling])


def mxfp4_model(folder, **settings):
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    tensors = load_file(family_model(folder, "gpt_oss", **settings) / "model.safetensors")
    plain = dict(tensors)
    for name in [name for name in tensors if re.search(r"experts\.\w+_proj$", name)]:
        experts, inputs, outputs = tensors.pop(name).shape
        blocks = torch.randint(256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8)
        scales = torch.randint(120, 124, blocks.shape[:-1], dtype=torch.uint8)
        tensors |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
        plain[name] = convert_moe_packed_tensors(blocks, scales)
    return _rewrite(folder, tensors, plain, {"quant_method": "mxfp4"})


def bitsandbytes_model(folder, family):
    from transformers import BitsAndBytesConfig

    plain = family_model(folder.with_name(f"{folder.name}-plain"), family, "float32")
    settings = BitsAndBytesConfig(
        load_in_4bit=True,
        bnb_4bit_quant_type="nf4",
        bnb_4bit_use_double_quant=True,
        llm_int8_skip_modules=["lm_head", "model.layers.1.mlp"],
    )
    model = family_class(family).from_pretrained(
        plain, quantization_config=settings, device_map="cpu"
    )
    model.save_pretrained(folder)
    family_tokenizer().save_pretrained(folder)
    model.dequantize(torch.float32).save_pretrained(plain)
    return folder, plain
