"""The embedding and the head: finding them, and reading and replacing single rows."""

import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from launcher.model.headers import TensorInfo
from launcher.model.writer import with_rows, write_file

EMBEDDING = re.compile(
    r"(^|\.)(embed_tokens|wte|word_embeddings|embed_in|embeddings?|tok_embeddings|tokens_embed)"
    r"\.weight$"
)
HEAD = re.compile(
    r"(^|^language_model\.|^transformer\.)(lm_head|embed_out|output(_layer)?|head)\.weight$"
)
OTHER_SENSES = re.compile(r"vis(ion|ual)|audio|image|speech|(^|\.)encoder\.embed|mtp|layers\.\d")
FLOATS = {"F64": "<f8", "F32": "<f4", "F16": "<f2", "BF16": "<u2"}
Rows = Mapping[int, np.ndarray]


def find_table(tensors: Mapping[str, TensorInfo], pattern: re.Pattern[str]) -> str | None:
    """The name of the one matrix that fits, or None where that is not clear."""
    names = [name for name, tensor in tensors.items() if len(tensor.shape) == 2]
    names = [name for name in names if pattern.search(name) and not OTHER_SENSES.search(name)]
    return names[0] if len(names) == 1 else None


def is_readable(tensor: TensorInfo) -> bool:
    return tensor.dtype in FLOATS and 0 not in tensor.shape


def read_rows(tensor: TensorInfo, rows: Sequence[int]) -> np.ndarray:
    """The rows as a float32 matrix. A bias has rows of one value."""
    dtype = np.dtype(FLOATS[tensor.dtype])
    width = tensor.shape[1] if tensor.shape[1:] else 1
    if tensor.strides:
        data = np.memmap(tensor.file, np.uint8, "r")
        strides = [step * dtype.itemsize for step in tensor.strides]
        values = np.ndarray(tensor.shape, dtype, data, tensor.offset, strides)[list(rows)]
    else:
        size = width * dtype.itemsize
        with tensor.file.open("rb") as file:
            content = b"".join(
                os.pread(file.fileno(), size, tensor.offset + n * size) for n in rows
            )
        values = np.frombuffer(content, dtype)
    if tensor.dtype == "BF16":
        values = (values.astype(np.uint32) << 16).view(np.float32)
    return values.astype(np.float32).reshape(len(rows), width)


def _row_bytes(values: np.ndarray, dtype: str) -> bytes:
    if dtype == "BF16":
        values = (values.astype(np.float32).view(np.uint32) + 0x8000) >> 16
    return values.astype(FLOATS[dtype]).tobytes()


def rewrite(
    path: Path, out: Path, tensors: Mapping[str, TensorInfo], edits: Mapping[str, Rows]
) -> None:
    """Write a weight file anew with some rows replaced, or appended past a table's end."""
    if path.suffix == ".bin":
        return _rewrite_pickled(path, out, tensors, edits)
    held = {name: tensor for name, tensor in tensors.items() if tensor.file == path}
    edited = {
        name: with_rows(tensor, {n: _row_bytes(v, tensor.dtype) for n, v in edits[name].items()})
        for name, tensor in held.items()
        if name in edits
    }
    return write_file(out, held | edited)


def _rewrite_pickled(
    path: Path, out: Path, tensors: Mapping[str, TensorInfo], edits: Mapping[str, Rows]
) -> None:
    import zipfile

    import torch

    state = torch.load(path, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
    for name in state.keys() & edits.keys():
        old = state[name].detach()
        new = old.new_zeros((max(len(old), max(edits[name]) + 1), *old.shape[1:]))
        new[: len(old)] = old
        for row, values in edits[name].items():
            content = bytearray(_row_bytes(values, tensors[name].dtype))
            new[row] = torch.frombuffer(content, dtype=old.dtype).reshape(old.shape[1:])
        state[name] = new
    torch.save(state, out)
