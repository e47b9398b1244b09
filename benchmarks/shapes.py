"""Models with random weights in the shapes that the benchmarks train, and the product rate."""

import shutil
from pathlib import Path
from time import perf_counter

from tests.tiny import tiny_model

TOKENIZER_FILES = ("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json")
DELTA = {"linear_key_head_dim": 128, "linear_value_head_dim": 128, "tie_word_embeddings": True}


def _sizes(hidden, intermediate, layers, heads, key_heads, head_size, vocabulary, **others):
    return {
        "hidden_size": hidden,
        "intermediate_size": intermediate,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": key_heads,
        "head_dim": head_size,
        "vocab_size": vocabulary,
        "max_position_embeddings": 32768,
    } | others


# fmt: off
SHAPES = {
    "7b": ("llama", _sizes(4096, 11008, 32, 32, 32, 128, 32000)),
    "0.6b": ("qwen3", _sizes(1024, 3072, 28, 16, 8, 128, 151936, tie_word_embeddings=True)),
    "0.8b-hybrid": ("qwen3_5_text", _sizes(
        1024, 3584, 24, 8, 2, 256, 248320, linear_num_key_heads=16, linear_num_value_heads=16,
        **DELTA)),
    # LLaMA-7B's width with few layers, and its depth with no width to speak of.
    "wide": ("llama", _sizes(4096, 11008, 3, 32, 32, 128, 49152)),
    "narrow": ("llama", _sizes(32, 64, 32, 2, 2, 16, 320)),
    "narrow-hybrid": ("qwen3_5_text", _sizes(
        32, 64, 8, 2, 2, 16, 320, linear_num_key_heads=2, linear_num_value_heads=2, **DELTA)),
    # About 100M parameters each.
    "qwen3.5": ("qwen3_5_text", _sizes(
        640, 2240, 12, 4, 1, 256, 49152, linear_num_key_heads=5, linear_num_value_heads=5,
        **DELTA)),
    "gemma4": ("gemma4_text", _sizes(
        576, 2304, 12, 4, 1, 128, 49152, global_head_dim=256, sliding_window=512,
        num_kv_shared_layers=0, vocab_size_per_layer_input=49152, hidden_size_per_layer_input=32,
        final_logit_softcapping=30.0)),
    "qwen3-moe": ("qwen3_moe", _sizes(
        512, 1536, 8, 8, 2, 64, 49152, num_experts=32, num_experts_per_tok=4, norm_topk_prob=True,
        moe_intermediate_size=192, tie_word_embeddings=True)),
}
# fmt: on


def write_model(folder: Path, name: str, tokenizer: str | None = None, device: str = "cpu") -> None:
    """`tokenizer` is a Hub id. Without one the model gets the tests' own, of 320 tokens."""
    import torch
    from huggingface_hub import hf_hub_download
    from transformers import logging

    logging.disable_progress_bar()
    model_type, settings = SHAPES[name]
    if tokenizer:
        settings = settings | {"bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0}
    with torch.device(device):
        tiny_model(folder, model_type, dtype="bfloat16", **settings)
    if tokenizer:
        (folder / "chat_template.jinja").unlink()
        for file in TOKENIZER_FILES:
            shutil.copy(hf_hub_download(tokenizer, file), folder / file)


def product_rate(device: str) -> float:
    """FLOP/s of large bf16 matrix products of random numbers, over about two seconds."""
    import torch

    side = 8192 if device == "cuda" else 4096
    x, y = torch.randn(2, side, side, dtype=torch.bfloat16, device=device)

    def seconds(count: int) -> float:
        started = perf_counter()
        float(sum((x @ y.t())[0, 0] for _ in range(count)))
        return perf_counter() - started

    seconds(1)
    count = max(3, int(6 / seconds(3)))
    return count * 2 * side**3 / seconds(count)
