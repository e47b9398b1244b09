"""Linear layers that share an input, with their adapters and what precedes them, as one product.

The input is never saved. The backward pass makes it again from what the norm or gate needs anyway.
"""

from dataclasses import dataclass
from typing import Any, Protocol

import torch
from peft.tuners import lora
from torch import Tensor, nn

from launcher.train.layers import kernels
from launcher.train.layers.int8 import Int8Linear, Int8Weight
from launcher.train.layers.joined import JoinedAdapters
from launcher.train.layers.packing import DoesNotPack

Grads = tuple[Tensor | None, ...]


class Prelude(Protocol):
    """What is applied to the input first."""

    @property
    def trained(self) -> tuple[Tensor, ...]: ...

    def forward(self, x: Tensor) -> Tensor: ...

    def backward(self, grad: Tensor, x: Tensor) -> Grads:
        """The forward result again, then the gradients of `x` and of what is trained."""


class Unchanged:
    trained: tuple[Tensor, ...] = ()

    def forward(self, x: Tensor) -> Tensor:
        return x

    def backward(self, grad: Tensor, x: Tensor) -> Grads:
        return x, grad


@dataclass(frozen=True)
class Gate:
    gelu: bool
    trained: tuple[Tensor, ...] = ()

    def forward(self, x: Tensor) -> Tensor:
        return kernels.gate(x, self.gelu)

    def backward(self, grad: Tensor, x: Tensor) -> Grads:
        return kernels.gate_backward(grad, x, self.gelu)


class Norm:
    """An RMS norm module's arithmetic. Some families store the scale less an `offset` of one."""

    def __init__(self, module: Any, offset: int) -> None:
        self.weight: Any = getattr(module, "weight", None)
        self.offset = offset
        self.eps = getattr(module, "variance_epsilon", None) or module.eps
        self.trained: tuple[Tensor, ...] = tuple(x for x in module.parameters() if x.requires_grad)
        self.constants: tuple[Tensor, Tensor] | None = None

    def _scale_and_eps(self, x: Tensor) -> tuple[Tensor, Tensor]:
        if self.constants is None:
            ones = torch.ones(x.shape[-1], device=x.device)
            scale = ones if self.weight is None else self.weight + self.offset * ones
            self.constants = scale, ones.new_full((), self.eps)
        scale, eps = self.constants
        return self.weight.float() + self.offset if self.trained else scale, eps

    def forward(self, x: Tensor) -> Tensor:
        return kernels.normalise(x, *self._scale_and_eps(x))

    def backward(self, grad: Tensor, x: Tensor) -> Grads:
        grads = kernels.normalise_backward(grad, x, *self._scale_and_eps(x), bool(self.trained))
        return grads[: 2 + len(self.trained)]

    def __call__(self, x: Tensor) -> Tensor:
        """For a norm that no linear layer follows."""
        return _Normalise.apply(self, x, *self.trained)


class _Normalise(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, norm: Norm, x: Tensor, *_: Tensor) -> Tensor:
        ctx.norm = norm
        ctx.save_for_backward(x)
        return norm.forward(x)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Grads:
        return None, *ctx.norm.backward(grad.contiguous(), *ctx.saved_tensors)[1:]


def base_of(linear: Any) -> Any:
    return linear.base_layer if isinstance(linear, lora.LoraLayer) else linear


def can_project(linear: Any) -> bool:
    base = base_of(linear)
    if base is not linear and isinstance(linear.lora_dropout["default"], nn.Dropout):
        return False
    is_four_bit = hasattr(getattr(base, "weight", None), "quant_state")
    return type(base) in (nn.Linear, Int8Linear) or is_four_bit


def _joined(tensors: list[Tensor], dim: int = 0) -> Tensor:
    return tensors[0] if len(tensors) == 1 else torch.cat(tensors, dim)


def _stacked(parameters: list[Tensor]) -> Tensor:
    """Frozen weights as one matrix. The modules keep views of it, so nothing is held twice."""
    whole = _joined([parameter.data for parameter in parameters])
    for parameter, part in zip(parameters, whole.split(list(map(len, parameters))), strict=True):
        parameter.data = part
    return whole


