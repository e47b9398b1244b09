"""How many parameters a recipe trains, and how many bytes the model's weights take."""

from math import prod

from launcher.model.shape import ModelShape
from launcher.recipe import Recipe

NF4_BYTES = 0.516  # four bits, and a doubly quantised scale per 64 weights


def trained_parameters(recipe: Recipe, shape: ModelShape) -> int:
    if recipe.method == "full":
        return shape.parameters
    targets = recipe.lora.targets
    return recipe.lora.rank * sum(
        sum(size)
        for name, size in shape.linears.items()
        if targets == "all-linear" or any(f".{name}".endswith(f".{end}") for end in targets)
    )


def weight_bytes(recipe: Recipe, shape: ModelShape, width: int) -> float:
    """The model's own weights on the device, at `width` bytes each where not quantized."""
    quantized = sum(map(prod, shape.linears.values())) if recipe.method == "qlora" else 0
    return (shape.parameters - quantized) * width + quantized * NF4_BYTES
