"""A model without its weights, built by transformers on the meta device."""

from typing import Any

import torch
import transformers


def auto_class(config: Any) -> Any:
    """The auto class that loads the published checkpoint whole, with its vision and audio parts."""
    is_wrapper = config.get_text_config() is not config
    if is_wrapper and type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
        return transformers.AutoModelForImageTextToText
    return transformers.AutoModelForCausalLM


def meta_model(config: Any, trust_remote_code: bool = False) -> Any:
    with torch.device("meta"):
        return auto_class(config).from_config(config, trust_remote_code=trust_remote_code)


def decoder_of(model: Any) -> Any:
    """The module that turns token ids into the hidden states that the head reads."""
    return model.get_decoder()


def layers_of(model: Any) -> list[Any]:
    count = model.config.get_text_config().num_hidden_layers
    lists = (m for m in decoder_of(model).modules() if isinstance(m, torch.nn.ModuleList))
    return list(next((layers for layers in lists if len(layers) == count), []))
