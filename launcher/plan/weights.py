"""How many parameters a recipe trains, and how many bytes the model's weights take."""

from math import prod

from launcher.model.shape import ModelShape
from launcher.recipe import Recipe

NF4_BYTES = 0.516  # four bits, and a doubly quantised scale per 64 weights


def _linears(shape: ModelShape) -> dict[str, tuple[int, ...]]:
    return {
        name.removesuffix(".weight"): size
        for name, size in shape.tensors.items()
        if len(size) == 2 and any(part.isdigit() for part in name.split("."))
    }


def trained_parameters(recipe: Recipe, shape: ModelShape) -> int:
    if recipe.method == "full":
        return shape.parameters
    targets = recipe.lora.targets
    return recipe.lora.rank * sum(
        sum(size)
        for name, size in _linears(shape).items()
        if targets == "all-linear" or any(f".{name}".endswith(f".{end}") for end in targets)
    )


def weight_bytes(recipe: Recipe, shape: ModelShape, width: int, int8: bool = False) -> float:
    """The model's own weights on the device, at `width` bytes each where not quantized."""
    quantized = sum(map(prod, _linears(shape).values())) if recipe.method == "qlora" else 0
    return (shape.parameters - quantized) * width + quantized * NF4_BYTES
