"""The reader of weight files: tensors that are loaded one at a time, when asked for."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from math import prod
from pathlib import Path

import torch

from launcher.errors import LaunchError
from launcher.model.headers import TensorInfo, list_tensors

DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}
STORED = {  # by safetensors' names
    "F64": torch.float64,
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "F8_E8M0": torch.float8_e8m0fnu,
    "I64": torch.int64,
    "I32": torch.int32,
    "I16": torch.int16,
    "I8": torch.int8,
    "U8": torch.uint8,
    "BOOL": torch.bool,
}


@dataclass(frozen=True)
class LazyTensor:
    shape: tuple[int, ...]
    dtype: torch.dtype  # as stored; a tensor that is computed on loading may come in fp32
    load: Callable[[], torch.Tensor]

    @property
    def nbytes(self) -> int:
        return prod(self.shape) * self.dtype.itemsize


def open_tensors(folder: Path, entry: str | None = None) -> dict[str, LazyTensor]:
    """A folder's tensors under their stored names. `entry` is a weight file or an index."""
    return {
        name: LazyTensor(info.shape, _dtype_of(info), partial(read_tensor, info))
        for name, info in list_tensors(folder, entry).items()
    }


def read_tensor(info: TensorInfo) -> torch.Tensor:
    # Not mmap: mapped pages would count as this process's memory until the file is closed.
    meta = torch.empty(info.shape, device="meta")
    strides = info.strides or meta.stride()
    last = sum((length - 1) * stride for length, stride in zip(info.shape, strides, strict=True))
    flat = torch.empty(last + 1 if meta.numel() else 0, dtype=_dtype_of(info))
    with info.file.open("rb") as file:
        file.seek(info.offset)
        if file.readinto(flat.view(torch.uint8).numpy().data) != flat.nbytes:
            raise LaunchError(f"{info.file}: changed while it was being read. Run this again.")
    return flat.as_strided(info.shape, strides)


def _dtype_of(info: TensorInfo) -> torch.dtype:
    if info.dtype not in STORED:
        raise LaunchError(
            f"{info.file}: holds tensors of type {info.dtype}, which cannot be read. "
            "Use the model's unquantized weights."
        )
    return STORED[info.dtype]
