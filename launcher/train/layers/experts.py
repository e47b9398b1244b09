"""A mixture's experts as grouped products, with PEFT's adapters as low-rank products beside them.

Each token is copied to one row for each expert that it visits, and the rows are sorted by expert.
The adapters of all experts together are no wider than a few hundred, so they take one dense
product, and a mask keeps the columns of each row's own expert.
"""

from collections.abc import Callable, Iterator
from functools import cached_property, partial
from itertools import accumulate, pairwise
from typing import Any

import torch
import torch.nn.functional as F
from peft.tuners.lora import ParamWrapper
from torch import Tensor
from torch.utils.checkpoint import checkpoint
from transformers.integrations.moe import ExpertsInterface

from launcher.model.quantized import PackedExperts
from launcher.model.skeleton import expert_matrices, is_experts
from launcher.train.layers import kernels

NAME = "launch_grouped"
ROW_MULTIPLE = 8  # oneDNN compiles a kernel for each number of rows that it meets


def use_grouped_experts(model: Any) -> None:
    """Call it after PEFT has added any adapters. Parameters keep their names."""
    ExpertsInterface.register(NAME, grouped_experts)
    for module in model.modules():
        if is_experts(module):
            module.config._experts_implementation = NAME  # also in a wrapper's text config
            for name in expert_matrices(module):
                if packed := getattr(getattr(module, name), "packed", None):
                    delattr(module, name)
                    setattr(module, name, packed)
        elif isinstance(module, ParamWrapper) and is_experts(experts := module.get_base_layer()):
            # PEFT's own forward adds the adapter into a copy of every expert's weights.
            vars(experts).setdefault("adapters", {})[module.parameter_name] = module
            module.forward = experts.__call__


def grouped_experts(
    experts: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor
) -> Tensor:
    x, (name_in, name_out) = hidden_states, expert_matrices(experts)
    matrix_in, matrix_out = getattr(experts, name_in), getattr(experts, name_out)
    count = sum(matrix_in.counts) if isinstance(matrix_in, PackedExperts) else len(matrix_in)
    routing = Routing(top_k_index, count, x.dtype)
    spread = partial(_Adjoints.apply, routing.spread, routing.collect)
    collect = partial(_Adjoints.apply, routing.collect, routing.spread)
    weights = top_k_weights.flatten().index_select(0, routing.order).to(x.dtype).unsqueeze(1)
    activation = experts._apply_gate if experts.has_gate else experts.act_fn  # the interface's

    inner = _Grouped.apply(routing, experts.is_transposed, x, matrix_in, True)
    if adapter := _adapter(experts, name_in, x.dtype):
        down, up, dropout = adapter
        low = routing.own_columns(spread(_Linear.apply(None, dropout(x), down)))
        inner = _Linear.apply(inner, low, up)
    if experts.has_bias:
        inner = _Linear.apply(inner, routing.one_hot, getattr(experts, f"{name_in}_bias").t())

    # What follows is linear, so the router's weights go on here, where the rows are narrowest.
    has_norm = getattr(experts, "has_post_expert_norm", False)
    scales = torch.ones_like(weights) if has_norm else weights
    active = checkpoint(
        _activated, activation, inner, scales, use_reentrant=False, preserve_rng_state=False
    )
    rows = _Grouped.apply(routing, experts.is_transposed, active, matrix_out, False)
    additions = []
    if adapter := _adapter(experts, name_out, x.dtype):
        down, up, dropout = adapter
        additions.append((routing.own_columns(_Linear.apply(None, dropout(active), down)), up))
    if experts.has_bias:
        additions.append((routing.one_hot * scales, experts.down_proj_bias.t()))
    if has_norm:
        for low, up in additions:
            rows = _Linear.apply(rows, low, up)
        normed = experts._apply_post_expert_norm(rows, routing.experts)
        return collect(normed * weights).to(x.dtype)
    output = collect(rows)
    for low, up in additions:
        output = _Linear.apply(output, collect(low), up)
    return output


def _activated(activation: Callable[[Tensor], Tensor], inner: Tensor, scales: Tensor) -> Tensor:
    return activation(inner) * scales


def _adapter(experts: Any, name: str, dtype: torch.dtype) -> tuple[Tensor, Tensor, Any] | None:
    """A as (experts * rank, inputs), B as (outputs, experts * rank) with its scale, and dropout."""
    wrapper = vars(experts).get("adapters", {}).get(name)
    if wrapper is None or wrapper.disable_adapters or wrapper.merged:
        return None
    down, up = wrapper.lora_A["default"].weight, wrapper.lora_B["default"].weight
    up = up.unflatten(1, (-1, wrapper.num_experts)).mT.flatten(1)  # PEFT has the rank outermost
    return (
        down.to(dtype),
        up.to(dtype) * wrapper.scaling["default"],
        wrapper.lora_dropout["default"],
    )


class Routing:
    """The order of the rows. Sums over a token's rows use no atomics, so runs repeat exactly."""

    def __init__(self, top_k_index: Tensor, count: int, dtype: torch.dtype) -> None:
        self.experts, self.order = top_k_index.flatten().sort(stable=True)
        self.tokens = self.order // top_k_index.shape[1]
        self.rows_of_tokens = self.order.argsort().view(top_k_index.shape)
        self.numbers = torch.arange(count, device=self.order.device, dtype=self.experts.dtype)
        self.ends = torch.searchsorted(self.experts, self.numbers, right=True, out_int32=True)
        self.dtype = dtype

    @cached_property
    def bounds(self) -> list[int]:
        """Where each expert's rows begin, and the last one's end. On a GPU this waits for it."""
        return [0, *self.ends.tolist()]

    @cached_property
    def one_hot(self) -> Tensor:
        return (self.experts.unsqueeze(1) == self.numbers).to(self.dtype)

    def own_columns(self, low: Tensor) -> Tensor:
        return (low.unflatten(1, (len(self.numbers), -1)) * self.one_hot.unsqueeze(2)).flatten(1)

    def spread(self, tokens: Tensor) -> Tensor:
        return tokens.index_select(0, self.tokens)

    def collect(self, rows: Tensor) -> Tensor:
        return F.embedding_bag(self.rows_of_tokens, rows.detach(), mode="sum")


