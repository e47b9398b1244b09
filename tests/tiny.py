"""Tiny models and data for tests, made without the code under test."""

import json
import random
import socket
from functools import cache
from pathlib import Path

from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers

SHARED = Path(__file__).parents[2] / "shared"
WORDS = ["river", "bridge", "stone", "garden", "window", "harbour", "lantern", "winter", "quiet"]
SPECIALS = ["<|begin|>", "<|end|>", "<|im_start|>", "<|im_end|>"]
TEMPLATE = (
    "{{ bos_token }}{% for turn in messages %}"
    "<|im_start|>{{ turn['role'] }}\n{{ turn['content'] }}<|im_end|>\n"
    "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
LLAMA_LIKE = {
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "max_position_embeddings": 512,
}
NO_DROPOUT = {"attn_pdrop": 0.0, "embd_pdrop": 0.0, "resid_pdrop": 0.0}
SHAPES = {
    "gpt2": {"n_embd": 32, "n_layer": 2, "n_head": 4, "n_positions": 512, **NO_DROPOUT},
    "opt": LLAMA_LIKE | {"ffn_dim": 64, "word_embed_proj_dim": 32, "dropout": 0.0},
    "bloom": {"hidden_size": 32, "n_layer": 2, "n_head": 4},
    "mamba": {"hidden_size": 32, "num_hidden_layers": 2, "state_size": 4},
}


def sentence(rng, fewest=2, most=12):
    return " ".join(rng.choices(WORDS, k=rng.randint(fewest, most)))


@cache
def tokenizer_json():
    rng = random.Random(0)
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(vocab_size=316, initial_alphabet=alphabet, show_progress=False)
    tokenizer.train_from_iterator([sentence(rng) for _ in range(200)], trainer)
    tokenizer.add_special_tokens(SPECIALS)
    bos = (SPECIALS[0], tokenizer.token_to_id(SPECIALS[0]))
    tokenizer.post_processor = processors.TemplateProcessing(
        single=[bos[0], "$A"], special_tokens=[bos]
    )
    return tokenizer.to_str()


def tiny_model(folder, model_type="llama", **settings):
    """Write a sound chat model with random weights. `settings` go into its config."""
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    tokenizer = Tokenizer.from_str(tokenizer_json())
    ids = {
        "vocab_size": tokenizer.get_vocab_size(),
        "bos_token_id": tokenizer.token_to_id("<|begin|>"),
        "eos_token_id": tokenizer.token_to_id("<|im_end|>"),
        "pad_token_id": tokenizer.token_to_id("<|end|>"),
    }
    config = AutoConfig.for_model(model_type, **SHAPES.get(model_type, LLAMA_LIKE) | ids | settings)
    torch.manual_seed(0)
    AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    (folder / "tokenizer.json").write_text(tokenizer_json())
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    named = {"bos_token": "<|begin|>", "eos_token": "<|im_end|>", "pad_token": "<|end|>"}
    named["tokenizer_class"] = "PreTrainedTokenizerFast"
    (folder / "tokenizer_config.json").write_text(json.dumps(named))
    return folder


def tiny_data(path, rows=10, seed=0):
    """Write `messages` JSONL with one question and one answer a row."""
    rng = random.Random(seed)
    with path.open("w") as file:
        for _ in range(rows):
            turns = [{"role": role, "content": sentence(rng)} for role in ("user", "assistant")]
            file.write(json.dumps({"messages": turns}) + "\n")
    return path


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]
