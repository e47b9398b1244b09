"""Running a mixer that has no prefix-tree form, such as Mamba, on each whole sequence.

The rest of its layer still runs on the tree. The mixer's own forward is used, and so are the
kernels that transformers finds installed for it.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only  # no public module of torch has it

from launcher.train.layers.packing import Current, Layout, send

LEAST_FILL = 0.75  # a sequence shorter than this share of a batch's width starts another batch


def _padded_batches(layout: Layout) -> tuple[list[Tensor], Tensor]:
    """Batches of slots, padded on the right, and where each slot first occurs in all of them."""
    groups: list[list[np.ndarray]] = []
    for path in sorted(layout.paths, key=len, reverse=True):
        if not groups or len(path) < LEAST_FILL * len(groups[-1][0]):
            groups.append([])
        groups[-1].append(path)
    batches = [
        np.stack([np.pad(path, (0, len(group[0]) - len(path)), "edge") for path in group])
        for group in groups
    ]
    _, places = np.unique(np.concatenate([x.ravel() for x in batches]), return_index=True)
    return [send(slots, layout.device) for slots in batches], send(places, layout.device)


def per_sequence(forward: Callable[..., Any], current: Current, *inputs: Any, **named: Any) -> Any:
    layout = current.layout
    batches, places = layout.table(_padded_batches)
    outputs = []
    for slots in batches:

        def gathered(x: Tensor, slots: Tensor = slots) -> Tensor:
            if x.shape[:2] != (1, layout.tokens):
                return x
            return x[0].index_select(0, slots.flatten()).unflatten(0, slots.shape)

        own_inputs, own_named = tree_map_only(Tensor, gathered, (inputs, named))
        result = forward(*own_inputs, **own_named)
        outputs.append((result[0] if isinstance(result, tuple) else result).flatten(0, 1))
    output = torch.cat(outputs).index_select(0, places).unsqueeze(0)
    return (output, *[None] * len(result[1:])) if isinstance(result, tuple) else output
