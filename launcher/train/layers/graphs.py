"""CUDA graphs of the decoder's forward and backward pass, one pair for each padded size.

A layer's kernels often finish sooner than Python can start them. A graph starts them all at once.
"""

import warnings
from collections.abc import Callable
from dataclasses import replace
from itertools import chain
from typing import Any

import torch
from torch import Tensor

from launcher.plan.graphs import Capacity
from launcher.train.layers.packing import MicroBatch, padded_to

# From a batch, the adapters and the embedded tokens to the hidden states.
Decoder = Callable[[MicroBatch, Tensor, Tensor], Tensor]
Pass = Callable[[], None]


class Recorder:
    """Only one graph runs at a time, so they all share one pool of memory."""

    def __init__(self) -> None:
        self.stream, self.pool = torch.cuda.Stream(), torch.cuda.graph_pool_handle()

    def rehearse(self, *rounds: Pass) -> None:
        """Compiling, tuning and cuBLAS's set-up for a stream cannot happen within a capture."""
        torch.cuda.synchronize()
        torch.cuda.empty_cache()  # a stream cannot use what is cached for another
        with torch.cuda.stream(self.stream):
            for each in rounds:
                each()
            # Nor can a wait for the GPU, and torch does not recover from a capture that fails so.
            before = torch.cuda.get_sync_debug_mode()
            try:
                with warnings.catch_warnings(action="ignore"):  # that the mode is a prototype
                    torch.cuda.set_sync_debug_mode("error")
                rounds[0]()
            finally:
                torch.cuda.set_sync_debug_mode(before)
        torch.cuda.synchronize()

    def record(self, work: Pass) -> Pass:
        graph = torch.cuda.CUDAGraph()
        # By default, a call from any other thread, such as NCCL's watchdog, would spoil it.
        with torch.cuda.graph(graph, self.pool, self.stream, capture_error_mode="thread_local"):
            work()
        return graph.replay


class Graph:
    """Its inputs and result lie in buffers that all graphs share, and so do their gradients."""

    def __init__(self, decoder: Decoder, batch: MicroBatch, buffers: list[Tensor]) -> None:
        """`buffers` hold the adapters, the embedded tokens and the hidden states."""
        self.decoder, self.batch = decoder, batch
        self.wanted = [x.requires_grad for x in buffers[:2]]
        embedded, self.hidden = (x.detach()[: batch.ids.shape[1]] for x in buffers[1:])
        self.inputs = buffers[0].detach(), embedded
        self.forward: Pass = self._forward
        self.backward: Pass = self._backward

    def run(self) -> None:
        self.forward()
        self.backward()

    @torch.enable_grad()
    def _forward(self) -> None:
        assert self.batch.layout
        pairs = zip(self.inputs, self.wanted, strict=True)
        inputs = [x.detach().requires_grad_(wanted) for x, wanted in pairs]
        batch = replace(self.batch, layout=replace(self.batch.layout, derived={}))
        self._pending = self.decoder(batch, *inputs), [x for x in inputs if x.requires_grad]
        self.hidden.copy_(self._pending[0].detach())

    def _backward(self) -> None:
        grads = torch.autograd.grad(*self._pending, self.hidden)
        del self._pending
        for place, grad in zip(self.inputs, grads, strict=False):
            place.copy_(grad)


class Graphs:
    def __init__(
        self, decoder: Decoder, sample: MicroBatch, buffers: list[Tensor], sizes: list[Capacity]
    ) -> None:
        self.graphs = {size: Graph(decoder, padded_to(sample, [size]), buffers) for size in sizes}
        recorder, smallest, largest = Recorder(), self.graphs[sizes[0]], self.graphs[sizes[-1]]
        recorder.rehearse(smallest.run, largest.run)
        assert largest.batch.layout
        self.tables = list(largest.batch.layout.tables)  # those that this model's layers ask for
        # The largest first, so that the others find room in the memory that it claims.
        for graph in reversed(self.graphs.values()):
            self._make_tables(graph.batch)
            graph.forward = recorder.record(graph.forward)
            graph.backward = recorder.record(graph.backward)

    def fitted(self, batch: MicroBatch) -> MicroBatch:
        """The batch padded for the smallest graph that holds it, with all that a replay reads."""
        self._make_tables(padded := padded_to(batch, self.graphs))
        return padded

    def replay(self, batch: MicroBatch, adapters: Tensor, embedded: Tensor) -> Tensor:
        """The hidden states of a `fitted` batch. They last until the next replay."""
        assert batch.layout and batch.layout.capacity
        graph = self.graphs[batch.layout.capacity]
        for place, values in zip(self._indices(graph.batch), self._indices(batch), strict=True):
            place.copy_(values)
        return _Replay.apply(graph, adapters, embedded)

    def _make_tables(self, batch: MicroBatch) -> list[tuple[Any, ...]]:
        """The layout keeps them, so that neither a capture nor a replay copies from the host."""
        assert batch.layout
        return [batch.layout.table(*key) for key in self.tables]

    def _indices(self, batch: MicroBatch) -> list[Tensor]:
        fields = (batch.ids, batch.positions, *chain(*self._make_tables(batch)))
        return [x for x in fields if isinstance(x, Tensor)]


class _Replay(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, graph: Graph, *inputs: Tensor) -> Tensor:
        ctx.graph, ctx.dtypes = graph, [x.dtype for x in inputs]
        for place, values in zip(graph.inputs, inputs, strict=True):
            place.copy_(values)
        graph.forward()
        return graph.hidden.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        graph = ctx.graph
        graph.hidden.copy_(grad)
        graph.backward()
        triples = zip(graph.inputs, ctx.dtypes, graph.wanted, strict=True)
        return None, *(x.to(dtype, copy=True) if wanted else None for x, dtype, wanted in triples)
