"""Writing a GGUF file a tensor at a time, and reading it back."""

import math
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from typing import Any

import gguf
import numpy as np
import torch
import xxhash
from gguf import GGMLQuantizationType as Kind
from gguf import GGUFValueType, LlamaFileType

from launcher.export.destination import Exported, differs, new_files, require_room
from launcher.export.gguf.architecture import family_of, gguf_architecture
from launcher.export.gguf.modelfile import modelfile
from launcher.export.gguf.vocabulary import gguf_vocabulary
from launcher.export.weights import each_tensor, finite_as, open_model
from launcher.inference.result import Result
from launcher.model.weights import LazyTensor
from launcher.tokenizer.template import with_defaults

KINDS = {
    "fp32": (Kind.F32, LlamaFileType.ALL_F32),
    "fp16": (Kind.F16, LlamaFileType.MOSTLY_F16),
    "bf16": (Kind.BF16, LlamaFileType.MOSTLY_BF16),
    "q8_0": (Kind.Q8_0, LlamaFileType.MOSTLY_Q8_0),
}
FLOATS = {Kind.F32: torch.float32, Kind.F16: torch.float16, Kind.BF16: torch.bfloat16}
VALUE_TYPES = {
    bool: GGUFValueType.BOOL,
    int: GGUFValueType.UINT32,
    float: GGUFValueType.FLOAT32,
    str: GGUFValueType.STRING,
    list: GGUFValueType.ARRAY,
}
IN_FP32 = ("ffn_gate_inp", "ssm_conv1d")  # routers, and what llama.cpp computes in fp32 only
QUANTIZE_ROWS = 256
Digest = tuple[tuple[int, ...], Kind, str]  # a tensor's shape, its type and a hash of its bytes


def export_gguf(result: Result, path: Path, modelfile_path: Path, dtype: str) -> Exported:
    family_of(result.config)  # refuse before any work
    model = open_model(result)
    architecture = gguf_architecture(model)
    rows = architecture.tensors["token_embd.weight"].shape[0]
    vocabulary = gguf_vocabulary(result.tokenizer, rows, result.stop_ids)
    matrix_kind, file_type = KINDS[dtype]
    fields: dict[str, Any] = {
        "general.architecture": architecture.name,
        "general.name": vocabulary.model_name(path.stem),
        "general.file_type": int(file_type),
        "general.quantization_version": gguf.GGML_QUANT_VERSION,
        **{f"{architecture.name}.{key}": value for key, value in architecture.settings.items()},
        **{f"tokenizer.ggml.{key}": value for key, value in vocabulary.fields.items()},
    }
    # llama.cpp passes its own `enable_thinking`, which would overrule a mere default.
    for name, source in result.tokenizer.chat_templates.items():
        template = with_defaults(source, result.prompting.template_kwargs, fixed=True)
        fields["tokenizer.chat_template" + ("" if name == "default" else f".{name}")] = template
    text, notes = modelfile(path.name, result.tokenizer, result.stop_ids, result.prompting.system)

    with new_files(path, modelfile_path) as (draft, modelfile_draft):
        written = _write(draft, fields, architecture.tensors, matrix_kind)
        if wrong := next(_differences(draft, fields, written), None):
            raise differs(path, wrong)
        modelfile_draft.write_text(text, "utf-8")
    proof = f"{len(written)} tensors ({matrix_kind.name.lower()}) and {rows:,} tokens"
    notes = [*model.notes, *architecture.notes, *vocabulary.notes, *notes]
    return Exported([path, modelfile_path], f"{proof} read back as written", notes)


def _write(
    path: Path, fields: dict[str, Any], tensors: dict[str, LazyTensor], matrix_kind: Kind
) -> dict[str, Digest]:
    kinds = {name: _kind(name, tensor.shape, matrix_kind) for name, tensor in tensors.items()}
    with closing(gguf.GGUFWriter(path, fields["general.architecture"])) as writer:
        for key, value in fields.items():
            if key != "general.architecture":
                writer.add_key_value(key, value, VALUE_TYPES[type(value)])
        total = 0
        for name, tensor in tensors.items():
            shape = gguf.quant_shape_to_byte_shape(tensor.shape, kinds[name])
            writer.add_tensor_info(name, shape, np.dtype(np.uint8), math.prod(shape), kinds[name])
            total += math.prod(shape)
        require_room(path, total)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
        written = {}
        for name, tensor in each_tensor(tensors):
            content = _encoded(name, tensor.load(), kinds[name])
            writer.write_tensor_data(content)
            written[name] = tensor.shape, kinds[name], xxhash.xxh3_64_hexdigest(content.data)
    return written


def _differences(path: Path, fields: dict[str, Any], written: dict[str, Digest]) -> Iterator[str]:
    """The fields and tensors that the gguf package reads otherwise than they were written."""
    reader = gguf.GGUFReader(path)
    for key, value in fields.items():
        stored = float(np.float32(value)) if isinstance(value, float) else value
        if key not in reader.fields or reader.fields[key].contents() != stored:
            yield key
    found = {}
    for tensor in reader.tensors:
        # Not `tensor.data`: mapped pages would add up to the whole model in this process's memory.
        content = np.fromfile(path, np.uint8, tensor.n_bytes, offset=tensor.data_offset)
        shape = tuple(reversed(tensor.shape.tolist()))
        found[tensor.name] = shape, tensor.tensor_type, xxhash.xxh3_64_hexdigest(content.data)
    yield from (name for name, digest in written.items() if found.get(name) != digest)


def _kind(name: str, shape: tuple[int, ...], matrix_kind: Kind) -> Kind:
    if len(shape) == 1 or any(part in name for part in IN_FP32):
        return Kind.F32
    block, _ = gguf.GGML_QUANT_SIZES[matrix_kind]
    return matrix_kind if shape[-1] % block == 0 else Kind.F16


def _encoded(name: str, tensor: torch.Tensor, kind: Kind) -> np.ndarray:
    if kind in FLOATS:
        return finite_as(name, tensor, FLOATS[kind]).view(torch.uint8).numpy()
    parts = tensor.flatten(0, -2).split(QUANTIZE_ROWS)
    rows = [gguf.quantize(finite_as(name, part, torch.float32).numpy(), kind) for part in parts]
    return np.concatenate(rows)
