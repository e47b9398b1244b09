"""A model and its loss on a micro-batch, by the path that the plan chose."""

from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from itertools import chain, repeat
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers import AttentionInterface

from launcher.model.skeleton import decoder_of, layers_of
from launcher.model.traits import logit_rule
from launcher.plan.batching import Group
from launcher.plan.job import Choices
from launcher.train.adapters import AdapterBank
from launcher.train.layers import attention
from launcher.train.layers.forwards import (
    Forwards,
    block_forwards,
    joined_adapters,
    linear_forwards,
    mixer_forwards,
)
from launcher.train.layers.graphs import Graphs
from launcher.train.layers.head import head_loss
from launcher.train.layers.packing import Current, Layout, MicroBatch, micro_batch


class Objective(nn.Module):
    """What the engine trains. Called, it gives the loss summed over a micro-batch's targets."""

    def __init__(self, model: Any, dtype: torch.dtype, choices: Choices) -> None:
        super().__init__()
        self.model = model  # wrapped by PEFT or not
        self.dtype, self.choices = dtype, choices
        self.bank = AdapterBank(model)
        self.adapters = self.bank.take() if self.bank.homes else None
        self.current = Current()
        self.graphs: Graphs | None = None
        self.config = self.language_model.config.get_text_config()
        self.stock_attention = self.config._attn_implementation
        self.logit_rule = logit_rule(self.config)
        self._mixers = mixer_forwards(self.language_model, self.current)
        self._forwards: dict[str, Forwards] = {"general": {}}
        self._replaced: list[nn.Module] = []

    @property
    def language_model(self) -> Any:
        return self.model.get_base_model() if hasattr(self.model, "peft_config") else self.model

    def follow(self, choices: Choices) -> None:
        """Set up the attention and the modules' forwards. The weights keep their names."""
        self.choices, self.graphs = choices, None
        packs = choices.path != "general"
        # The setter of this private name is what `set_attn_implementation` ends in. That method
        # passes over models that it cannot inspect, and visits a wrapper's absent towers.
        self.config._attn_implementation = attention.NAME if packs else self.stock_attention
        for module in self._replaced:
            del module.forward
        if choices.path not in self._forwards:
            self._forwards = {"general": {}}  # first, since another path's may hold weights
            self._forwards[choices.path] = self._forwards_for(choices)
        forwards = dict(self._forwards[choices.path])
        # The first layers, so that the others have freed their activations by then.
        for layer in layers_of(self.language_model)[: choices.recomputed_layers]:
            forward = forwards.get(layer, layer.forward)
            forwards[layer] = partial(_recomputed, forward, choices.offload_activations)
        for module, forward in forwards.items():
            module.forward = forward
        self._replaced = list(forwards)
        self.bank.lend_to(joined_adapters(forwards))

    def _forwards_for(self, choices: Choices) -> Forwards:
        model = self.language_model
        blocks = block_forwards(model, self.current) if choices.path == "fused" else {}
        if choices.zero == 3:  # it gathers a weight when the weight's own module is called
            return self._mixers
        return self._mixers | linear_forwards(model, self.dtype, blocks) | blocks

    def micro_batch(self, group: Group, device: torch.device) -> MicroBatch:
        batch = micro_batch(group, self.choices.limits, device)
        return self.graphs.fitted(batch) if self.graphs else batch

    def forward(self, batch: MicroBatch) -> Tensor:
        model = self.language_model
        if batch.layout is None:
            self.enter(None, self.adapters)
            logits = model(input_ids=batch.ids, use_cache=False).logits.flatten(0, 1)
            return F.cross_entropy(logits[batch.predictors].float(), batch.labels, reduction="sum")
        if self.graphs and self.adapters is not None and batch.layout.capacity:
            embedded = model.get_input_embeddings()(batch.ids).squeeze(0)
            hidden = self.graphs.replay(batch, self.adapters, embedded)
        else:
            hidden = self._hidden_states(batch, self.adapters)
        predictors = hidden.index_select(0, batch.predictors)
        head, chunk = model.get_output_embeddings(), self.choices.head_chunk
        return head_loss(head, self.logit_rule, predictors, batch.labels, chunk)

    def decode(self, batch: MicroBatch, adapters: Tensor, embedded: Tensor) -> Tensor:
        """What a CUDA graph holds. The embedding is left out: with trained tokens it waits."""
        embedding = self.language_model.get_input_embeddings()
        embedding.forward = lambda _: embedded.unsqueeze(0)
        try:
            return self._hidden_states(batch, adapters)
        finally:
            del embedding.forward

    def enter(self, layout: Layout | None, adapters: Tensor | None) -> None:
        """Give the layers what they need for a micro-batch."""
        if adapters is not None:
            self.bank.lend(adapters.to(self.dtype))
        if layout:
            self.current.layout = layout

    def _hidden_states(self, batch: MicroBatch, adapters: Tensor | None) -> Tensor:
        """The decoder's output for a packed batch, as (tokens, width)."""
        self.enter(batch.layout, adapters)
        AttentionInterface.register(
            attention.NAME, partial(attention.packed_attention, self.current)
        )
        decoder = decoder_of(self.language_model)
        output = decoder(input_ids=batch.ids, position_ids=batch.positions, use_cache=False)
        return output[0].squeeze(0)


def _recomputed(forward: Callable[..., Any], offload: bool, *inputs: Any, **options: Any) -> Any:
    if not torch.is_grad_enabled():
        return forward(*inputs, **options)
    with torch.autograd.graph.save_on_cpu(pin_memory=True) if offload else nullcontext():
        # Without dropout on a GPU the saved random state is unused, but a graph cannot save it.
        keeps_random = not (torch.cuda.is_available() and torch.cuda.is_current_stream_capturing())
        calls = chain([forward], repeat(getattr(forward, "recompute", forward)))

        def call(*inputs: Any) -> Any:
            return next(calls)(*inputs, **options)

        return checkpoint(call, *inputs, use_reentrant=False, preserve_rng_state=keeps_random)
