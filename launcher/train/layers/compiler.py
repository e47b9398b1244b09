"""Compiling the small functions between matrix products, so that each is one pass over memory."""

from collections.abc import Callable
from functools import cache, wraps
from typing import Any, cast

import torch
from torch import Tensor

from launcher.report.terminal import console

# One function serves norms of several widths, with and without a scale, and so on.
MOST_VARIANTS = 64
_enabled = False


def use_compiler(enabled: bool) -> None:
    """Without it, the functions run as written, so tests on a CPU cover the same logic."""
    global _enabled
    _enabled = enabled


def has_compiler() -> bool:
    return _enabled


def if_it_compiles(function: Callable[..., Any], *arguments: Any) -> Any:
    """The result, or None. Compiling needs a C++ compiler, and a card that Triton supports."""
    if not _enabled:
        return None
    try:
        return function(*arguments)
    except torch._dynamo.exc.TorchDynamoException as error:
        console.print(f"Kernels are not compiled: {str(error).splitlines()[0]}")
        use_compiler(False)
        return None


def fused[Function: Callable[..., Any]](function: Function, **gpu_options: Any) -> Function:
    """Compile once for any number of tokens, which is the first size of each matrix argument."""

    @cache
    def compiled(on_gpu: bool) -> Callable[..., Any]:
        torch._dynamo.config.recompile_limit = MOST_VARIANTS
        # It first meets the self-check's few tokens, and would shape its sums to suit those.
        options: dict[str, Any] = {"split_reductions": False, "cpp.dynamic_threads": True}
        options |= gpu_options if on_gpu else {}
        return torch.compile(function, fullgraph=True, dynamic=False, options=options)

    @wraps(function)
    def dispatch(*arguments: Any) -> Any:
        # The compiler would make a variant of its own for one token.
        if not _enabled or len(arguments[0]) < 2:
            return function(*arguments)
        inputs = list(arguments)
        for number, value in enumerate(arguments):
            if isinstance(value, Tensor):
                if not torch.is_grad_enabled():  # or wanting gradients would make a variant
                    inputs[number] = value = value.detach()
                if value.dim() > 1 and len(value) > 1:
                    torch._dynamo.maybe_mark_dynamic(value, 0)  # documented, though named private
        result = if_it_compiles(compiled(arguments[0].is_cuda), *inputs)
        return function(*arguments) if result is None else result

    return cast(Function, dispatch)
