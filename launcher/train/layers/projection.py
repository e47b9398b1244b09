"""Linear layers that share an input, with their adapters and what precedes them, in one function.

The input is never saved. The backward pass makes it again from what the norm or gate needs anyway.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from peft.tuners.lora import LoraLayer
from torch import Tensor

from launcher.train.layers import kernels

Grads = tuple[Tensor | None, ...]


class Prelude(Protocol):
    def forward(self, *inputs: Tensor) -> Tensor: ...

    def backward(self, grad: Tensor, *inputs: Tensor) -> Grads:
        """The forward result again, then the gradient of each input."""


@dataclass(frozen=True)
class Norm:
    eps: float
    offset: int
    trained: bool

    def forward(self, *inputs: Tensor) -> Tensor:
        x, scale = inputs
        return kernels.normalise(x, scale, self.eps, self.offset)

    def backward(self, grad: Tensor, *inputs: Tensor) -> Grads:
        x, scale = inputs
        return kernels.normalise_backward(grad, x, scale, self.eps, self.offset, self.trained)


@dataclass(frozen=True)
class Gate:
    gelu: bool

    def forward(self, *inputs: Tensor) -> Tensor:
        gates, values = inputs
        return kernels.gate(gates, values, self.gelu)

    def backward(self, grad: Tensor, *inputs: Tensor) -> Grads:
        gates, values = inputs
        return kernels.gate_backward(grad, gates, values, self.gelu)


class Unchanged:
    def forward(self, *inputs: Tensor) -> Tensor:
        return inputs[0]

    def backward(self, grad: Tensor, *inputs: Tensor) -> Grads:
        return inputs[0], grad


def project(prelude: Prelude, inputs: Sequence[Tensor], linears: Sequence[Any]) -> Sequence[Tensor]:
    """The output of each linear layer, plain, 4-bit or adapted, on `prelude(*inputs)`."""
    tensors: list[Tensor | None] = []
    details = []
    for linear in linears:
        if isinstance(linear, LoraLayer):
            base, scale = linear.base_layer, linear.scaling["default"]
            low_rank = [linear.lora_A["default"].weight, linear.lora_B["default"].weight]
        else:
            base, scale, low_rank = linear, 0.0, [None, None]
        tensors += [base.weight, base.bias, *low_rank]
        details.append((scale, getattr(base.weight, "quant_state", None)))
    return _Project.apply(prelude, details, *inputs, *tensors)


def _dense(weight: Tensor, quantisation: Any, dtype: torch.dtype) -> Tensor:
    if quantisation is None:
        return weight
    from bitsandbytes.functional import dequantize_4bit

    return dequantize_4bit(weight.data, quantisation).to(dtype)


def _by_layer(values: Sequence[Any], layers: int) -> tuple[Sequence[Any], list[Sequence[Any]]]:
    """The prelude's inputs, and each layer's weight, bias, A and B."""
    first = len(values) - 4 * layers
    return values[:first], [values[at : at + 4] for at in range(first, len(values), 4)]


def _joined(tensors: list[Tensor], dim: int) -> Tensor:
    return tensors[0] if len(tensors) == 1 else torch.cat(tensors, dim)


class _Project(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, prelude: Prelude, details: list[Any], *tensors: Any) -> Grads:
        inputs, layers = _by_layer(tensors, len(details))
        x = prelude.forward(*inputs)
        downs = [down for _, _, down, _ in layers if down is not None]
        down = low = None
        if downs:  # one product serves all the adapters, which share a rank and a scale
            down = _joined(downs, 0) * max(scale for scale, _ in details)
            low = kernels.linear(x, down)
            lows = iter(low.chunk(len(downs), 1))
        outputs = []
        for (weight, bias, _, up), (_, quantisation) in zip(layers, details, strict=True):
            output = kernels.linear(x, _dense(weight, quantisation, x.dtype), bias)
            outputs.append(output if up is None else output.addmm_(next(lows), up.t()))
        ctx.prelude, ctx.details = prelude, details
        ctx.save_for_backward(down, low, *tensors)
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> Grads:
        down, low, *tensors = ctx.saved_tensors
        inputs, layers = _by_layer(tensors, len(grads))
        _, wanted = _by_layer(ctx.needs_input_grad, len(grads))
        grad_x: Any = None
        grad_lows = []
        for grad, (weight, _, _, up), (_, quant) in zip(grads, layers, ctx.details, strict=True):
            grad_x = kernels.add_product(grad_x, grad, _dense(weight, quant, grad.dtype))
            if up is not None:
                grad_lows.append(kernels.linear(grad, up.t()))
        if grad_lows:
            grad_low = _joined(grad_lows, 1)
            grad_x.addmm_(grad_low, down)
        x, *results = ctx.prelude.backward(grad_x, *inputs)
        del grad_x

        if grad_lows:
            grad_down = (grad_low.t() @ x).mul_(max(scale for scale, _ in ctx.details))
            parts = zip(grad_down.chunk(len(grad_lows)), low.chunk(len(grad_lows), 1), strict=True)
        for grad, layer, (for_weight, for_bias, _, _) in zip(grads, layers, wanted, strict=True):
            results.append(kernels.linear(grad.t(), x.t()) if for_weight else None)
            results.append(grad.sum(0) if for_bias else None)
            if layer[3] is None:
                results += [None, None]
            else:
                own_grad_down, own_low = next(parts)
                results += [own_grad_down, grad.t() @ own_low]
        return None, None, *results


class Normalise(torch.autograd.Function):
    """A norm that no linear layer follows."""

    @staticmethod
    def forward(ctx: Any, norm: Norm, x: Tensor, scale: Tensor) -> Tensor:
        ctx.norm = norm
        ctx.save_for_backward(x, scale)
        return norm.forward(x, scale)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Grads:
        return None, *ctx.norm.backward(grad.contiguous(), *ctx.saved_tensors)[1:]
