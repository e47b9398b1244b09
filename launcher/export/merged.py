"""One self-contained model folder, written a tensor at a time."""

import json
import math
import shutil
from dataclasses import replace
from pathlib import Path

import torch
import xxhash
from safetensors import safe_open

from launcher import preflight
from launcher.export.destination import Exported, differs, new_folder, require_room
from launcher.export.rules import Rules
from launcher.export.source import Source
from launcher.export.weights import LazyTensor, each_tensor, finite_as, open_model
from launcher.files import json_bytes
from launcher.model.weights import DTYPES, STORED
from launcher.report.card import model_card
from launcher.report.metrics import read_metrics
from launcher.tokenizer import Tokenizer

SHARD_BYTES = 4 * 10**9
DTYPE_NAMES = {dtype: name for name, dtype in STORED.items()}


def export_merged(source: Source, out: Path, dtype_name: str | None) -> Exported:
    model = open_model(source)
    stored = max(model.tensors.values(), key=lambda tensor: math.prod(tensor.shape)).dtype
    if dtype_name is None and source.adapter:
        # Rounding to a narrower type than training's would wipe out much of a small update.
        dtype_name = source.training.get("precision", "fp32")
    dtype = DTYPES[dtype_name] if dtype_name else stored

    def written_as(tensor: LazyTensor) -> LazyTensor:
        # What a 16-bit model keeps in fp32, it keeps so for a reason.
        kept = not tensor.dtype.is_floating_point or tensor.dtype == torch.float32 != stored
        return tensor if kept else replace(tensor, dtype=dtype)

    tensors = {name: written_as(tensor) for name, tensor in model.tensors.items()}
    shards, total = _shards(tensors), sum(map(_byte_count, tensors.values()))
    with new_folder(out) as draft:
        require_room(draft, total)
        for file, shard in shards.items():
            for name, digest in _write_shard(draft / file, shard).items():
                # Opened anew for each tensor, so that the pages read are given back.
                with safe_open(draft / file, "pt") as reader:
                    if _digest(reader.get_tensor(name)) != digest:
                        raise differs(out / file, name)
        if len(shards) > 1:
            homes = {name: file for file, shard in shards.items() for name in shard}
            index = {"metadata": {"total_size": total}, "weight_map": homes}
            (draft / "model.safetensors.index.json").write_bytes(json_bytes(index))
        _write_settings(source, model.config, dtype, draft)
        if not source.tokenizer.files.items() <= Tokenizer.load(draft).files.items():
            raise differs(out, "the tokenizer")
        preflight.inspect(str(draft), trust_remote_code=source.trust_remote_code).raise_if_refused()
    proof = f"{len(tensors)} tensors ({_name(dtype)}) and the tokenizer read back as written"
    return Exported([out], proof, model.notes)


def _write_settings(source: Source, config: dict, dtype: torch.dtype, draft: Path) -> None:
    config = {key: value for key, value in config.items() if key != "_name_or_path"}  # a local path
    config |= {"dtype": _name(dtype), "torch_dtype": _name(dtype)}  # its new name, and its old one
    (draft / "config.json").write_bytes(json_bytes(config))
    if source.generation:
        (draft / "generation_config.json").write_bytes(json_bytes(source.generation))
    source.tokenizer.write(draft)
    rules = Rules(source.tokenizer)
    # llama.cpp's converter reads tokenizer.model and this file, and not tokenizer.json.
    if rules.sentencepiece and "added_tokens.json" not in source.tokenizer.files:
        size = len(rules.sentencepiece.pieces)
        if added := {rules.tokens[index]: index for index in sorted(rules.tokens)[size:]}:
            (draft / "added_tokens.json").write_bytes(json_bytes(added))
    if "auto_map" in config:
        for code in source.base.glob("*.py"):
            shutil.copyfile(code, draft / code.name)
    if source.run and source.recipe:
        step = source.folder.name.removeprefix("step-")
        steps = int(step) if step.isdigit() else len(read_metrics(source.run))
        card = model_card(source.recipe, steps=steps, merged=True)
        (draft / "README.md").write_text(card, "utf-8")


def _shards(tensors: dict[str, LazyTensor]) -> dict[str, dict[str, LazyTensor]]:
    shards: list[dict[str, LazyTensor]] = []
    room = 0
    for name, tensor in tensors.items():
        if not shards or _byte_count(tensor) > room:
            shards.append({})
            room = SHARD_BYTES
        shards[-1][name] = tensor
        room -= _byte_count(tensor)
    if len(shards) == 1:
        return {"model.safetensors": shards[0]}
    return {
        f"model-{number:05}-of-{len(shards):05}.safetensors": shard
        for number, shard in enumerate(shards, 1)
    }


def _write_shard(path: Path, tensors: dict[str, LazyTensor]) -> dict[str, tuple]:
    """safetensors' own writer wants the whole file's tensors in memory; this holds one."""
    # Widest first, so that each tensor is aligned.
    tensors = dict(sorted(tensors.items(), key=lambda item: -item[1].dtype.itemsize))
    header: dict[str, dict] = {"__metadata__": {"format": "pt"}}
    end = 0
    for name, tensor in tensors.items():
        start, end = end, end + _byte_count(tensor)
        kind = DTYPE_NAMES[tensor.dtype]
        header[name] = {"dtype": kind, "shape": tensor.shape, "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    digests = {}
    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for name, tensor in each_tensor(tensors):
            content = finite_as(name, tensor.load(), tensor.dtype)
            file.write(_bytes(content))
            digests[name] = _digest(content)
            del content  # before the next is loaded
    return digests


def _bytes(tensor: torch.Tensor) -> memoryview:
    return tensor.reshape(-1).view(torch.uint8).numpy().data


def _digest(tensor: torch.Tensor) -> tuple:
    return tensor.dtype, tensor.shape, xxhash.xxh3_64_hexdigest(_bytes(tensor))


def _byte_count(tensor: LazyTensor) -> int:
    return math.prod(tensor.shape) * tensor.dtype.itemsize


def _name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
