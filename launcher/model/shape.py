"""A model's dimensions, from transformers' config class and the model on the meta device."""

__lazy_modules__ = ["transformers"]

import inspect
import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from itertools import repeat
from pathlib import Path
from typing import Any

import transformers

from launcher.errors import LaunchError
from launcher.imports import without_gc
from launcher.model import skeleton
from launcher.model.published import (
    Format,
    format_of,
    quantization_of,
    why_untrainable,
    without_quantization,
)
from launcher.model.traits import (
    BIDIRECTIONAL,
    NEEDS_MORE,
    Traits,
    delta_net_of,
    mixers_of,
    traits_for,
)

# Layer types that need no more than a causal mask, or a window besides.
PLAIN_LAYERS = {"full_attention", "sliding_attention", "attention", "mlp", "moe"}


@dataclass(frozen=True, eq=False)
class ModelShape:
    """The part of a model that trains on text. Where layers differ, a size is the largest."""

    model: Any = field(repr=False)  # on the meta device, without a wrapper's towers
    config: dict[str, Any]  # of the language model, with its class's defaults filled in
    tower_parameters: int = 0
    quantization: Format | None = None  # of the weights as published
    unquantized_modules: tuple[str, ...] = ()  # in a bitsandbytes folder

    @property
    def text_config(self) -> Any:
        return self.model.config.get_text_config()

    def setting(self, *names: str, default: int = 0) -> int:
        """The first of these sizes that the config has, under transformers' common names."""
        config = self.text_config
        configs = config.per_layer_config if getattr(config, "is_heterogeneous", 0) else [config]
        for name in names:
            values = [getattr(each, name, None) for each in configs]
            if sizes := [value for value in values if isinstance(value, int)]:
                return max(sizes)
        return default

    @cached_property
    def tensors(self) -> dict[str, tuple[int, ...]]:
        """The parameters by their names in memory. A tied head is not listed again."""
        return {name: tuple(weight.shape) for name, weight in self.model.named_parameters()}

    @cached_property
    def parameters(self) -> int:
        return _count(self.model)

    @cached_property
    def active_parameters(self) -> int:
        """Those that multiply each token: no embedding tables, and only the chosen experts."""
        stacked = sum(map(_count, self.expert_stacks.values()))
        chosen = stacked * self.experts_per_token // max(1, self.experts)
        head = self.vocabulary * self.hidden
        return sum(map(_count, self.layer_modules)) - stacked + chosen + head

    @cached_property
    def largest_tensor(self) -> int:
        return max(weight.numel() for weight in self.model.parameters())

    @cached_property
    def layer_modules(self) -> list[Any]:
        return skeleton.layers_of(self.model)

    @property
    def layers(self) -> int:
        return max(1, len(self.layer_modules))

    @property
    def layer_types(self) -> list[str]:
        """Each layer's mixer, as transformers names it. Empty where the config does not say."""
        return list(getattr(self.text_config, "layer_types", None) or [])

    @cached_property
    def traits(self) -> Traits:
        return traits_for(self.model)

    @cached_property
    def has_mixers(self) -> bool:
        return any(mixers_of(layer, self.traits) for layer in self.layer_modules)

    @cached_property
    def has_stock_mixers(self) -> bool:
        """Whether any mixer runs its own forward on the fused path too."""
        return any(
            mixer is not delta_net_of(layer)
            for layer in self.layer_modules
            for mixer in mixers_of(layer, self.traits)
        )

    @cached_property
    def window(self) -> int:
        """Of the layers with sliding attention. 0 if there are none."""
        slides = not self.layer_types or "sliding_attention" in self.layer_types
        return self.setting("sliding_window") if slides else 0

    def packs(self, longest: int) -> bool:
        """Whether every layer can take a packed batch. The self-check has the last word."""
        if not self.traits.packs or not self.layer_modules:
            return False
        if self.traits.window_only_in_mask and 0 < self.window < longest:
            return False
        kinds = zip(self.layer_types or repeat("attention"), self.layer_modules, strict=False)
        attending = {kind for kind, layer in kinds if not mixers_of(layer, self.traits)}
        # transformers' own test of whether the attention goes through `AttentionInterface`.
        replaceable = skeleton.decoder_of(self.model)._can_set_attn_implementation()
        return not attending or (replaceable and attending <= PLAIN_LAYERS)

    @cached_property
    def hidden(self) -> int:
        return self.setting("hidden_size") or self.model.get_input_embeddings().weight.shape[1]

    @cached_property
    def intermediate(self) -> int:
        """The width of a layer's MLP for one token, with that of the experts which it visits."""
        return max(map(self._mlp_width, self.layer_modules), default=self.hidden)

    def _mlp_width(self, layer: Any) -> int:
        attention = [m for m in layer.modules() if "Attention" in type(m).__name__]
        outside = set(layer.modules()).difference(*(module.modules() for module in attention))
        sizes = [linear_size(module) for module in outside if skeleton.is_linear(module)]
        dense = max((inputs for inputs, outputs in sizes if outputs == self.hidden), default=0)
        routed = any(map(skeleton.is_experts, outside))
        return dense + routed * self.experts_per_token * self.expert_intermediate

    @cached_property
    def heads(self) -> int:
        return self.setting("num_attention_heads") or 1

    @cached_property
    def query_width(self) -> int:
        return self.heads * (self.setting("qk_head_dim", "head_dim") or self.hidden // self.heads)

    @cached_property
    def largest_head(self) -> int:
        """Gemma 4's layers differ in it."""
        modules = (module for layer in self.layer_modules for module in layer.modules())
        return max((getattr(module, "head_dim", 0) for module in modules), default=0)

    @cached_property
    def key_width(self) -> int:
        return self.query_width * (self.setting("num_key_value_heads") or self.heads) // self.heads

    @cached_property
    def vocabulary(self) -> int:
        return self.model.get_output_embeddings().weight.shape[0]

    @cached_property
    def expert_stacks(self) -> dict[str, Any]:
        """By module name, one for each layer that has experts."""
        return {name: m for name, m in self.model.named_modules() if skeleton.is_experts(m)}

    @cached_property
    def expert_matrices(self) -> list[str]:
        """The names of the stacks' parameters: for each, the up and then the down projection."""
        stacks = self.expert_stacks.items()
        return [f"{name}.{leaf}" for name, m in stacks for leaf in skeleton.expert_matrices(m)]

    @cached_property
    def experts(self) -> int:
        """In one layer. 0 for a dense model."""
        return max((len(stack.down_proj) for stack in self.expert_stacks.values()), default=0)

    @cached_property
    def experts_per_token(self) -> int:
        if not self.experts:
            return 0
        stated = self.setting("num_experts_per_tok", "top_k_experts")
        return stated or max(getattr(module, "top_k", 1) for module in self.model.modules())

    @cached_property
    def expert_intermediate(self) -> int:
        stacks = self.expert_stacks.values()
        return max((s.down_proj.shape[1 if s.is_transposed else 2] for s in stacks), default=0)


def linear_size(module: Any) -> tuple[int, int]:
    """A linear layer's (inputs, outputs)."""
    if isinstance(module, transformers.Conv1D):
        return module.nx, module.nf
    return module.in_features, module.out_features


def _count(module: Any) -> int:
    return sum(weight.numel() for weight in module.parameters())


def _why_not_causal(model: Any, has_encoder: bool) -> str | None:
    if has_encoder:
        return "this is an encoder-decoder model, whose prompt goes to the encoder"
    for name, each in inspect.signature(model.forward).parameters.items():
        is_needed = each.default is each.empty and each.kind is each.POSITIONAL_OR_KEYWORD
        if is_needed and name != "input_ids":
            return f"{NEEDS_MORE} `{name}`"
    if refusal := traits_for(model).refusal:
        return refusal
    if model.get_output_embeddings() is None:
        return "this model has no head that predicts tokens"
    config = model.config.get_text_config()
    modules = [module for layer in skeleton.layers_of(model) for module in layer.modules()]
    if (
        getattr(config, "use_bidirectional_attention", None) in (True, "all")
        or False in (getattr(config, "is_causal", True), getattr(config, "causal", True))
        # Not the config's: GPT-NeoX has this setting too, and ignores it.
        or any(getattr(module, "is_decoder", True) is False for module in modules)
    ):
        return BIDIRECTIONAL
    return None


@without_gc()  # the first call imports the model's code
def model_shape(config: Mapping[str, Any], code: Path | None = None) -> ModelShape:
    """`config` is config.json. `code` is the model's folder, only under `trust_remote_code`."""
    transformers.logging.set_verbosity_error()
    if reason := why_untrainable(config):
        raise LaunchError(f"config.json: {reason}")
    try:
        parsed = skeleton.config_object(without_quantization(config), code)
        # Read first, because building the decoder alone clears it.
        has_encoder = parsed.is_encoder_decoder or parsed.get_text_config().is_encoder_decoder
        model = skeleton.meta_model(parsed, bool(code))
    except Exception as error:  # a model's constructor, or its folder's code, may raise anything
        cause = " ".join(f"{type(error).__name__}: {error}".split())[:400]
        raise LaunchError(
            f"config.json: transformers {transformers.__version__} cannot build a language model "
            f"from it ({cause}). Correct the file, install what the model needs, or choose "
            "another model."
        ) from error
    if reason := _why_not_causal(model, has_encoder):
        raise LaunchError(f"config.json: {reason}. Choose a decoder-only language model.")
    whole = _count(model)
    skeleton.drop_towers(model)
    text = model.config.get_text_config().to_dict()
    skipped = tuple(quantization_of(config).get("llm_int8_skip_modules") or ())
    return ModelShape(model, text, whole - _count(model), format_of(config), skipped)


def shape_of_folder(folder: Path, trust_remote_code: bool = False) -> ModelShape:
    config = json.loads((folder / "config.json").read_bytes())
    return model_shape(config, folder if trust_remote_code else None)
