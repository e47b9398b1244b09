"""Steps with hand-written backward passes, run in turn as one autograd node.

A node costs the host more than starting a kernel does, and so does each view that autograd tracks.
"""

from collections.abc import Sequence
from itertools import islice
from typing import Any, Protocol

import torch
from torch import Tensor

Tensors = Sequence[Any]  # of which any may be None
Saved = list[Tensors]
"""A stack. What a step appends in its forward pass, it pops in its backward pass."""


class Step(Protocol):
    """Its input and its result are each a tensor or a tuple of tensors."""

    @property
    def trained(self) -> Tensors:
        """What gets a gradient, besides the input."""

    def forward(self, x: Any, saved: Saved) -> Any: ...

    def backward(self, grad: Any, saved: Saved, needs_grad: bool) -> Tensors:
        """The gradients of the input, which may be None unless `needs_grad`, and of `trained`."""


class Chain:
    def __init__(self, *steps: Step) -> None:
        self.steps = steps

    @property
    def trained(self) -> Tensors:
        return [tensor for step in self.steps for tensor in step.trained]

    def forward(self, x: Any, saved: Saved) -> Any:
        for step in self.steps:
            x = step.forward(x, saved)
        return x

    def backward(self, grad: Any, saved: Saved, needs_grad: bool) -> Tensors:
        steps = self.steps
        while not needs_grad and steps and not steps[0].trained:
            steps = steps[1:]
        grad_trained: list[Tensor] = []
        for step in reversed(steps):
            grad, *own = step.backward(grad, saved, needs_grad or step is not steps[0])
            grad_trained[:0] = own
        return grad if needs_grad else None, *grad_trained


class Residual(Chain):
    """Adds the input to the steps' result."""

    def forward(self, x: Tensor, saved: Saved) -> Tensor:
        return super().forward(x, saved).add_(x)

    def backward(self, grad: Tensor, saved: Saved, needs_grad: bool) -> Tensors:
        grad_x, *grad_trained = super().backward(grad, saved, needs_grad)
        return grad_x.add_(grad) if needs_grad else None, *grad_trained


class Unbatched(Chain):
    """Steps on (tokens, width), for a stock layer's (1, tokens, width)."""

    def forward(self, x: Tensor, saved: Saved) -> Tensor:
        # In place, since autograd would forbid a layer to change a view that a node returns.
        return super().forward(x.squeeze(0), saved).unsqueeze_(0)

    def backward(self, grad: Tensor, saved: Saved, needs_grad: bool) -> Tensors:
        grad_x, *grad_trained = super().backward(grad.squeeze(0), saved, needs_grad)
        return grad_x.unsqueeze(0) if needs_grad else None, *grad_trained


def run(step: Step, *inputs: Tensor) -> Any:
    return _Node.apply(step, len(inputs), *inputs, *step.trained)


class _Node(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, step: Step, count: int, *tensors: Tensor) -> Any:
        saved: Saved = []
        result = step.forward(tensors[:count] if count > 1 else tensors[0], saved)
        ctx.step, ctx.count, ctx.lengths = step, count, list(map(len, saved))
        ctx.save_for_backward(*[tensor for entry in saved for tensor in entry])
        return result

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        tensors, count = iter(ctx.saved_tensors), ctx.count
        saved: Saved = [tuple(islice(tensors, length)) for length in ctx.lengths]
        needs_grad = count > 1 or ctx.needs_input_grad[2]
        grad_x, *grad_trained = ctx.step.backward(grad, saved, needs_grad)
        return None, None, *(grad_x if count > 1 else [grad_x]), *grad_trained
