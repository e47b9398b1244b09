"""Frozen linear layers in 8 bits, whose forward and backward products run in int8.

Weights have a scale per row, and activations and gradients one per token. A few input channels are
far larger than the rest and would take up the whole range, so both the input and the weights are
first rotated by a block Hadamard matrix, which spreads them and leaves the product as it was.
"""

from dataclasses import dataclass
from functools import cache
from math import gcd
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from launcher.model.shape import linear_size
from launcher.train.layers import kernels
from launcher.train.layers.compiler import fused

BLOCK = 64
ROWS_AT_ONCE = 512  # of a weight, in fp32 while it is rounded
FEWEST_GPU_ROWS = 17  # cuBLAS's int8 product takes no fewer, and other sizes in eights


@cache
def _hadamard(size: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """Symmetric, with entries of 1 and -1, so that applying it twice multiplies by `size`."""
    matrix = torch.ones(1, 1)
    while len(matrix) < size:
        matrix = torch.kron(torch.tensor([[1.0, 1.0], [1.0, -1.0]]), matrix)
    return matrix.to(device, dtype)


def _rotated(rows: Tensor, divided: bool = False) -> Tensor:
    size = gcd(rows.shape[1], BLOCK)
    blocks = kernels.linear(rows.reshape(-1, size), _hadamard(size, rows.dtype, rows.device))
    return (blocks / size if divided else blocks).view(rows.shape)


@fused
def _rounded(rows: Tensor, column_scales: Tensor | None) -> tuple[Tensor, Tensor]:
    """int8 values, and the scale of each row."""
    wide = rows.float() if column_scales is None else rows * column_scales
    scales = wide.abs().amax(1, keepdim=True).clamp_(min=1e-30) / 127
    return (wide * scales.reciprocal()).round_().to(torch.int8), scales


@fused
def _rescaled(
    sums: Tensor, scales: Tensor, column_scales: Tensor | None, start: Tensor | None, dtype: Any
) -> Tensor:
    wide = sums * scales
    if column_scales is not None:
        wide *= column_scales
    return (wide if start is None else wide.add_(start)).to(dtype)


def _product(left: Tensor, right: Tensor) -> Tensor:
    if left.is_cpu:
        return torch._int_mm(left, right)  # torch's only int8 product, which torchao also calls
    # cuBLAS is fast only where both operands are contiguous along the summed side.
    right = right if right.stride(0) == 1 else _transposed(right).t()
    (rows, inner), columns = left.shape, right.shape[1]
    if rows < FEWEST_GPU_ROWS or inner % 8 or columns % 8:
        left = F.pad(left, (0, -inner % 8, 0, FEWEST_GPU_ROWS))
        right = F.pad(right.t(), (0, -inner % 8, 0, -columns % 8)).t()
        return torch._int_mm(left, right)[:rows, :columns].contiguous()
    return torch._int_mm(left, right)


@fused
def _transposed(matrix: Tensor) -> Tensor:
    return matrix.t().contiguous()


@dataclass(frozen=True)
class Int8Weight:
    values: Tensor  # (outputs, inputs), rotated
    scales: Tensor

    def forward(self, x: Tensor, start: Tensor | None) -> Tensor:
        """`start + x @ weight.T`."""
        rows, scales = _rounded(_rotated(x), None)
        return _rescaled(_product(rows, self.values.t()), scales, self.scales, start, x.dtype)

    def backward(self, grad: Tensor) -> Tensor:
        """`grad @ weight`. The weight's scales go into the gradient, so one copy serves both."""
        rows, scales = _rounded(grad, self.scales)
        return _rotated(_rescaled(_product(rows, self.values), scales, None, None, grad.dtype))

    def dense(self, dtype: torch.dtype) -> Tensor:
        return _rotated(self.values * self.scales[:, None]).to(dtype)


class Int8Linear(nn.Linear):
    """PEFT adapts it as any linear layer, so its adapter is one for the original model."""

    rounds_inputs = True  # the self-check turns this off for its reference

    def __init__(self, original: Any) -> None:
        super().__init__(*linear_size(original), bias=False, device="meta")
        weight = (
            original.weight.data if isinstance(original, nn.Linear) else original.weight.data.t()
        )
        values = torch.empty(weight.shape, dtype=torch.int8, device=weight.device)
        # Not a buffer, which a cast of the model would round.
        self.scales = torch.empty(len(weight), device=weight.device)
        for first in range(0, len(weight), ROWS_AT_ONCE):
            rows = slice(first, first + ROWS_AT_ONCE)
            values[rows], scales = _rounded(_rotated(weight[rows].float(), divided=True), None)
            self.scales[rows] = scales.flatten()
        self.weight = nn.Parameter(values, requires_grad=False)
        self.bias = original.bias

    def forward(self, x: Tensor) -> Tensor:
        weight = Int8Weight(self.weight, self.scales)
        if not self.rounds_inputs:
            return F.linear(x, weight.dense(x.dtype), self.bias)
        output = _Int8Product.apply(x.flatten(0, -2), weight).unflatten(0, x.shape[:-1])
        return output if self.bias is None else output + self.bias


class _Int8Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Int8Weight) -> Tensor:
        ctx.weight = weight
        return weight.forward(x, None)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return ctx.weight.backward(grad), None
