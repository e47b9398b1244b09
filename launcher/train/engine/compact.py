"""Compact forms of the optimizer's state: master weights in two halves, and 8-bit moments."""

import torch
import torch.nn.functional as F
from torch import Tensor

from launcher.plan.memory import MOMENT_BLOCK
from launcher.train.layers.kernels import fused

# The kinds of state that a parameter has. They also name the tensors in a checkpoint.
MASTER, WEIGHTS, REMAINDER = "master", "weights", "remainder"
OUTLIERS = ("outlier_index", "outlier_value")  # master weights whose remainder exceeds 16 bits
MOMENTS = ("exp_avg", "exp_avg_sq")
MOMENTS_8BIT = ("exp_avg_code", "exp_avg_scale", "exp_avg_sq_code", "exp_avg_sq_scale")


def remainder_of(master: Tensor, weights: Tensor) -> Tensor:
    """How many fp32 steps the master weights lie from their 16-bit roundings.

    The clamp costs a bf16 weight one step in half of all ties, and otherwise only reaches fp16
    weights below 2e-5.
    """
    steps = master.view(torch.int32) - weights.float().view(torch.int32)
    return steps.clamp_(-(2**15), 2**15 - 1).to(torch.int16)


def master_of(weights: Tensor, remainder: Tensor) -> Tensor:
    wide = weights.to(torch.float32, copy=True)
    return wide.view(torch.int32).add_(remainder).view(torch.float32)


def in_blocks(values: Tensor) -> Tensor:
    """Padded with zeros to rows of one block each."""
    return F.pad(values.flatten(), (0, -values.numel() % MOMENT_BLOCK)).view(-1, MOMENT_BLOCK)


def rounding_offsets(update: int) -> Tensor:
    """What `encode_moments` adds before it rounds down, which makes the rounding stochastic.

    Rounding to nearest would lose the second moment's decay of 0.1% a step. The offsets follow
    from the update's number alone, so a resumed run draws the same, on any number of ranks.
    """
    generator = torch.Generator().manual_seed(update)
    return (torch.randint(256, (2, MOMENT_BLOCK), generator=generator) + 0.5) / 256


@fused
def encode_moments(
    first: Tensor, second: Tensor, first_offsets: Tensor, second_offsets: Tensor
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Each row as 8-bit codes and its largest magnitude, in the order of `MOMENTS_8BIT`.

    Adam divides the first moment by the root of the second. Both of those are coded by their
    square roots, which keeps values down to 1e-4 of the row's largest.
    """
    tiny = torch.finfo(torch.float32).tiny
    size = first.abs()
    first_scale, second_scale = size.amax(1, keepdim=True), second.amax(1, keepdim=True)
    first_code = size.div_(first_scale.clamp(min=tiny)).sqrt_().mul_(127).add_(first_offsets)
    second_code = (second / second_scale.clamp(min=tiny)).sqrt_().sqrt_().mul_(255)
    # A second moment of zero under a first that is not would make the update explode.
    second_code = second_code.add_(second_offsets).clamp_(min=1)
    return (
        first_code.copysign_(first).to(torch.int8),
        first_scale,
        second_code.to(torch.uint8),
        second_scale,
    )


@fused
def decode_moments(
    first_code: Tensor, first_scale: Tensor, second_code: Tensor, second_scale: Tensor
) -> tuple[Tensor, Tensor]:
    first = first_code.float()
    second = second_code.float().div_(255).square_().square_()
    return first.abs().mul_(first).div_(127**2).mul_(first_scale), second.mul_(second_scale)
