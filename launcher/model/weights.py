"""The forms in which weights are stored and held. Exports use these too."""

from typing import Any

import torch

from launcher.errors import LaunchError
from launcher.imports import require
from launcher.model.headers import TensorInfo

DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}
STORED = {
    "F64": torch.float64,
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "I64": torch.int64,
    "I32": torch.int32,
    "I16": torch.int16,
    "I8": torch.int8,
    "U8": torch.uint8,
    "BOOL": torch.bool,
}


def read_tensor(info: TensorInfo) -> torch.Tensor:
    # Read, not mapped: mapped pages would count as this process's memory until the end.
    layout = torch.empty(info.shape, device="meta")
    strides = info.strides or layout.stride()
    last = sum((length - 1) * stride for length, stride in zip(info.shape, strides, strict=True))
    flat = torch.empty(last + 1 if layout.numel() else 0, dtype=STORED[info.dtype])
    with info.file.open("rb") as file:
        file.seek(info.offset)
        if file.readinto(flat.view(torch.uint8).numpy().data) != flat.nbytes:
            raise LaunchError(f"{info.file}: changed while it was being read. Run this again.")
    return flat.as_strided(info.shape, strides)


def four_bit(dtype: torch.dtype) -> Any:
    from transformers import BitsAndBytesConfig

    require("bitsandbytes", "QLoRA")
    return BitsAndBytesConfig(
        load_in_4bit=True,
        bnb_4bit_quant_type="nf4",
        bnb_4bit_use_double_quant=True,
        bnb_4bit_compute_dtype=dtype,
    )
