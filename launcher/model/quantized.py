"""Reading FP8, MXFP4 and bitsandbytes weights, and holding weights in four bits."""

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn

from launcher.errors import LaunchError
from launcher.imports import require
from launcher.model.published import PART_SIZE, format_of, quantization_of, why_untrainable
from launcher.model.shape import linear_size
from launcher.model.weights import LazyTensor

FP8_TYPES = (torch.float8_e4m3fn, torch.float8_e5m2)
# They calibrate the rounding of activations and of the key cache, which training does not round.
ACTIVATION_SCALES = ("activation_scale", "input_scale", "input_scale_ub", ".k_scale", ".v_scale")
E2M1 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)  # MXFP4's magnitudes; the fourth bit is the sign


@dataclass(frozen=True)
class PackedExperts:
    """One matrix of every expert, in four bits, in parts of a few experts each."""

    counts: list[int]
    parts: list[Callable[[torch.dtype], Tensor]]  # each dequantizes its experts


@dataclass(frozen=True)
class FourBitTensor(LazyTensor):
    """Loads dequantized. `packed` gives it as stored: `PackedExperts`, or a `Params4bit`."""

    packed: Callable[[torch.device], Any]


def dequantized(config: Mapping[str, Any], stored: dict[str, LazyTensor]) -> dict[str, LazyTensor]:
    """A folder's tensors as its unquantized checkpoint would have them. `config` is config.json."""
    if reason := why_untrainable(config):
        raise LaunchError(f"config.json: {reason}")
    match format_of(config):
        case "fp8":
            return _from_fp8(stored, quantization_of(config).get("weight_block_size"))
        case "mxfp4":
            return _from_mxfp4(stored)
        case "bnb4":
            return _from_bitsandbytes(stored)
    return stored


def _companion(tensors: dict[str, LazyTensor], name: str, *suffixes: str) -> LazyTensor:
    for suffix in suffixes:
        if name + suffix in tensors:
            return tensors.pop(name + suffix)
    raise LaunchError(
        f"{name} is quantized, and the weights lack its scales ({name}{suffixes[0]}). "
        "Download the model again, or use the unquantized one."
    )


def _from_fp8(stored: dict[str, LazyTensor], block: list[int] | None) -> dict[str, LazyTensor]:
    tensors = {name: t for name, t in stored.items() if not name.endswith(ACTIVATION_SCALES)}
    for name, values in stored.items():
        if values.dtype in FP8_TYPES:
            scales = _companion(tensors, name, "_scale_inv", "_scale")
            load = partial(_scaled, values, scales, block)
            tensors[name] = LazyTensor(values.shape, torch.bfloat16, load)
    return tensors


