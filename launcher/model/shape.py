"""A model's dimensions, from its config and the headers of its weights."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from math import prod
from pathlib import Path
from typing import Any

from launcher.model.headers import list_tensors

Shapes = Mapping[str, tuple[int, ...]]
IN_A_LAYER = re.compile(r"\.\d+\.")
NOT_A_PARAMETER = re.compile(r"(inv_freq|\.attn\.bias|masked_bias)$")


@dataclass(frozen=True)
class ModelShape:
    config: dict[str, Any]  # of the language model
    tensors: dict[str, tuple[int, ...]]

    def setting(self, *names: str, default: int = 0) -> int:
        """A size that architectures name differently."""
        values = (self.config.get(name) for name in names)
        return next((value for value in values if isinstance(value, int)), default)

    @property
    def parameters(self) -> int:
        return sum(map(prod, self.tensors.values()))

    @property
    def largest_tensor(self) -> int:
        return max(map(prod, self.tensors.values()))

    @property
    def linears(self) -> dict[str, tuple[int, ...]]:
        """The matrices inside the layers, by module name."""
        return {
            name.removesuffix(".weight"): size
            for name, size in self.tensors.items()
            if len(size) == 2 and name.endswith(".weight") and IN_A_LAYER.search(f".{name}")
        }

    @property
    def layers(self) -> int:
        return self.setting("num_hidden_layers", "n_layer", "n_layers", "num_layers", default=1)

    @property
    def hidden(self) -> int:
        return self.setting("hidden_size", "n_embd", "n_embed", "d_model", default=4096)

    @property
    def intermediate(self) -> int:
        return self.setting("intermediate_size", "ffn_dim", "n_inner", default=4 * self.hidden)

    @property
    def heads(self) -> int:
        return self.setting("num_attention_heads", "n_head", "n_heads", default=1)

    @property
    def query_width(self) -> int:
        return self.heads * self.setting("head_dim", default=self.hidden // self.heads)

    @property
    def key_width(self) -> int:
        key_heads = self.setting("num_key_value_heads", default=self.heads)
        return self.query_width * key_heads // self.heads

    @property
    def vocabulary(self) -> int:
        return self.setting("vocab_size", default=self.largest_tensor // self.hidden)


def model_shape(config: Mapping[str, Any], tensor_shapes: Shapes) -> ModelShape:
    tensors = {
        name: tuple(size)
        for name, size in (tensor_shapes or _shapes_without_weights(config)).items()
        if not NOT_A_PARAMETER.search(name)
    }
    if config.get("tie_word_embeddings"):
        tensors.pop("lm_head.weight", None)
    return ModelShape(dict(config.get("text_config") or config), tensors)


def shape_of_folder(folder: Path) -> ModelShape:
    config = json.loads((folder / "config.json").read_bytes())
    return model_shape(config, {name: t.shape for name, t in list_tensors(folder).items()})


def _shapes_without_weights(config: Mapping[str, Any]) -> Shapes:
    """For `.bin` weights on the Hub, whose headers cannot be read from afar."""
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**config))
    return {name: tuple(weight.shape) for name, weight in model.named_parameters()}
