"""Batches in which padding and a shared prefix change no row's logits."""

import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import cached_property
from typing import Any

import torch

from launcher.inference.loading import free_memory
from launcher.inference.prefix import SharedPrefix, common_prefix

MOST_ROWS = 128
MOST_TOKENS = 4096  # in one forward pass, padding included
MOST_SCORES = 2**26  # attention scores that a batch behind a shared prefix may hold
SHORTEST_PREFIX = 8
ATTENTION_LAYERS = {"full_attention", "sliding_attention"}
# The self-check's rows. Any token ids will do.
PROBE_PREFIX = list(range(5, 21))
PROBES = [[*PROBE_PREFIX, *range(30, 37)], [*PROBE_PREFIX, 40, 41]]

Ids = list[int]


class Batcher:
    def __init__(self, model: Any) -> None:
        self._model = model
        self._config = config = model.config.get_text_config()
        self._prefix: SharedPrefix | None = None
        self._window = getattr(config, "sliding_window", None) or sys.maxsize
        rope = getattr(config, "rope_parameters", None) or {}
        # Past this length, LongRoPE changes its frequencies for the whole batch.
        is_long_rope = rope.get("rope_type") == "longrope"
        self._alone_past = rope["original_max_position_embeddings"] if is_long_rope else sys.maxsize

    def share(self, starts: Sequence[Ids]) -> None:
        """Compute the common prefix of `starts` once. Later rows must begin with it."""
        common = common_prefix(starts)
        if not SHORTEST_PREFIX <= len(common) < self._window or not self._can_share:
            self._prefix = None
        elif self._prefix is None or self._prefix.ids != common:
            self._prefix = SharedPrefix(self._model, common)

    def batches(
        self, rows: Sequence[Ids], new_tokens: int = 0, most_tokens: int = MOST_TOKENS
    ) -> list[list[int]]:
        """Indices of rows of similar length, each of which may grow by `new_tokens`."""
        hidden = self._model.get_input_embeddings().weight.shape[-1]
        per_token = 2 * hidden * getattr(self._config, "num_hidden_layers", 32)  # keys and values
        cache_tokens = free_memory(self._model.device) // (
            2 * per_token * self._model.dtype.itemsize
        )
        batches: list[list[int]] = []
        for index in sorted(range(len(rows)), key=lambda index: len(rows[index])):
            length, count = len(rows[index]), len(batches[-1]) + 1 if batches else 0
            own = length - self.shared(count, length, new_tokens)
            if (
                0 < count <= MOST_ROWS
                and count * own <= most_tokens
                and count * (own + new_tokens) <= cache_tokens
                and length + new_tokens <= self._alone_past
                and (not new_tokens or length == len(rows[batches[-1][0]]) or self._can_pad)
            ):
                batches[-1].append(index)
            else:
                batches.append([index])
        return batches

    def shared(self, count: int, longest: int, new_tokens: int) -> int:
        """How many tokens of each row in such a batch are not computed again."""
        if self._prefix is None or longest + new_tokens > min(self._window, self._alone_past):
            return 0
        own = longest - len(self._prefix.ids)
        scores = self._config.num_attention_heads * count * own * longest
        return len(self._prefix.ids) if scores <= MOST_SCORES else 0

    @contextmanager
    def inputs(self, rows: Sequence[Ids], new_tokens: int = 0) -> Iterator[dict[str, torch.Tensor]]:
        """The model's arguments, valid within this block. Rows that will grow are padded left."""
        longest = max(map(len, rows))
        skipped = self.shared(len(rows), longest, new_tokens)
        gaps = [longest - len(row) for row in rows]
        left = gaps if new_tokens else [0] * len(rows)
        padded = [
            row[-1:] * before + row[skipped:] + row[-1:] * (gap - before)
            for row, gap, before in zip(rows, gaps, left, strict=True)
        ]
        padding = torch.tensor(left, device=self._model.device)
        positions = torch.arange(longest - skipped, device=padding.device) - padding[:, None]
        inputs = {
            "input_ids": torch.tensor(padded, device=padding.device),
            "attention_mask": (positions >= 0).long(),
        }
        if skipped:
            inputs["position_ids"] = positions.clamp(min=0) + skipped
        with self._prefix.continued(padding) if self._prefix and skipped else nullcontext():
            yield inputs

    @cached_property
    def _can_pad(self) -> bool:
        """Some recurrent models ignore the attention mask."""
        return self._agrees(None)

    @cached_property
    def _can_share(self) -> bool:
        model, layers = self._model, set(getattr(self._config, "layer_types", None) or ())
        if (
            not model.is_backend_compatible()
            or self._config._attn_implementation != "sdpa"  # no public name has this
            or not layers <= ATTENTION_LAYERS
            or self._window <= len(PROBES[0]) + 2
        ):
            return False
        try:
            return self._agrees(SharedPrefix(model, PROBE_PREFIX))
        except (AttributeError, LookupError, RuntimeError, TypeError, ValueError):
            return False  # the model's attention does something of its own

    def _agrees(self, prefix: SharedPrefix | None) -> bool:
        """Whether a small batch gives the logits that its rows give one at a time."""
        kept, self._prefix = self._prefix, None
        try:
            alone = torch.cat([self._two_steps([row]) for row in PROBES])
            self._prefix = prefix
            error = (self._two_steps(PROBES) - alone).norm() / (alone - alone.mean()).norm()
        finally:
            self._prefix = kept
        return bool(error < (1e-4 if self._model.dtype == torch.float32 else 0.05))

    def _two_steps(self, rows: list[Ids]) -> torch.Tensor:
        with self.inputs(rows, 2) as inputs:
            output = self._model.generate(
                **inputs,
                max_new_tokens=2,
                prefix_allowed_tokens_fn=lambda *_: PROBE_PREFIX[:1],
                return_dict_in_generate=True,
                output_logits=True,
            )
        return torch.stack(output.logits, 1)
