"""The arithmetic of a layer, forward and backward, as plain functions."""

from functools import cache
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from launcher.plan.hardware import cpu_has_bf16
from launcher.train.layers.compiler import fused

FEWEST_FOR_ONEDNN = 4096  # elements. Below this, setting up a product costs more than computing it
WIDENED_AT_ONCE = 2**23  # elements of a weight


@cache
def _onednn_is_faster() -> bool:
    """MKL leaves AVX-512 unused on AMD processors, where oneDNN is twice as fast in fp32."""
    if torch.backends.cpu.get_cpu_capability() != "AVX512":
        return False
    return torch.backends.mkldnn.is_available() and "AMD" in Path("/proc/cpuinfo").read_text()


def _use_onednn(rows: Tensor) -> bool:
    if not _onednn_is_faster() or rows.dtype is not torch.float32:
        return False
    return rows.is_cpu and rows.numel() >= FEWEST_FOR_ONEDNN and bool(torch.backends.mkldnn.enabled)


@cache
def _cpu_multiplies(dtype: torch.dtype) -> bool:
    """Whether oneDNN has fast products in this dtype here. No public call says."""
    if dtype is torch.bfloat16:
        if torch.backends.cpu.get_cpu_capability() == "AVX512":  # with which it would emulate them
            return cpu_has_bf16()
        return bool(torch.ops.mkldnn._is_mkldnn_bf16_supported())
    return dtype is not torch.float16 or bool(torch.ops.mkldnn._is_mkldnn_fp16_supported())


def widens(x: Tensor) -> bool:
    """Whether to multiply in fp32. On older CPUs, 16-bit products are 4 to 80 times slower."""
    return x.is_cpu and not _cpu_multiplies(x.dtype)


