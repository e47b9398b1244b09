"""The embedding and the head: finding them, and reading and replacing single rows."""

import os
import re
from collections.abc import Mapping, Sequence

import numpy as np

from launcher.model.headers import TensorInfo
from launcher.model.writer import RawTensor, with_rows

EMBEDDING = re.compile(
    r"(^|\.)(embed_tokens|wte|word_embeddings|embed_in|embeddings?|tok_embeddings|tokens_embed)"
    r"\.weight$"
)
HEAD = re.compile(
    r"(^|^language_model\.|^transformer\.)(lm_head|embed_out|output(_layer)?|head)\.weight$"
)
PER_LAYER = re.compile(r"\.embed_tokens_per_layer\.weight$")  # Gemma 3n and 4
NOT_TEXT = re.compile(r"vis(ion|ual)|audio|image|speech|(^|\.)encoder\.embed|mtp|layers\.\d")
FLOATS = {"F64": "<f8", "F32": "<f4", "F16": "<f2", "BF16": "<u2"}
Rows = Mapping[int, np.ndarray]


def find_table(tensors: Mapping[str, TensorInfo], pattern: re.Pattern[str]) -> str | None:
    """The name of the one matrix that fits, or None where that is not clear."""
    names = [name for name, tensor in tensors.items() if len(tensor.shape) == 2]
    names = [name for name in names if pattern.search(name) and not NOT_TEXT.search(name)]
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


def with_values(tensor: TensorInfo, rows: Rows) -> RawTensor:
    """The table with some rows replaced, or appended past its end."""
    return with_rows(
        tensor, {row: _row_bytes(values, tensor.dtype) for row, values in rows.items()}
    )
