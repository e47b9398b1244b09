"""AdamW on chunks of the parameters, with no copy of the weights and no buffer of model size.

Beside a 16-bit weight it holds an fp32 gradient sum (4 bytes), the remainder of the fp32 master
weight (2) and the moments (8, or 2 in 8 bits). The arithmetic is torch's fused AdamW kernel.

Several ranks shard this state as ZeRO-2 does. Each chunk has one owner, to which its gradient is
reduced in the backward pass, and which broadcasts the new weights.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.optim.adamw import adamw

from launcher.plan.memory import CHUNK_SIZE, MOMENT_BLOCK
from launcher.train.engine import compact
from launcher.train.engine.base import BETAS, EPS
from launcher.train.engine.compact import MOMENTS, MOMENTS_8BIT, REMAINDER
from launcher.train.engine.offload import Spec, Store
from launcher.train.engine.ranks import Ranks

GRADIENT = "gradient"


@dataclass(eq=False)
class Chunk:
    parameter: nn.Parameter
    span: slice  # of the flattened parameter
    owner: int
    specs: dict[str, Spec]
    number: int = -1  # among this rank's own chunks
    held: dict[str, Tensor] = field(default_factory=dict)  # empty on the other ranks

    @property
    def weights(self) -> Tensor:
        return self.parameter.detach().view(-1)[self.span]


class ChunkedAdamW(torch.optim.Optimizer):
    def __init__(
        self, groups: list[dict[str, Any]], ranks: Ranks, store: Store, eight_bit: bool
    ) -> None:
        super().__init__(groups, {"lr": 0.0})
        self.ranks, self.store, self.eight_bit = ranks, store, eight_bit
        self.updates = 0
        self.in_last_micro_batch = False
        self.gradient_factor: float | None = None  # set before `step`; None skips the update
        self.chunks: dict[nn.Parameter, list[Chunk]] = {}
        self._summed: set[Chunk] = set()  # those with a gradient in this step
        self._measured: set[Chunk] = set()

        loads = [0] * ranks.count
        for parameter in (p for group in self.param_groups for p in group["params"]):
            parameter.data = parameter.data.contiguous()
            self.chunks[parameter] = list(self._cut(parameter, loads))
            parameter.register_post_accumulate_grad_hook(self._take_gradient)
        self._own = [c for chunks in self.chunks.values() for c in chunks if c.owner == ranks.rank]
        tensors = iter(store.allocate([s for chunk in self._own for s in chunk.specs.values()]))
        for number, chunk in enumerate(self._own):
            chunk.number, chunk.held = number, {kind: next(tensors) for kind in chunk.specs}
        self._norms = torch.zeros(len(self._own), device=ranks.device)

    def _cut(self, parameter: nn.Parameter, loads: list[int]) -> Iterator[Chunk]:
        """Each chunk goes to the rank that has the fewest elements so far."""
        longest = CHUNK_SIZE["cpu" if parameter.is_cpu else "gpu"]
        for start in range(0, parameter.numel(), longest):
            count = min(longest, parameter.numel() - start)
            wide: Spec = ((count,), torch.float32)
            specs = {GRADIENT: wide}
            if parameter.dtype != torch.float32:
                specs[REMAINDER] = ((count,), torch.int16)
            if self.eight_bit:
                blocks = -(-count // MOMENT_BLOCK)
                codes, scales = (blocks, MOMENT_BLOCK), ((blocks, 1), torch.float32)
                parts = [(codes, torch.int8), scales, (codes, torch.uint8), scales]
                specs |= zip(MOMENTS_8BIT, parts, strict=True)
            else:
                specs |= dict.fromkeys(MOMENTS, wide)
            owner = loads.index(min(loads))
            loads[owner] += count
            yield Chunk(parameter, slice(start, start + count), owner, specs)

    @torch.no_grad()
    def _take_gradient(self, parameter: Any) -> None:
        """Add a micro-batch's gradient to the fp32 sums as soon as it exists, and free it."""
        whole, parameter.grad = parameter.grad.reshape(-1), None
        for chunk in self.chunks[parameter]:
            gradient = whole[chunk.span]
            if self.ranks.count > 1:
                gradient = gradient.float()
                dist.reduce(gradient, chunk.owner)
            if not chunk.held:
                continue
            held = chunk.held[GRADIENT]
            with self.store.stream(chunk.number, reads=gradient):
                if chunk in self._summed:
                    total = self.store.fetch(held).add_(gradient)
                else:
                    total = self.store.blank(held).copy_(gradient)
                self.store.put(held, total)
                self._summed.add(chunk)
                self._measured.discard(chunk)
                if self.in_last_micro_batch:  # now, so that the sum need not be fetched again
                    self._measure(chunk, total)

    def _measure(self, chunk: Chunk, total: Tensor) -> None:
        torch.linalg.vector_norm(total, out=self._norms[chunk.number])
        self._measured.add(chunk)

    def squared_norm(self) -> Tensor:
        """Of the gradient sums that this rank owns."""
        for chunk in self._summed - self._measured:
            with self.store.stream(chunk.number):
                self._measure(chunk, self.store.fetch(chunk.held[GRADIENT]))
        self.store.join()
        return self._norms.double().square().sum()

    @torch.no_grad()
    def step(self, closure: Any = None) -> None:  # type: ignore[override]
        if self.gradient_factor is not None:
            self.updates += 1
            offsets = None
            if self.eight_bit:
                offsets = self.ranks.send(compact.rounding_offsets(self.updates))
            for group in self.param_groups:
                for chunk in (chunk for p in group["params"] for chunk in self.chunks[p]):
                    if chunk in self._summed:  # as in PyTorch, no gradient means no update
                        with self.store.stream(chunk.number):
                            self._update(chunk, group, offsets)
            self.store.join()
            if self.ranks.count > 1:
                for chunk in (chunk for chunks in self.chunks.values() for chunk in chunks):
                    dist.broadcast(chunk.weights.view(torch.uint8), chunk.owner)
        self._summed.clear()
        self._measured.clear()
        self._norms.zero_()

    def _update(self, chunk: Chunk, group: dict[str, Any], offsets: Tensor | None) -> None:
        state = {kind: self.store.fetch(held) for kind, held in chunk.held.items()}
        weights, gradient = chunk.weights, state.pop(GRADIENT)
        if self.gradient_factor is not None and self.gradient_factor != 1:
            gradient.mul_(self.gradient_factor)
        master = compact.master_of(weights, state[REMAINDER]) if REMAINDER in state else weights
        if offsets is None:
            moments = [state[kind] for kind in MOMENTS]
        else:
            moments = list(compact.decode_moments(*(state[kind] for kind in MOMENTS_8BIT)))
        first, second = (moment.view(-1)[: len(weights)] for moment in moments)
        adamw(
            [master],
            [gradient],
            [first],
            [second],
            [],
            [master.new_full((), self.updates - 1)],  # the kernel counts this update itself
            fused=True,
            amsgrad=False,
            maximize=False,
            beta1=BETAS[0],
            beta2=BETAS[1],
            eps=EPS,
            lr=group["lr"],
            weight_decay=group["weight_decay"],
        )
        if offsets is not None:
            state |= zip(MOMENTS_8BIT, compact.encode_moments(*moments, *offsets), strict=True)
        if REMAINDER in state:
            state[REMAINDER] = compact.remainder_of(master, weights.copy_(master))
        for kind, value in state.items():
            self.store.put(chunk.held[kind], value)

    def kinds(self, parameter: nn.Parameter) -> list[str]:
        """The kinds of state that outlast a step."""
        return [kind for kind in self.chunks[parameter][0].specs if kind != GRADIENT]

    def gather(self, parameter: nn.Parameter, kind: str) -> Tensor:
        """One kind of a parameter's state, joined from its owners, in host memory."""
        self.store.wait()
        parts = []
        for chunk in self.chunks[parameter]:
            shape, dtype = chunk.specs[kind]
            part = chunk.held[kind] if chunk.held else torch.empty(shape, dtype=dtype)
            if self.ranks.count > 1:
                part = part.to(self.ranks.device)
                dist.broadcast(part.view(torch.uint8), chunk.owner)
            parts.append(part.cpu())
        return torch.cat(parts)

    def scatter(self, parameter: nn.Parameter, kind: str, whole: Tensor) -> None:
        """The reverse of `gather`. Each rank keeps its own part of `whole`."""
        self.store.wait()
        chunks = self.chunks[parameter]
        shapes = [chunk.specs[kind][0] for chunk in chunks]
        parts = whole.view(-1, *shapes[0][1:]).split([shape[0] for shape in shapes])
        for chunk, part in zip(chunks, parts, strict=True):
            if chunk.held:
                chunk.held[kind].copy_(part)
