"""CUDA graphs of the decoder's forward and backward pass, for a few padded sizes.

A small model's kernels finish faster than Python can start them. A graph starts them all at once.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from launcher.train.layers.packing import Layout, MicroBatch, Spans, send

Decoder = Callable[[Tensor, MicroBatch], Tensor]  # from the adapters and a batch to hidden states


@dataclass(frozen=True)
class Capacity:
    """What a graph has room for. It is the same for each replay, as are all shapes."""

    tokens: int
    keys: int  # 0 where prefixes are not shared
    spans: int
    longest: int

    def holds(self, layout: Layout) -> bool:
        padding, keys = self.tokens - layout.tokens, sum(map(len, layout.paths))
        spans = len(layout.paths) + -(-padding // self.longest)
        fits = padding >= 0 and spans <= self.spans and layout.longest <= self.longest
        return fits and keys + padding <= (self.keys or self.tokens)

    def padded(self, batch: MicroBatch) -> tuple[Tensor, ...]:
        """The spare tokens form sequences of their own, and spare spans are empty."""
        layout = batch.layout
        assert layout and batch.positions is not None
        spare = np.arange(layout.tokens, self.tokens)
        paths = layout.paths + [
            spare[n : n + self.longest] for n in range(0, len(spare), self.longest)
        ]
        starts = ([0, *(path[-1] + 1 for path in paths)], np.cumsum([0, *map(len, paths)]))
        slots = np.resize(np.concatenate(paths), self.keys)
        return (
            *(F.pad(x, (0, len(spare))) for x in (batch.ids, batch.positions)),
            *(
                send(np.pad(x, (0, self.spans - len(paths)), "edge"), layout.device, np.int32)
                for x in starts
            ),
            send(slots, layout.device),
        )


class Graphs:
    def __init__(
        self, decoder: Decoder, adapters: Tensor, sample: MicroBatch, capacities: list[Capacity]
    ) -> None:
        """Only one graph runs at a time, so they share their memory. The largest claims it."""
        pool = torch.cuda.graph_pool_handle()
        shared = adapters.detach().clone()
        self.graphs: dict[Capacity, Any] = {}
        for capacity in sorted(capacities, key=lambda each: -each.tokens):
            self.graphs[capacity] = torch.cuda.make_graphed_callables(
                partial(_on_padded, decoder, sample, capacity),
                (shared.detach().requires_grad_(), *capacity.padded(sample)),
                num_warmup_iters=1,
                pool=pool,
            )

    def replay(self, adapters: Tensor, batch: MicroBatch) -> Tensor | None:
        """The hidden states, or None if no graph has room for the batch."""
        assert batch.layout
        for capacity, graph in reversed(self.graphs.items()):
            if capacity.holds(batch.layout):
                return graph(adapters, *capacity.padded(batch))
        return None


def _on_padded(
    decoder: Decoder, sample: MicroBatch, capacity: Capacity, adapters: Tensor, *tensors: Tensor
) -> Tensor:
    ids, positions, query_starts, key_starts, slots = tensors
    longest = min(capacity.longest, capacity.tokens)
    spans = Spans(query_starts, key_starts, slots if capacity.keys else None, longest, longest)
    # On the host, attention reads only the longest path and the last slot from a layout.
    stand_in = np.arange(capacity.tokens - longest, capacity.tokens)
    layout = Layout([stand_in], ids.device, derived={Spans: spans})
    return decoder(adapters, replace(sample, ids=ids, positions=positions, layout=layout))
