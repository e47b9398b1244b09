"""Linear layers that share an input, with their adapters and what precedes them, as one product.

The input is never saved. The backward pass makes it again from what the norm or gate needs anyway.
"""

from dataclasses import dataclass
from typing import Any, Protocol

import torch
from peft.tuners import lora
from torch import Tensor, nn

from launcher.train.layers import kernels
from launcher.train.layers.chain import Saved, Tensors
from launcher.train.layers.int8 import Int8Linear, Int8Weight
from launcher.train.layers.joined import JoinedAdapters
from launcher.train.layers.packing import DoesNotPack


class Prelude(Protocol):
    """What is applied to the input first."""

    @property
    def trained(self) -> Tensors: ...

    def forward(self, x: Tensor) -> tuple[Tensor, Any]:
        """The result, and a small tensor to keep for the backward pass or None."""

    def backward(self, grad: Tensor, x: Tensor, kept: Any) -> Tensors:
        """The forward result again, then the gradients of `x` and of what is trained."""


class Unchanged:
    trained: tuple[Tensor, ...] = ()

    def forward(self, x: Tensor) -> tuple[Tensor, None]:
        return x, None

    def backward(self, grad: Tensor, x: Tensor, kept: None) -> Tensors:
        return x, grad


@dataclass(frozen=True)
class Gate:
    gelu: bool
    trained: tuple[Tensor, ...] = ()

    def forward(self, x: Tensor) -> tuple[Tensor, None]:
        return kernels.gate(x, self.gelu), None

    def backward(self, grad: Tensor, x: Tensor, kept: None) -> Tensors:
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

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        return kernels.normalise(x, *self._scale_and_eps(x))

    def backward(self, grad: Tensor, x: Tensor, kept: Tensor) -> Tensors:
        scale, _ = self._scale_and_eps(x)
        grads = kernels.normalise_backward(grad, x, kept, scale, bool(self.trained))
        return grads[: 2 + len(self.trained)]


@dataclass(frozen=True)
class Normalise:
    """A norm that no linear layer follows."""

    norm: Norm

    @property
    def trained(self) -> Tensors:
        return self.norm.trained

    def forward(self, x: Tensor, saved: Saved) -> Tensor:
        result, kept = self.norm.forward(x)
        saved.append((x, kept))
        return result

    def backward(self, grad: Tensor, saved: Saved, needs_grad: bool) -> Tensors:
        return self.norm.backward(grad.contiguous(), *saved.pop())[1:]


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
        self.parameters: list[Tensor] = []  # those that are trained
        weights = [base.weight for base in bases]
        if isinstance(bases[0], Int8Linear):
            self.int8 = Int8Weight(_stacked(weights), _joined([base.scales for base in bases]))
        elif weights[0].requires_grad:  # the engine owns their memory
            self.parameters = weights + self.biases
        elif not hasattr(weights[0], "quant_state"):
            self.frozen = _stacked(weights)
        self.adapters = JoinedAdapters(linears) if list(linears) != bases else None

    @property
    def trained(self) -> Tensors:
        adapters = self.adapters.matrices if self.adapters else ()
        return *self.prelude.trained, *self.parameters, *adapters

    def save(self, source: Tensor, saved: Saved) -> tuple[Tensor, Any]:
        """All that the backward pass needs. Returns the input, and its product with A."""
        x, kept = self.prelude.forward(source)
        down, up = self.adapters.matrices if self.adapters else (None, None)
        low = None if down is None else kernels.linear(x, down)
        saved.append((source, kept, down, up, low))
        return x, low

    def forward(self, source: Tensor, saved: Saved) -> Tensor:
        x, low = self.save(source, saved)
        # The adapters come first, so that the main product adds to them without another pass.
        start = kernels.linear(low, self.adapters.matrices[1]) if self.adapters else None
        if self.int8:
            output = self.int8.forward(x, start)
        else:
            output = kernels.add_product(start, x, self._weight(x).t())
        return output.add_(_joined(self.biases)) if self.biases else output

    def backward(self, grad: Tensor, saved: Saved, needs_grad: bool) -> Tensors:
        source, kept, down, up, low = saved.pop()
        grad = grad.contiguous()
        grad_low = kernels.product(grad, up) if self.adapters else None
        if needs_grad or self.prelude.trained:
            if self.int8:
                grad_x = self.int8.backward(grad)
                grad_x = grad_x if grad_low is None else kernels.add_product(grad_x, grad_low, down)
            else:
                start = None if grad_low is None else kernels.product(grad_low, down)
                grad_x = kernels.add_product(start, grad, self._weight(grad))
                del start
            x, *grads = self.prelude.backward(grad_x, source, kept)
            del grad_x
        else:  # the first layer, above frozen embeddings
            x, grads = self.prelude.forward(source)[0], [None]

        if self.parameters:
            grads += kernels.product(grad.t(), x).split(self.widths)
            grads += grad.sum(0).split(self.widths) if self.biases else []
        if grad_low is not None:
            grads += kernels.product(grad_low.t(), x), kernels.product(grad.t(), low)
        return grads

    def _weight(self, like: Tensor) -> Tensor:
        if self.frozen is not None:
            return self.frozen
        if self.parameters:
            return _joined(self.parameters[: len(self.bases)])
        from bitsandbytes.functional import dequantize_4bit

        if like.is_cpu:  # where bitsandbytes cannot write into a given tensor
            parts = [dequantize_4bit(x.weight.data, x.weight.quant_state) for x in self.bases]
            return _joined(parts).to(like.dtype)
        dtype = self.bases[0].weight.quant_state.dtype
        whole = like.new_empty(sum(self.widths), self.bases[0].in_features, dtype=dtype)
        for base, part in zip(self.bases, whole.split(self.widths), strict=True):
            dequantize_4bit(base.weight.data, base.weight.quant_state, out=part)
        return whole.to(like.dtype)
