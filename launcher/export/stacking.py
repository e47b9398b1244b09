"""Two LoRA adapters as one, for a run that began with an adapter merged into its base."""

from typing import Any

import torch
from torch import Tensor

from launcher.export.lora import LORA_A, LORA_B, Lora
from launcher.model.skeleton import is_linear

# One rank and a scale of 1 hold for all modules, which are listed by name.
UNIFORM = {
    "use_rslora": False,
    "rank_pattern": {},
    "alpha_pattern": {},
    "exclude_modules": None,
    "layers_to_transform": None,
    "layers_pattern": None,
}


def can_stack(lora: Lora, model: Any) -> bool:
    """Whether it is plain LoRA on linear layers, other than the head, that `model` has."""
    head = model.get_output_embeddings()
    linear = {
        name for name, module in model.named_modules() if is_linear(module) and module is not head
    }
    return lora.is_plain and not lora.options.get("target_parameters") and _modules(lora) <= linear


def stacked(first: Lora, second: Lora) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """Options and tensors whose update is the sum of both: B1 A1 + B2 A2 = [B1 B2] [A1; A2]."""
    modules = sorted(_modules(first) | _modules(second))
    factors = {}
    for module in modules:
        pairs = [
            _factors(lora, module) for lora in (first, second) if module + LORA_A in lora.tensors
        ]
        factors[module] = torch.cat([a for a, _ in pairs]), torch.cat([b for _, b in pairs], 1)
    rank = max(len(a) for a, _ in factors.values())
    tensors = {}
    for module, (a, b) in factors.items():
        tensors[module + LORA_A] = torch.nn.functional.pad(a, (0, 0, 0, rank - len(a)))
        tensors[module + LORA_B] = torch.nn.functional.pad(b, (0, rank - len(a)))
    return UNIFORM | {"r": rank, "lora_alpha": rank, "target_modules": modules}, tensors


def _modules(lora: Lora) -> set[str]:
    return {key.removesuffix(LORA_A) for key in lora.tensors if key.endswith(LORA_A)}


def _factors(lora: Lora, module: str) -> tuple[Tensor, Tensor]:
    a, b = (lora.tensors[module + end].load().float() for end in (LORA_A, LORA_B))
    return a, b * lora.scale(module, len(a))
