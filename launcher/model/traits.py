"""What differs between model families and cannot be read from their configs, in one table."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Traits:
    transposed_weights: bool = False
    """Linear layers store (inputs, outputs), as transformers' Conv1D does."""


FAMILIES = {
    "gpt2": Traits(transposed_weights=True),
}


def traits_of(model_type: str) -> Traits:
    """`model_type` is that of the text config."""
    return FAMILIES.get(model_type, Traits())