def linear(rows: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`rows @ weight.T + bias`."""
    output = product(rows, weight.t())
    return output if bias is None else output.add_(bias)


def product(left: Tensor, right: Tensor) -> Tensor:
    if _use_onednn(left):
        # No public call reaches oneDNN's fp32 product without first copying both operands.
        return torch.ops.mkldnn._linear_pointwise(left, right.t(), None, "none", [], "")
    return _widened(left, right).to(left.dtype) if widens(left) else torch.mm(left, right)


def _widened(left: Tensor, right: Tensor) -> Tensor:
    wide, columns = left.float(), max(1, WIDENED_AT_ONCE // max(1, len(right)))
    parts = [product(wide, part.float()) for part in right.split(columns, 1)]
    return parts[0] if len(parts) == 1 else torch.cat(parts, 1)


def add_product(total: Tensor | None, left: Tensor, right: Tensor) -> Tensor:
    """`total + left @ right`, in place where there is a total."""
    if total is None:
        return product(left, right)
    if widens(left):
        return total.add_(_widened(left, right))
    return total.add_(product(left, right)) if _use_onednn(left) else total.addmm_(left, right)


@fused
def normalise(x: Tensor, scale: Tensor, eps: Tensor) -> tuple[Tensor, Tensor]:
    """RMS normalisation, and the inverse of each row's RMS. `scale` and `eps` are in fp32."""
    wide = x.float()
    length = torch.linalg.vector_norm(wide, dim=-1, keepdim=True)
    inverse = torch.addcmul(eps, length, length, value=1 / x.shape[-1]).rsqrt_()
    return (wide * inverse).mul_(scale).to(x.dtype), inverse


@fused
def normalise_backward(
    grad: Tensor, x: Tensor, inverse: Tensor, scale: Tensor, scale_is_trained: bool
) -> tuple[Tensor, Tensor, Tensor | None]:
    """The forward result again, and the gradients of `x` and `scale`."""
    unit, scaled = x * inverse, grad * scale
    grad_scale = (grad * unit).flatten(0, -2).sum(0) if scale_is_trained else None
    along = (scaled * unit).sum(-1, keepdim=True)
    grad_x = scaled.addcmul_(unit, along, value=-1 / x.shape[-1]).mul_(inverse)
    return unit.mul_(scale).to(x.dtype), grad_x.to(x.dtype), grad_scale


def _halves(x: Tensor) -> tuple[Tensor, ...]:
    return x.split_with_sizes(2 * [x.shape[-1] // 2], -1)  # `chunk` goes through more operators


@fused
def gate(joined: Tensor, gelu: bool) -> Tensor:
    """`joined` holds the gates, then the values."""
    gates, values = _halves(joined)
    return (F.gelu(gates, approximate="tanh") if gelu else F.silu(gates)).mul_(values)


def _gate_backward(grad: Tensor, joined: Tensor, gelu: bool) -> tuple[Tensor, Tensor]:
    """The forward result again, and the gradient of `joined`."""
    gates, values = _halves(joined)
    if gelu:
        opened = F.gelu(gates, approximate="tanh")
        grad_gates = torch.ops.aten.gelu_backward(grad, gates, approximate="tanh")
    else:
        opened = F.silu(gates)
        grad_gates = torch.ops.aten.silu_backward(grad, gates)
    grad_joined = torch.cat([grad_gates.mul_(values), grad * opened], 1)
    return opened.mul_(values), grad_joined


# With this setting, one GPU kernel stores each half of the `cat` in its place. Without it, a second
# kernel computes both halves for every element, and picks one.
gate_backward = fused(_gate_backward, realize_opcount_threshold=2)


def _rotated(x: Tensor, cos: Tensor, sin: Tensor, sign: int) -> Tensor:
    """Rotary positions on (tokens, heads, size). The gradient is the turn back, with sign -1.

    `cos` and `sin` are (tokens, 1, turned elements), with the sine negated for the first half.
    """
    turned = cos.shape[-1]
    if turned < x.shape[-1]:
        return torch.cat([_rotated(x[..., :turned], cos, sin, sign), x[..., turned:]], -1)
    # Compiled, a flip is a mere index. Otherwise `cat` is faster.
    if torch.compiler.is_compiling():
        swapped = x.unflatten(-1, (2, -1)).flip(-2).flatten(-2)
    else:
        swapped = torch.cat(_halves(x)[::-1], -1)
    return (x * cos).addcmul_(swapped, sin, value=sign)


rotate = fused(_rotated)


@fused
def rotate_and_split(
    joined: Tensor, cos: Tensor, sin: Tensor, queries: int, keys: int
) -> tuple[Tensor, Tensor, Tensor]:
    """The values are copied, so that `joined` need not be kept."""
    heads = joined.view(joined.shape[0], queries + 2 * keys, -1)
    turned, value = heads.split_with_sizes([queries + keys, keys], 1)
    query, key = _rotated(turned, cos, sin, 1).split_with_sizes([queries, keys], 1)
    return query, key, value.contiguous()


@fused
def rotate_back_and_join(
    query: Tensor, key: Tensor, value: Tensor, cos: Tensor, sin: Tensor
) -> Tensor:
    return torch.cat([_rotated(torch.cat([query, key], 1), cos, sin, -1), value], 1).flatten(1)


@fused
def sum_by_slot(rows: Tensor, slots: Tensor, used: Tensor, like: Tensor) -> Tensor:
    """Add each of the first `used` rows to its slot of a tensor shaped as `like`, in fp32."""
    counts = torch.arange(len(rows), device=rows.device) < used
    wide = torch.where(counts[:, None, None], rows.float(), 0.0)
    totals = torch.zeros_like(like, dtype=torch.float32)
    return totals.index_add_(0, slots.squeeze(1), wide).to(like.dtype)


def final_logits(logits: Tensor, scale: float, cap: float | None) -> Tensor:
    """What the head's product becomes before the softmax, in fp32."""
    wide = logits.float() if scale == 1 else logits.float() * scale
    return torch.tanh(wide / cap) * cap if cap else wide


@fused
def cross_entropy(
    logits: Tensor, labels: Tensor, scale: float, cap: float | None, with_gradient: bool
) -> tuple[Tensor, Any]:
    """The loss of each row, and its gradient. `labels` is a column."""
    scores = final_logits(logits, scale, cap)
    logs = F.log_softmax(scores, dim=-1)
    losses = -logs.gather(1, labels)
    if not with_gradient:
        return losses, None
    if torch.compiler.is_compiling():  # a comparison fuses into the kernel, and a scatter does not
        grad = logs.exp() - (torch.arange(logs.shape[1], device=logs.device) == labels).float()
    else:
        grad = logs.exp_().scatter_(1, labels, torch.expm1(-losses))
    if cap:
        grad *= 1 - (scores / cap).square()
    return losses, (grad if scale == 1 else grad * scale).to(logits.dtype)
