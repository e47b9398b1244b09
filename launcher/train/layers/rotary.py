"""From one product's result to the queries, keys and values, with their norms and positions."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from launcher.train.layers import kernels
from launcher.train.layers.chain import Saved, Step, Tensors


class Rotate(NamedTuple):
    cos: Tensor
    sin: Tensor
    trained: Tensors = ()

    def forward(self, x: Tensor, saved: Saved) -> Tensor:
        return kernels.rotate(x, self.cos, self.sin, 1)

    def backward(self, grad: Tensor, saved: Saved, needs_grad: bool) -> Tensors:
        return (kernels.rotate(grad, self.cos, self.sin, -1),)


class SplitAndRotate(NamedTuple):
    """For heads without norms. Queries and keys turn together, in one pass each way."""

    heads: list[int]
    rotate: Rotate
    trained: Tensors = ()

    def forward(self, x: Tensor, saved: Saved) -> Any:
        cos, sin, _ = self.rotate
        return kernels.rotate_and_split(x, cos, sin, self.heads[0], self.heads[1])

    def backward(self, grad: Tensors, saved: Saved, needs_grad: bool) -> Tensors:
        (query, key, value), (cos, sin, _) = grad, self.rotate
        return (kernels.rotate_back_and_join(query, key, value, cos, sin),)


class Split(NamedTuple):
    """The queries, the keys and the values each take steps of their own."""

    heads: list[int]
    steps: list[Step]

    @property
    def trained(self) -> Tensors:
        return [tensor for step in self.steps for tensor in step.trained]

    def forward(self, x: Tensor, saved: Saved) -> Any:
        parts = x.view(x.shape[0], sum(self.heads), -1).split_with_sizes(self.heads, 1)
        return [step.forward(part, saved) for step, part in zip(self.steps, parts, strict=True)]

    def backward(self, grad: Tensors, saved: Saved, needs_grad: bool) -> Tensors:
        pairs = reversed(list(zip(self.steps, grad, strict=True)))
        parts = [step.backward(part, saved, True) for step, part in pairs][::-1]
        joined = torch.cat([part[0] for part in parts], 1).flatten(1)
        return joined, *(tensor for part in parts for tensor in part[1:])
