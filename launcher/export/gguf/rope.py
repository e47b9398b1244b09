"""transformers' rope settings as llama.cpp's keys and tensors."""

import math
from typing import Any

import torch
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from launcher.export.gguf import Unconvertible
from launcher.export.gguf.families import SLIDING, Family, Settings

NEVER_TURNS = 1e30  # a frequency divided by this leaves its pair of channels as it is


def gguf_rope(
    config: Any, family: Family, head_size: int
) -> tuple[Settings, dict[str, torch.Tensor]]:
    """The tensors hold a divisor for each frequency."""
    rope, settings = config.rope_parameters, {}
    if "full_attention" in rope:
        if rope[SLIDING]["rope_type"] != "default":
            raise Unconvertible("llama.cpp does not scale the rope of sliding layers")
        settings["rope.freq_base_swa"] = float(rope[SLIDING]["rope_theta"])
        rope = rope["full_attention"]
    kind, base = rope["rope_type"], float(rope["rope_theta"])
    if kind not in family.rope_types:
        raise Unconvertible(
            f"its rope scaling, {kind}, has no exact match in llama.cpp's {family.architecture}"
        )
    rotated = int(head_size * rope.get("partial_rotary_factor", 1))
    settings |= {"rope.freq_base": base, "rope.dimension_count": head_size}
    if family.architecture == "gemma4":  # it always has the tensor
        divisors = torch.full((head_size // 2,), float(rope.get("factor", 1)))
        divisors[rotated // 2 :] = NEVER_TURNS
        return settings, {"rope_freqs.weight": divisors}
    if rotated != head_size and not family.has_partial_rope:
        raise Unconvertible("it rotates only part of each head (`partial_rotary_factor`)")
    settings["rope.dimension_count"] = rotated

    if kind in ("default", "dynamic"):  # dynamic scaling starts only past the context's end
        return settings, {}
    if kind == "linear":
        scaling = {"rope.scaling.type": kind, "rope.scaling.factor": float(rope["factor"])}
        return settings | scaling, {}
    frequencies, magnitude = ROPE_INIT_FUNCTIONS[kind](config, "cpu")
    if kind == "llama3":
        unscaled = base ** -(torch.arange(0, rotated, 2) / rotated)
        return settings, {"rope_freqs.weight": unscaled / frequencies}
    original = rope["original_max_position_embeddings"]
    settings["rope.scaling.original_context_length"] = original
    if kind == "longrope":
        factors = {
            f"rope_factors_{length}.weight": torch.tensor(rope[f"{length}_factor"]).float()
            for length in ("short", "long")
        }
        return settings | {"rope.scaling.attn_factor": float(magnitude)}, factors
    ramp = rope.get("beta_fast") or 32, rope.get("beta_slow") or 1, rope.get("truncate", True)
    if ramp != (32, 1, True):
        raise Unconvertible("its YaRN scaling sets `beta_fast`, `beta_slow` or `truncate`")
    factor = float(rope["factor"] or config.max_position_embeddings / original)
    return settings | {
        "rope.scaling.type": kind,
        "rope.scaling.factor": factor,
        # llama.cpp multiplies this by the magnitude that the YaRN paper gives.
        "rope.scaling.attn_factor": magnitude / (1 + 0.1 * math.log(max(factor, 1))),
    }, {}
