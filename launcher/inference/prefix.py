"""Attention for a batch whose rows all continue one prefix, such as a system prompt.

The prefix's keys and values are computed once and held once. Copying them into each row's cache
would save the prefill too, but every decoding step would then read all of the copies.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import takewhile
from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface

from launcher.model.skeleton import decoder_of

NAME = "shared_prefix"


def common_prefix(rows: Sequence[list[int]]) -> list[int]:
    """Empty for fewer than two rows, which have nothing to share."""
    if len(rows) < 2:
        return []
    pairs = zip(min(rows), max(rows), strict=False)  # all other rows sort between these two
    return [first for first, _ in takewhile(lambda pair: pair[0] == pair[1], pairs)]


class SharedPrefix:
    """Knows no sliding window, so the rows must be shorter than any that the model has."""

    def __init__(self, model: Any, ids: list[int]) -> None:
        self.ids = ids
        self._decoder = decoder_of(model)
        self._stored: dict[torch.nn.Module, tuple[Tensor, Tensor]] = {}
        with self._attention(self._record):
            self._decoder(input_ids=torch.tensor([ids], device=model.device))

    @contextmanager
    def continued(self, padding: Tensor) -> Iterator[None]:
        """Within this, the model's input follows the prefix. `padding` is on each row's left."""
        self._padding = padding
        with self._attention(self._attend):
            yield

    @contextmanager
    def _attention(self, function: Any) -> Iterator[None]:
        AttentionInterface.register(NAME, function)
        self._decoder.set_attn_implementation(NAME)
        try:
            yield
        finally:
            self._decoder.set_attn_implementation("sdpa")
            AttentionInterface.register(NAME, None)  # else the registry keeps the model alive

    def _record(
        self, module: Any, query: Tensor, key: Tensor, value: Tensor, *_: Any, **options: Any
    ) -> tuple[Tensor, None]:
        extras = options.keys() - {"position_ids", "cache_position"}
        if unknown := [name for name in extras if isinstance(options[name], Tensor)]:
            raise NotImplementedError(f"this attention also takes {unknown[0]}")
        self._stored[module] = key[0].contiguous(), value[0].contiguous()
        output = torch.nn.functional.scaled_dot_product_attention(
            query, key, value, is_causal=True, scale=options.get("scaling"), enable_gqa=True
        )
        return output.transpose(1, 2).contiguous(), None

    def _attend(
        self, module: Any, query: Tensor, key: Tensor, value: Tensor, *_: Any, **options: Any
    ) -> tuple[Tensor, None]:
        shared_key, shared_value = self._stored[module]
        rows, heads, length, width = query.shape
        columns = torch.arange(key.shape[2], device=key.device)
        is_later = columns > columns[-length:, None]
        masked = is_later | (columns < self._padding.to(key.device)[:, None, None])
        # The query heads of one key head are laid end to end, so that no key is repeated.
        query = query * (options.get("scaling") or width**-0.5)
        query = query.reshape(rows, key.shape[1], -1, width)
        own = query @ key.mT
        own.unflatten(2, (-1, length)).masked_fill_(masked[:, None, None], -torch.inf)
        scores = torch.cat([torch.einsum("bhqd,hkd->bhqk", query, shared_key), own], -1)
        on_prefix, on_own = scores.softmax(-1).split([len(self.ids), key.shape[2]], -1)
        output = torch.einsum("bhqk,hkd->bhqd", on_prefix, shared_value) + on_own @ value
        return output.reshape(rows, heads, length, -1).transpose(1, 2).contiguous(), None
