"""The delta rule's recurrence as one Triton kernel each way. Only a GPU imports this module.

A program follows one tree of chunks, for one head and a few columns of its state. In a chunk,

    written = solved_values - solved_keys @ state
    state = whole * state + faded_keys.T @ written
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from launcher.train.layers.chunks import CHUNK, DepthFirst
from launcher.train.layers.compiler import fused
from launcher.train.layers.packing import DoesNotPack

COLUMNS = 32  # of the state, in one program
SMALLEST_BLOCK = 16  # that `tl.dot` takes


@triton.jit
def _tile(
    rows: tl.constexpr,
    columns: tl.constexpr,
    first: tl.tensor,
    height: tl.constexpr,
    width: tl.constexpr,
) -> Any:
    """Offsets and a mask for a block of a (rows, columns) matrix, from column `first`."""
    row, column = tl.arange(0, height)[:, None], first + tl.arange(0, width)[None, :]
    return row * columns + column, (row < rows) & (column < columns)


@triton.jit
def _tiles(
    length: tl.constexpr,
    keys: tl.constexpr,
    values: tl.constexpr,
    key_block: tl.constexpr,
    value_block: tl.constexpr,
) -> Any:
    """This program's blocks of a chunk's keys, values and state."""
    first = tl.program_id(2) * value_block
    at_key, is_key = _tile(length, keys, 0, length, key_block)
    at_value, is_value = _tile(length, values, first, length, value_block)
    at_state, is_state = _tile(keys, values, first, key_block, value_block)
    return at_key, is_key, at_value, is_value, at_state, is_state


@triton.jit
def _forward(
    siblings: tl.tensor,
    stops: tl.tensor,
    solved_keys: tl.tensor,
    faded_keys: tl.tensor,
    whole: tl.tensor,
    solved_values: tl.tensor,
    written: tl.tensor,
    states: tl.tensor,
    length: tl.constexpr,
    keys: tl.constexpr,
    values: tl.constexpr,
    key_block: tl.constexpr,
    value_block: tl.constexpr,
) -> None:
    head, heads = tl.program_id(1), tl.num_programs(1)
    at_key, is_key, at_value, is_value, at_state, is_state = _tiles(
        length, keys, values, key_block, value_block
    )
    state = tl.zeros((key_block, value_block), tl.float32)
    for chunk in range(tl.program_id(0).to(tl.int64), tl.load(stops + tl.program_id(0))):
        own, sibling = chunk * heads + head, tl.load(siblings + chunk)
        if sibling >= 0:
            tl.debug_barrier()  # other threads of this program stored it
            start = states + (sibling * heads + head) * keys * values
            state = tl.load(start + at_state, is_state, 0.0).to(tl.float32)
        narrow = state.to(states.dtype.element_ty)
        tl.store(states + own * keys * values + at_state, narrow, is_state)
        key_at, value_at = own * length * keys + at_key, own * length * values + at_value
        known = tl.dot(tl.load(solved_keys + key_at, is_key, 0.0), narrow)
        new = (tl.load(solved_values + value_at, is_value, 0.0) - known).to(narrow.dtype)
        tl.store(written + value_at, new, is_value)
        added = tl.dot(tl.trans(tl.load(faded_keys + key_at, is_key, 0.0)), new)
        state = state * tl.load(whole + own) + added


@triton.jit
def _backward(
    siblings: tl.tensor,
    stops: tl.tensor,
    solved_keys: tl.tensor,
    faded_keys: tl.tensor,
    whole: tl.tensor,
    grad_written: tl.tensor,
    grad_states: tl.tensor,
    length: tl.constexpr,
    keys: tl.constexpr,
    values: tl.constexpr,
    key_block: tl.constexpr,
    value_block: tl.constexpr,
) -> None:
    """It completes `grad_written`, and leaves in `grad_states` that of each chunk's last state."""
    head, heads = tl.program_id(1), tl.num_programs(1)
    at_key, is_key, at_value, is_value, at_state, is_state = _tiles(
        length, keys, values, key_block, value_block
    )
    grad, stop = tl.zeros((key_block, value_block), tl.float32), tl.load(stops + tl.program_id(0))
    for count in range(stop - tl.program_id(0)):
        chunk = stop - 1 - count
        own, sibling = chunk * heads + head, tl.load(siblings + chunk)
        key_at, value_at = own * length * keys + at_key, own * length * values + at_value
        direct = tl.load(grad_states + own * keys * values + at_state, is_state, 0.0)
        narrow = grad.to(direct.dtype)
        later = tl.dot(tl.load(faded_keys + key_at, is_key, 0.0), narrow)
        grad_new = (tl.load(grad_written + value_at, is_value, 0.0) + later).to(direct.dtype)
        known = tl.dot(tl.trans(tl.load(solved_keys + key_at, is_key, 0.0)), grad_new)
        grad = grad * tl.load(whole + own) + direct - known
        tl.debug_barrier()  # every thread has read what is now overwritten
        tl.store(grad_written + value_at, grad_new, is_value)
        tl.store(grad_states + own * keys * values + at_state, narrow, is_state)
        if sibling >= 0:
            start = grad_states + (sibling * heads + head) * keys * values
            total = grad + tl.load(start + at_state, is_state, 0.0)
            tl.debug_barrier()
            tl.store(start + at_state, total.to(direct.dtype), is_state)
            tl.debug_barrier()
            grad = tl.zeros((key_block, value_block), tl.float32)


