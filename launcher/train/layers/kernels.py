"""The arithmetic of a layer, forward and backward, as plain functions.

A GPU runs each function as one compiled kernel and a CPU runs it as written, so the CPU's tests
cover the same logic.
"""

from collections.abc import Callable
from functools import cache, wraps
from pathlib import Path
from typing import Any, TypeVar, cast

import torch
import torch.nn.functional as F
from torch import Tensor

from launcher.report.terminal import console

Function = TypeVar("Function", bound=Callable[..., Any])


def fused[Function: Callable[..., Any]](function: Function) -> Function:
    """Compile for a GPU, once for any number of tokens. The first argument has a row per token."""

    @cache
    def compiled() -> Callable[..., Any]:
        # It first meets the self-check's few tokens, and would shape its sums to suit those.
        return torch.compile(function, fullgraph=True, options={"split_reductions": False})

    @wraps(function)
    def dispatch(*arguments: Any) -> Any:
        tokens = len(arguments[0])
        # The compiler would make a variant of its own for one token.
        if not arguments[0].is_cuda or tokens < 2:
            return function(*arguments)
        # Detached, so that whether a tensor wants gradients makes no variant either.
        inputs = [value.detach() if isinstance(value, Tensor) else value for value in arguments]
        for value in inputs:
            if isinstance(value, Tensor) and value.dim() > 1:
                torch._dynamo.maybe_mark_dynamic(value, 0)  # documented, though named as private
        try:
            return compiled()(*inputs)
        except torch._dynamo.exc.ShortenTraceback as error:
            # Triton needs a C compiler and a card from 2017 on. Without them, run as written.
            console.print(f"GPU kernels are not compiled: {str(error).splitlines()[0]}")
            torch.compiler.set_stance("force_eager")
            return function(*arguments)

    return cast(Function, dispatch)


@cache
def _onednn_is_faster() -> bool:
    """MKL leaves AVX-512 unused on AMD processors, where oneDNN is twice as fast in fp32."""
    if torch.backends.cpu.get_cpu_capability() != "AVX512":
        return False
    return torch.backends.mkldnn.is_available() and "AMD" in Path("/proc/cpuinfo").read_text()


def _use_onednn(rows: Tensor) -> bool:
    fits = rows.is_cpu and rows.dtype == torch.float32 and rows.numel() > 0
    return fits and bool(torch.backends.mkldnn.enabled) and _onednn_is_faster()


def linear(rows: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`rows @ weight.T + bias`."""
    if _use_onednn(rows):
        # No public call reaches oneDNN's fp32 product without first copying both operands.
        return torch.ops.mkldnn._linear_pointwise(rows, weight, bias, "none", [], "")
    return F.linear(rows, weight, bias)


def add_product(total: Tensor | None, left: Tensor, right: Tensor) -> Tensor:
    """`total + left @ right`, in place where there is a total."""
    if total is None:
        return linear(left, right.t())
    if _use_onednn(left):
        return total.add_(linear(left, right.t()))
    return total.addmm_(left, right)


def _inverse_rms(wide: Tensor, eps: float) -> Tensor:
    squares = torch.linalg.vector_norm(wide, dim=-1, keepdim=True).square()
    return torch.rsqrt(squares / wide.shape[-1] + eps)


@fused
def normalise(x: Tensor, scale: Tensor, eps: float, offset: int) -> Tensor:
    """RMS normalisation. Gemma stores its scale less an offset of one."""
    wide = x.float()
    return (wide * _inverse_rms(wide, eps)).mul_(scale.float() + offset).to(x.dtype)


@fused
def normalise_backward(
    grad: Tensor, x: Tensor, scale: Tensor, eps: float, offset: int, scale_is_trained: bool
) -> tuple[Tensor, Tensor, Tensor | None]:
    """The forward result again, and the gradients of `x` and `scale`."""
    wide, grad, factor = x.float(), grad.float(), scale.float() + offset
    inverse = _inverse_rms(wide, eps)
    unit = wide * inverse
    product = grad * unit
    grad_scale = product.flatten(0, -2).sum(0).to(scale.dtype) if scale_is_trained else None
    along = product.mul_(factor).mean(-1, keepdim=True)
    grad_x = (grad * factor).addcmul_(unit, along, value=-1).mul_(inverse)
    return unit.mul_(factor).to(x.dtype), grad_x.to(x.dtype), grad_scale


@fused
def gate(gates: Tensor, values: Tensor, gelu: bool) -> Tensor:
    return (F.gelu(gates, approximate="tanh") if gelu else F.silu(gates)).mul_(values)


@fused
def gate_backward(
    grad: Tensor, gates: Tensor, values: Tensor, gelu: bool
) -> tuple[Tensor, Tensor, Tensor]:
    """The forward result again, and the gradients of `gates` and `values`."""
    if gelu:
        opened = F.gelu(gates, approximate="tanh")
        grad_gates = torch.ops.aten.gelu_backward(grad, gates, approximate="tanh")
    else:
        opened = F.silu(gates)
        grad_gates = torch.ops.aten.silu_backward(grad, gates)
    grad_values = grad * opened
    return opened.mul_(values), grad_gates.mul_(values), grad_values


@fused
def rotate(
    query: Tensor, key: Tensor, cos: Tensor, sin: Tensor, sign: int
) -> tuple[Tensor, Tensor]:
    """Rotary positions on (tokens, heads, size). The gradient is the turn back, with sign -1."""
    return _turned(query, cos, sin, sign), _turned(key, cos, sin, sign)


def _turned(x: Tensor, cos: Tensor, sin: Tensor, sign: int) -> Tensor:
    half = cos.shape[-1]
    first, second = x[..., :half], x[..., half : 2 * half]
    parts = [
        (first * cos).addcmul_(second, sin, value=-sign),
        (second * cos).addcmul_(first, sin, value=sign),
    ]
    return torch.cat([*parts, x[..., 2 * half :]] if 2 * half < x.shape[-1] else parts, dim=-1)


@fused
def sum_by_slot(rows: Tensor, slots: Tensor, like: Tensor) -> Tensor:
    """Add each row to its slot of a tensor shaped as `like`, in fp32. `slots` is a column."""
    totals = torch.zeros_like(like, dtype=torch.float32)
    return totals.index_add_(0, slots.squeeze(1), rows.float()).to(like.dtype)


@fused
def cross_entropy(logits: Tensor, labels: Tensor, with_gradient: bool) -> tuple[Tensor, Any]:
    """The loss of each row, and its gradient. `labels` is a column."""
    logs = F.log_softmax(logits, dim=-1, dtype=torch.float32)
    losses = -logs.gather(1, labels)
    if not with_gradient:
        return losses, None
    if logits.is_cuda:  # a comparison fuses into the kernel, and a scatter does not
        is_label = torch.arange(logs.shape[1], device=logs.device) == labels
        return losses, (logs.exp() - is_label.float()).to(logits.dtype)
    return losses, logs.exp_().scatter_(1, labels, torch.expm1(-losses)).to(logits.dtype)
