"""One self-contained model folder, written a tensor at a time."""

import math
from collections.abc import Iterator
from copy import deepcopy
from dataclasses import replace
from pathlib import Path

import torch
import xxhash
from safetensors import safe_open

from launcher import preflight
from launcher.export.accessories import write_accessories
from launcher.export.destination import Exported, differs, new_folder, require_room
from launcher.export.rules import Rules
from launcher.export.weights import each_tensor, finite_as, open_model
from launcher.files import json_bytes
from launcher.inference.result import Result
from launcher.model.headers import list_tensors
from launcher.model.weights import DTYPES, LazyTensor
from launcher.model.writer import write_shards


def export_merged(result: Result, out: Path, dtype_name: str | None) -> Exported:
    model = open_model(result)
    stored = max(model.tensors.values(), key=lambda tensor: math.prod(tensor.shape)).dtype
    if dtype_name is None and result.adapter:
        # Rounding to a narrower type than training's would wipe out much of a small update.
        dtype = result.trained_dtype or torch.float32
    else:
        dtype = DTYPES[dtype_name] if dtype_name else stored

    def written_as(tensor: LazyTensor) -> LazyTensor:
        # A 16-bit model's fp32 tensors, such as routers, need their precision.
        kept = not tensor.dtype.is_floating_point or tensor.dtype == torch.float32 != stored
        return tensor if kept else replace(tensor, dtype=dtype)

    tensors = {name: written_as(tensor) for name, tensor in model.tensors.items()}
    with new_folder(out) as draft:
        require_room(draft, sum(tensor.nbytes for tensor in tensors.values()))
        _write_weights(tensors, draft, out)
        _write_settings(result, model.config, dtype, draft)
        preflight.inspect(str(draft), trust_remote_code=result.trust_remote_code).raise_if_refused()
    proof = f"{len(tensors)} tensors ({_name(dtype)}) and the tokenizer read back as written"
    return Exported([out], proof, model.notes)


def _write_settings(result: Result, config: dict, dtype: torch.dtype, draft: Path) -> None:
    config = deepcopy(config)
    for section in [config, *(v for v in config.values() if isinstance(v, dict))]:
        section.pop("_name_or_path", None)  # a local path
        if section is config or "model_type" in section:
            section.update(dtype=_name(dtype), torch_dtype=_name(dtype))  # its new and old names
    (draft / "config.json").write_bytes(json_bytes(config))
    write_accessories(result, draft, "merged")
    rules = Rules(result.tokenizer)
    # llama.cpp's converter reads tokenizer.model and this file, and not tokenizer.json.
    if rules.sentencepiece and "added_tokens.json" not in result.tokenizer.files:
        size = len(rules.sentencepiece.pieces)
        if added := {rules.tokens[index]: index for index in sorted(rules.tokens)[size:]}:
            (draft / "added_tokens.json").write_bytes(json_bytes(added))


def _write_weights(tensors: dict[str, LazyTensor], draft: Path, out: Path) -> None:
    """Write the tensors, then read each back with the safetensors library."""
    digests = {}

    def checked() -> Iterator[tuple[str, torch.Tensor]]:
        for name, tensor in each_tensor(tensors):
            content = finite_as(name, tensor.load(), tensor.dtype)
            digests[name] = _digest(content)
            yield name, content
            del content  # before the next is loaded

    write_shards(checked(), draft)
    for name, info in list_tensors(draft).items():
        # Opened anew for each tensor, so that its mapped pages are released.
        with safe_open(info.file, "pt") as reader:
            if _digest(reader.get_tensor(name)) != digests[name]:
                raise differs(out / info.file.name, name)


def _digest(tensor: torch.Tensor) -> tuple:
    content = tensor.reshape(-1).view(torch.uint8).numpy().data
    return tensor.dtype, tensor.shape, xxhash.xxh3_64_hexdigest(content)


def _name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
