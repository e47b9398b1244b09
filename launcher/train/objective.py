"""A model and its loss on a micro-batch, by the path that the plan chose."""

from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers import AttentionInterface

from launcher.plan.job import Choices
from launcher.train.adapters import AdapterBank
from launcher.train.layers import attention
from launcher.train.layers.fused import fused_layer
from launcher.train.layers.head import head_loss
from launcher.train.layers.packing import MicroBatch


class Objective(nn.Module):
    """What the engine trains. Called, it gives the loss summed over a micro-batch's targets."""

    def __init__(self, model: Any, dtype: torch.dtype, choices: Choices) -> None:
        super().__init__()
        self.model = model  # wrapped by PEFT or not
        self.dtype = dtype
        self.bank = AdapterBank(model)
        self.adapters = self.bank.take() if self.bank.homes else None
        self.stock_attention = self.language_model.config._attn_implementation
        AttentionInterface.register(attention.NAME, attention.packed_attention)
        self.choices = choices

    @property
    def language_model(self) -> Any:
        return self.model.get_base_model() if hasattr(self.model, "peft_config") else self.model

    @property
    def layers(self) -> list[Any]:
        count = self.language_model.config.get_text_config().num_hidden_layers
        lists = (m for m in self.language_model.modules() if isinstance(m, nn.ModuleList))
        return list(next((layers for layers in lists if len(layers) == count), []))

    def follow(self, choices: Choices) -> None:
        """Set up the attention and each layer's forward. The weights keep their names."""
        self.choices = choices
        wanted = self.stock_attention if choices.path == "general" else attention.NAME
        if self.language_model.config._attn_implementation != wanted:
            self.language_model.set_attn_implementation(wanted)
        for number, layer in enumerate(self.layers):
            vars(layer).pop("forward", None)
            if choices.path == "fused":
                layer.forward = partial(fused_layer, layer)
            # The first layers, so that the others have freed their activations by then.
            if number < choices.recomputed_layers:
                layer.forward = partial(_recomputed, layer.forward, choices.offload_activations)

    def forward(self, batch: MicroBatch, **for_attention: Any) -> Tensor:
        if self.adapters is not None:
            self.bank.lend(self.adapters.to(self.dtype))
        model = self.language_model
        if batch.layout is None:
            logits = model(input_ids=batch.ids, use_cache=False).logits.flatten(0, 1)
            return F.cross_entropy(logits[batch.predictors].float(), batch.labels, reduction="sum")
        hidden = model.base_model(
            input_ids=batch.ids,
            position_ids=batch.positions,
            use_cache=False,
            layout=batch.layout,
            **for_attention,
        ).last_hidden_state
        predictors = hidden.squeeze(0).index_select(0, batch.predictors)
        head = model.get_output_embeddings()
        return head_loss(head, predictors, batch.labels, self.choices.head_chunk)


def _recomputed(forward: Callable[..., Any], offload: bool, *inputs: Any, **options: Any) -> Any:
    if not torch.is_grad_enabled():
        return forward(*inputs, **options)
    with torch.autograd.graph.save_on_cpu(pin_memory=True) if offload else nullcontext():
        return checkpoint(partial(forward, **options), *inputs, use_reentrant=False)
