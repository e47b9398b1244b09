"""How many parameters a recipe trains, and how many bytes the model's weights take."""

from functools import lru_cache
from math import prod

from launcher.model.published import PART_SIZE
from launcher.model.shape import ModelShape, linear_size
from launcher.model.targets import adapter_targets, nf4_weights, quantizable_linears
from launcher.recipe import Recipe

NF4_BYTES = 1 / 2 + 1 / 64 + 4 / 64 / 256  # a byte's scale per 64 weights, and fp32 per 256 scales
MXFP4_BYTES = 1 / 2 + 1 / 32  # a byte's exponent per 32 weights


def trained_parameters(recipe: Recipe, shape: ModelShape) -> int:
    if recipe.method == "full":
        return shape.parameters
    return adapter_targets(shape, recipe.lora).parameters


def keeps_4bit(recipe: Recipe) -> bool:
    """Whether weights that are published in 4 bits stay so. Otherwise they are dequantized."""
    return recipe.method != "full" and recipe.run.zero < 3


def weight_bytes(recipe: Recipe, shape: ModelShape, width: int, int8: bool = False) -> float:
    """The model's own weights on the device, at `width` bytes each where not quantized."""
    count, size, _ = _quantized(shape, recipe.method == "qlora", keeps_4bit(recipe), int8)
    return (shape.parameters - count) * width + size


def dequantized_bytes(recipe: Recipe, shape: ModelShape, width: int) -> int:
    """What 4-bit weights take for a moment, while the largest of them is being multiplied."""
    largest = _quantized(shape, recipe.method == "qlora", keeps_4bit(recipe), False)[2]
    return largest * (width + 2)  # decoding goes through indices or a second copy


@lru_cache(maxsize=8)  # the planner asks for each of thousands of candidates
def _quantized(shape: ModelShape, qlora: bool, keep: bool, int8: bool) -> tuple[int, float, int]:
    """How many weights are quantized, their bytes, and the most that are dequantized at once."""
    linears = {f"{name}.weight": m for name, m in quantizable_linears(shape.model).items()}
    rates = dict.fromkeys(nf4_weights(shape), NF4_BYTES) if qlora else {}
    if keep and shape.quantization == "mxfp4":
        rates |= dict.fromkeys(shape.expert_matrices, MXFP4_BYTES)
    if keep and shape.quantization == "bnb4":
        rates |= {name: NF4_BYTES for name in linears if not _is_skipped(name, shape)}
    largest = max((_at_once(shape.tensors[name]) for name in rates), default=0)
    if int8:  # with an fp32 scale for each row
        rates = {name: 1 + 4 / linear_size(m)[0] for name, m in linears.items()} | rates
    counts = {name: prod(shape.tensors[name]) for name in rates}
    return sum(counts.values()), sum(counts[name] * rates[name] for name in rates), largest


def _is_skipped(name: str, shape: ModelShape) -> bool:
    return any(f".{module}." in f".{name}" for module in shape.unquantized_modules)


def _at_once(size: tuple[int, ...]) -> int:
    return min(prod(size), max(PART_SIZE, prod(size[-2:])))