def _scaled(values: LazyTensor, scales: LazyTensor, block: list[int] | None) -> Tensor:
    """There is a scale for the whole matrix, for each row, or for each block."""
    weight, factors = values.load().float(), scales.load().float()
    if scales.dtype == torch.uint8:  # exponents
        factors = torch.exp2(factors - 127)
    factors = factors.reshape(factors.shape + (1,) * (weight.dim() - factors.dim()))
    for dim in (-2, -1):
        length, count = weight.shape[dim], factors.shape[dim]
        if 1 < count < length:  # the last block may be partial
            stated = block and -(-length // block[dim]) == count
            size = block[dim] if block and stated else -(-length // count)
            factors = factors.repeat_interleave(size, dim).narrow(dim, 0, length)
    return weight.mul_(factors)


def _from_mxfp4(stored: dict[str, LazyTensor]) -> dict[str, LazyTensor]:
    tensors = dict(stored)
    for name in [key.removesuffix("_blocks") for key in stored if key.endswith("_blocks")]:
        blocks, scales = tensors.pop(f"{name}_blocks"), _companion(tensors, name, "_scales")
        experts, outputs, groups, pairs = blocks.shape
        tensors[name] = FourBitTensor(
            (experts, groups * pairs * 2, outputs),
            torch.bfloat16,
            partial(_load_mxfp4, blocks, scales),
            partial(_pack_mxfp4, blocks, scales),
        )
    return tensors


def _load_mxfp4(blocks: LazyTensor, scales: LazyTensor) -> Tensor:
    return _decode_mxfp4(blocks.load(), scales.load(), torch.bfloat16).contiguous()  # exact


def _pack_mxfp4(blocks: LazyTensor, scales: LazyTensor, device: torch.device) -> PackedExperts:
    codes = blocks.load().to(device)
    step = _experts_per_part(2 * codes[0].numel())
    parts = list(zip(codes.split(step), scales.load().to(device).split(step), strict=True))
    return PackedExperts([len(p[0]) for p in parts], [partial(_decode_mxfp4, *p) for p in parts])


def _decode_mxfp4(codes: Tensor, exponents: Tensor, dtype: torch.dtype) -> Tensor:
    """Each byte is two weights, and each 32 weights share a power of two."""
    pairs = _pair_table(dtype, codes.device).index_select(0, codes.flatten().int())
    weights = pairs.view(dtype).view(*exponents.shape, -1)
    weights.mul_(torch.exp2(exponents.float() - 127).to(dtype).unsqueeze(-1))
    return weights.flatten(2).mT


@cache
def _pair_table(dtype: torch.dtype, device: torch.device) -> Tensor:
    """The two weights of each byte, viewed as one integer so that one lookup finds both."""
    values = [*E2M1, *(-value for value in E2M1)]
    pairs = [number for high in values for low in values for number in (low, high)]
    table = torch.tensor(pairs, dtype=dtype, device=device)
    return table.view(torch.int64 if dtype.itemsize == 4 else torch.int32)


def _from_bitsandbytes(stored: dict[str, LazyTensor]) -> dict[str, LazyTensor]:
    tensors = dict(stored)
    for key in stored:
        name, found, kind = key.partition(".quant_state.")
        if not found:
            continue
        settings = json.loads(stored[key].load().numpy().tobytes())
        fields = [f"quant_state.{kind}", "absmax", "quant_map"]
        fields += ["nested_absmax", "nested_quant_map"] if "nested_offset" in settings else []
        state = {field: _companion(tensors, name, f".{field}") for field in fields}
        packed = partial(_pack_bitsandbytes, stored[name], state)
        dtype, load = getattr(torch, settings["dtype"]), partial(_load_bitsandbytes, packed)
        tensors[name] = FourBitTensor(tuple(settings["shape"]), dtype, load, packed)
    return tensors


def _pack_bitsandbytes(codes: LazyTensor, state: dict[str, LazyTensor], device: Any) -> Any:
    loaded = {field: tensor.load() for field, tensor in state.items()}
    return _bitsandbytes().nn.Params4bit.from_prequantized(codes.load(), loaded, device=device)


def _load_bitsandbytes(packed: Callable[[Any], Any]) -> Tensor:
    weight = packed("cpu")
    return _decode_nf4(weight.data, weight.quant_state, weight.quant_state.dtype)


def _bitsandbytes() -> Any:
    require("bitsandbytes", "A model in 4 bits")
    import bitsandbytes

    return bitsandbytes


def _experts_per_part(size: int) -> int:
    return max(1, PART_SIZE // size)


def _encode_nf4(weight: Tensor) -> tuple[Tensor, Any]:
    quantize = _bitsandbytes().functional.quantize_4bit
    return quantize(weight.contiguous(), quant_type="nf4", compress_statistics=True)


def _decode_nf4(codes: Tensor, state: Any, dtype: torch.dtype) -> Tensor:
    from bitsandbytes.functional import dequantize_4bit

    return dequantize_4bit(codes, state).view(state.shape).to(dtype)


def nf4_experts(stack: Tensor, device: torch.device) -> PackedExperts:
    parts = stack.split(_experts_per_part(stack[0].numel()))
    encoded = [partial(_decode_nf4, *_encode_nf4(part.to(device))) for part in parts]
    return PackedExperts([len(part) for part in parts], list(encoded))


def nf4_weight(weight: Tensor, device: torch.device) -> Any:
    """`weight` is (outputs, inputs)."""
    codes, state = _encode_nf4(weight.to(device))
    settings = state.as_dict(packed=True)
    return _bitsandbytes().nn.Params4bit.from_prequantized(codes, settings, device=device)


def linear_4bit(linear: Any, weight: Any, dtype: torch.dtype) -> nn.Module:
    """What takes the place of `linear`, with a `Params4bit` as its weight."""
    layer = _bitsandbytes().nn.Linear4bit(*linear_size(linear), False, dtype, device="meta")
    layer.weight, layer.bias, layer.quant_state = weight, linear.bias, weight.quant_state
    # On some CPUs bitsandbytes would repack the weight for good when it is first evaluated.
    layer.support_avx512bf16_for_cpu = False
    return layer


def through_nf4(precision: torch.dtype, transposed: bool, weight: Tensor) -> Tensor:
    """The weight that QLoRA computes with, in fp32: a matrix, or a stack of experts."""
    if weight.dim() == 3:
        parts = nf4_experts(weight.to(precision), weight.device).parts
        return torch.cat([part(torch.float32) for part in parts])
    rows = weight.T if transposed else weight
    rounded = _decode_nf4(*_encode_nf4(rows.to(precision)), torch.float32)
    return rounded.T if transposed else rounded