def _start(kernel: Any, chunks: DepthFirst, *tensors: Tensor) -> None:
    """The last of `tensors` is shaped as the states."""
    count, heads, keys, values = tensors[-1].shape
    blocks = max(SMALLEST_BLOCK, triton.next_power_of_2(keys)), COLUMNS
    grid = count, heads, triton.cdiv(values, COLUMNS)
    arguments = chunks.siblings, chunks.stops, *tensors, CHUNK, keys, values, *blocks
    try:
        kernel[grid](*arguments, num_stages=1)  # a second stage would load states too early
    except triton.TritonError as error:
        raise DoesNotPack("the kernel for its linear attention does not compile here") from error


class _Recurrence(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, chunks: DepthFirst, *inputs: Tensor) -> tuple[Tensor, Tensor]:
        *factors, values = (x.contiguous() for x in inputs)
        shape = *values.shape[:2], factors[0].shape[3], values.shape[3]
        written, states = torch.empty_like(values), values.new_empty(shape)
        _start(_forward, chunks, *factors, values, written, states)
        ctx.chunks = chunks
        ctx.save_for_backward(*factors, written, states)
        return written, states

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> Any:
        *factors, written, states = ctx.saved_tensors
        # Both are new tensors from `_outputs`, so the kernel may change them.
        grad_written, grad_states = (x.contiguous() for x in grads)
        _start(_backward, ctx.chunks, *factors, grad_written, grad_states)
        return None, *_factor_gradients(grad_written, grad_states, written, states), grad_written


@fused
def _factor_gradients(
    grad_written: Tensor, grad_states: Tensor, written: Tensor, states: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    grad_whole = (grad_states.float() * states).sum((2, 3), keepdim=True)
    return -(grad_written @ states.mT), written @ grad_states.mT, grad_whole


@fused
def _factors(key: Tensor, value: Tensor, solved: Tensor, faded: Tensor, remaining: Tensor) -> Any:
    return solved @ (key * faded), key * remaining, solved @ value


@fused
def _outputs(
    query: Tensor, attention: Tensor, faded: Tensor, written: Tensor, states: Tensor
) -> Any:
    return attention @ written + (query * faded) @ states


def recurrence(chunks: DepthFirst, *tensors: Tensor) -> Tensor:
    """It takes and gives what the loop in `delta.py` does."""
    query, key, value, solved, attention, faded, remaining, whole = tensors
    solved_keys, faded_keys, solved_values = _factors(key, value, solved, faded, remaining)
    results = _Recurrence.apply(chunks, solved_keys, faded_keys, whole, solved_values)
    return _outputs(query, attention, faded, *results)