class _Adjoints(torch.autograd.Function):
    """A linear map and its transpose, as `spread` and `collect` are for each other."""

    @staticmethod
    def forward(ctx: Any, forward: Callable, backward: Callable, x: Tensor) -> Tensor:
        ctx.transpose = backward
        return forward(x)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        return None, None, ctx.transpose(grad)


class _Linear(torch.autograd.Function):
    """`total + rows @ weight.T`, in place where there is a total."""

    @staticmethod
    def forward(ctx: Any, total: Tensor | None, rows: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(rows, weight)
        if total is not None:
            ctx.mark_dirty(total)
        return kernels.add_product(total, rows, weight.t())

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        rows, weight = ctx.saved_tensors
        for_total, for_rows, for_weight = ctx.needs_input_grad
        return (
            grad if for_total else None,
            kernels.add_product(None, grad, weight) if for_rows else None,
            kernels.add_product(None, grad.t(), rows) if for_weight else None,
        )


class _Grouped(torch.autograd.Function):
    """Each row times its expert's matrix. With `spreads`, the input has one row a token."""

    @staticmethod
    def forward(
        ctx: Any, routing: Routing, transposed: bool, x: Tensor, stack: Any, spreads: bool
    ) -> Tensor:
        is_packed = isinstance(stack, PackedExperts)
        ctx.routing, ctx.transposed, ctx.spreads = routing, transposed, spreads
        ctx.packed = stack if is_packed else None
        ctx.save_for_backward(x if ctx.needs_input_grad[3] else None, None if is_packed else stack)
        return _multiply(routing, routing.spread(x) if spreads else x, stack, not transposed)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        (x, stack), routing, grad = ctx.saved_tensors, ctx.routing, grad.contiguous()
        grad_x = grad_stack = None
        if ctx.needs_input_grad[2]:
            grad_x = _multiply(routing, grad, ctx.packed or stack, ctx.transposed)
            grad_x = routing.collect(grad_x) if ctx.spreads else grad_x
        if ctx.needs_input_grad[3]:
            rows = routing.spread(x) if ctx.spreads else x
            grad_stack = _outer(routing, *((rows, grad) if ctx.transposed else (grad, rows)))
        return None, None, grad_x, grad_stack, None


def has_grouped_kernel(rows: Tensor, *widths: int) -> bool:
    """torch's needs an Ampere card, and rows that are a multiple of 16 bytes long."""
    is_aligned = not any(width * rows.itemsize % 16 for width in widths)
    return is_aligned and rows.is_cuda and torch.cuda.get_device_capability(rows.device) >= (8, 0)


def _multiply(routing: Routing, rows: Tensor, stack: Any, transpose: bool) -> Tensor:
    products: list[Tensor] = []
    for first, part in _parts(routing, stack, rows.dtype):
        matrices, last = part.mT if transpose else part, first + len(part)
        if not has_grouped_kernel(rows, *part.shape[1:]):
            products += _each_expert(rows, matrices, routing.bounds[first : last + 1])
        elif len(part) == len(routing.numbers):
            return F.grouped_mm(rows, matrices, offs=routing.ends)
        else:
            start, end = routing.bounds[first], routing.bounds[last]
            ends = routing.ends[first:last] - start
            products.append(F.grouped_mm(rows[start:end], matrices, offs=ends))
        del part, matrices  # before the next is dequantized
    return torch.cat(products)  # even one: a view could not be added to in place


def _parts(routing: Routing, stack: Any, dtype: torch.dtype) -> Iterator[tuple[int, Tensor]]:
    """Runs of experts that have any rows: the number of the first, and their matrices."""
    if not isinstance(stack, PackedExperts):
        yield 0, stack
        return
    runs = pairwise(accumulate(stack.counts, initial=0))
    for (first, last), dequantize in zip(runs, stack.parts, strict=True):
        if len(stack.parts) == 1 or routing.bounds[first] < routing.bounds[last]:
            yield first, dequantize(dtype)


def _each_expert(rows: Tensor, matrices: Tensor, bounds: list[int]) -> Iterator[Tensor]:
    for matrix, (start, end) in zip(matrices.mT, pairwise(bounds), strict=True):
        if start < end:  # the surplus rows are the next expert's, and their results are dropped
            padded = rows[start : end + (start - end) % ROW_MULTIPLE]
            yield kernels.linear(padded, matrix)[: end - start]


def _outer(routing: Routing, left: Tensor, right: Tensor) -> Tensor:
    """`left.T @ right` over each expert's rows."""
    if has_grouped_kernel(left, left.shape[1], right.shape[1]):
        return F.grouped_mm(left.t(), right, offs=routing.ends)
    stack = left.new_empty(len(routing.numbers), left.shape[1], right.shape[1])
    for matrix, (start, end) in zip(stack, pairwise(routing.bounds), strict=True):
        matrix.copy_(kernels.product(left[start:end].t(), right[start:end]))
    return stack
