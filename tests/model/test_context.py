"""The context length is the longest sequence that the stock model takes."""

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from launcher.model.config import context_length


@pytest.mark.parametrize("model_type", ["bert", "roberta", "xlm-roberta-xl"])
def test_one_more_token_would_overflow_the_position_table(model_type):
    sizes = {"hidden_size": 8, "num_attention_heads": 1, "num_hidden_layers": 1, "vocab_size": 9}
    config = AutoConfig.for_model(model_type, **sizes, max_position_embeddings=18, is_decoder=True)
    model, longest = AutoModelForCausalLM.from_config(config), context_length(config)
    model(torch.full((1, longest), 5))
    with pytest.raises((IndexError, RuntimeError)):
        model(torch.full((1, longest + 1), 5))