class Projection:
    """The outputs of `linears`, side by side. They may be plain, int8 or 4-bit, and adapted."""

    def __init__(self, *linears: Any, prelude: Prelude | None = None) -> None:
        self.prelude = prelude or Unchanged()
        self.bases = bases = [base_of(linear) for linear in linears]
        if len({(type(base), base.bias is None) for base in bases}) > 1:
            raise DoesNotPack("linear layers that share an input are held in different forms")
        self.widths = [base.out_features for base in bases]
        self.biases = [base.bias for base in bases if base.bias is not None]
        self.int8: Int8Weight | None = None
        self.frozen: Tensor | None = None
        self.trained: list[Tensor] = []
        weights = [base.weight for base in bases]
        if isinstance(bases[0], Int8Linear):
            self.int8 = Int8Weight(_stacked(weights), _joined([base.scales for base in bases]))
        elif weights[0].requires_grad:  # the engine owns their memory
            self.trained = weights + self.biases
        elif not hasattr(weights[0], "quant_state"):
            self.frozen = _stacked(weights)
        self.adapters = JoinedAdapters(linears) if list(linears) != bases else None

    def __call__(self, x: Tensor) -> Tensor:
        down, up = self.adapters.matrices if self.adapters else (None, None)
        return _Project.apply(self, x, down, up, *self.prelude.trained, *self.trained)

    def weight(self, like: Tensor) -> Tensor:
        if self.frozen is not None:
            return self.frozen
        if self.trained:
            return _joined(self.trained[: len(self.bases)])
        from bitsandbytes.functional import dequantize_4bit

        if like.is_cpu:  # where bitsandbytes cannot write into a given tensor
            parts = [dequantize_4bit(x.weight.data, x.weight.quant_state) for x in self.bases]
            return _joined(parts).to(like.dtype)
        dtype = self.bases[0].weight.quant_state.dtype
        whole = like.new_empty(sum(self.widths), self.bases[0].in_features, dtype=dtype)
        for base, part in zip(self.bases, whole.split(self.widths), strict=True):
            dequantize_4bit(base.weight.data, base.weight.quant_state, out=part)
        return whole.to(like.dtype)


class _Project(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, layers: Projection, source: Tensor, down: Any, up: Any, *_: Tensor
    ) -> Tensor:
        x = layers.prelude.forward(source)
        start = low = None
        if layers.adapters:  # first, so that the main product adds to it without another pass
            low = kernels.linear(x, down)
            start = kernels.linear(low, up)
        if layers.int8:
            output = layers.int8.forward(x, start)
        else:
            output = kernels.add_product(start, x, layers.weight(x).t())
        ctx.layers = layers
        ctx.save_for_backward(source, down, up, low)
        return output.add_(_joined(layers.biases)) if layers.biases else output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Grads:
        layers, (source, down, up, low) = ctx.layers, ctx.saved_tensors
        grad = grad.contiguous()
        grad_low = kernels.product(grad, up) if layers.adapters else None
        if ctx.needs_input_grad[1] or layers.prelude.trained:
            if layers.int8:
                grad_x = layers.int8.backward(grad)
                grad_x = grad_x if grad_low is None else kernels.add_product(grad_x, grad_low, down)
            else:
                grad_x = None if grad_low is None else kernels.product(grad_low, down)
                grad_x = kernels.add_product(grad_x, grad, layers.weight(grad))
            x, grad_source, *grad_trained = layers.prelude.backward(grad_x, source)
            del grad_x
        else:  # the first layer, above frozen embeddings
            x, grad_source, grad_trained = layers.prelude.forward(source), None, []

        if layers.trained:
            grad_trained += kernels.product(grad.t(), x).split(layers.widths)
            grad_trained += grad.sum(0).split(layers.widths) if layers.biases else []
        grad_down = grad_up = None
        if grad_low is not None:
            grad_down, grad_up = kernels.product(grad_low.t(), x), kernels.product(grad.t(), low)
        return None, grad_source, grad_down, grad_up, *grad_trained
