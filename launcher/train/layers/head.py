"""The output head and its loss, on target positions only, a chunk of logits at a time."""

from typing import Any

import torch
from peft.utils.other import TrainableTokensWrapper
from torch import Tensor, nn

from launcher.model.traits import LogitRule
from launcher.train.layers import kernels
from launcher.train.layers.packing import DoesNotPack

# Sums over many tokens are taken this much smaller, exactly, so that they cannot overflow fp16.
HEADROOM = 64


def head_tensors(head: Any) -> tuple[Tensor, Tensor | None, Tensor | None, list[int]]:
    """The weight, the bias and, under LoRA, the trained rows and their ids."""
    rows, ids = None, []
    if isinstance(head, TrainableTokensWrapper):
        adapter = head.token_adapter
        rows, ids = adapter.trainable_tokens_delta["default"], adapter.token_indices["default"]
        head = adapter.get_base_layer()
    if type(head) is not nn.Linear:
        raise DoesNotPack("its head is not a plain linear layer")
    return head.weight, head.bias, rows, ids


def head_loss(
    head: nn.Module, rule: LogitRule, hidden: Tensor, labels: Tensor, chunk: int
) -> Tensor:
    """The cross-entropy summed over all rows of `hidden`."""
    weight, bias, rows, ids = head_tensors(head)
    row_ids = None
    if rows is not None:
        rows, row_ids = rows.to(weight.dtype), torch.tensor(ids).to(rows.device, non_blocking=True)
    training = torch.is_grad_enabled()
    return _HeadLoss.apply(hidden, weight, bias, rows, row_ids, labels, rule, chunk, training)


class _HeadLoss(torch.autograd.Function):
    """Takes each chunk's gradients while its logits exist, so that none are kept or made twice."""

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        rows: Tensor | None,
        row_ids: Tensor | None,
        labels: Tensor,
        rule: LogitRule,
        chunk: int,
        training: bool,
    ) -> Tensor:
        grad_hidden = torch.empty_like(hidden)
        grad_weight, grad_bias, grad_rows = (
            torch.zeros_like(x) if x is not None and training and wanted else None
            for x, wanted in zip((weight, bias, rows), ctx.needs_input_grad[1:4], strict=True)
        )
        total = hidden.new_zeros((), dtype=torch.float32)
        parts = (x.split(chunk) if len(labels) else () for x in (hidden, labels, grad_hidden))
        for x, part_labels, grad_x in zip(*parts, strict=True):
            logits = kernels.linear(x, weight, bias)
            if rows is not None:
                logits[:, row_ids] = x @ rows.t() + (0 if bias is None else bias[row_ids])
            losses, grad = kernels.cross_entropy(logits, part_labels[:, None], *rule, training)
            del logits
            total += losses.sum()
            if not training:
                continue
            grad_x.copy_(kernels.product(grad, weight))
            if grad_weight is not None:
                kernels.add_product(grad_weight, grad.t(), x / HEADROOM)
            if grad_bias is not None:
                grad_bias += grad.sum(0) / HEADROOM
            if rows is not None and grad_rows is not None:
                grad_x.addmm_(grad[:, row_ids], rows - weight[row_ids])
                grad_rows.addmm_(grad[:, row_ids].t(), x / HEADROOM)
            del grad
        ctx.grads = grad_hidden, grad_weight, grad_bias, grad_rows
        return total

    @staticmethod
    def backward(ctx: Any, scale: Tensor) -> Any:
        grad_hidden, *sums = ctx.grads
        del ctx.grads
        sums = [x if x is None else x.mul_(scale).mul_(HEADROOM) for x in sums]
        return grad_hidden.mul_(scale), *sums, None, None, None, None, None
