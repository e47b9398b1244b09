"""The quantized formats that models are published in, as config.json states them. No torch."""

from collections.abc import Mapping
from typing import Any, Literal

Format = Literal["fp8", "mxfp4", "bnb4"]
PART_SIZE = 2**27  # weights of a stack of experts that are dequantized at once


def quantization_of(config: Mapping[str, Any]) -> dict[str, Any]:
    """Empty for unquantized weights."""
    for part in (config, config.get("text_config")):
        if isinstance(part, Mapping) and isinstance(part.get("quantization_config"), dict):
            return part["quantization_config"]
    return {}


def without_quantization(config: Mapping[str, Any]) -> dict[str, Any]:
    """The config of the same model with its weights dequantized."""
    plain = {key: value for key, value in config.items() if key != "quantization_config"}
    if isinstance(plain.get("text_config"), dict):
        plain["text_config"] = without_quantization(plain["text_config"])
    return plain


def format_of(config: Mapping[str, Any]) -> Format | None:
    """None for unquantized weights, and for formats that cannot be read."""
    match quantization_of(config):
        case {"quant_method": "fp8" | "fbgemm_fp8"} if config.get("expert_dtype") != "fp4":
            return "fp8"
        case {"quant_method": "compressed-tensors", "format": "float-quantized"} as settings:
            return None if settings.get("transform_config") else "fp8"
        case {"quant_method": "mxfp4"}:
            return "mxfp4"
        case {"load_in_4bit": True}:
            return "bnb4"
    return None


def why_untrainable(config: Mapping[str, Any]) -> str | None:
    settings = quantization_of(config)
    if not settings or format_of(config):
        return None
    method = "8-bit bitsandbytes" if settings.get("load_in_8bit") else settings.get("quant_method")
    return (
        f"The weights are quantized with {method or 'an unnamed method'} (`quantization_config`), "
        "in a form that cannot be trained. Use the unquantized model, with `method: qlora` if "
        "memory is short. FP8, MXFP4 and 4-bit bitsandbytes folders also work."
    )
