"""Tiny random stand-ins for the model families that people fine-tune.

Each is written by the class that the published checkpoint names, so the multimodal ones have a
text_config, a vision tower and a preprocessor_config.json. Windows are short enough to matter, and
weights large enough that a leak between examples shows in the loss.
"""

# ruff: noqa: C408  (keywords read better than quoted keys in a table of settings)

import copy
import json
from functools import cache

import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

CHATML = (
    "{{ bos_token }}{% for turn in messages %}<|im_start|>{{ turn['role'] }}\n"
    "{{ turn['content'] }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
MARKERS = ["<|startoftext|>", "<|endoftext|>", "<|im_start|>", "<|im_end|>", "<pad>", "<image>"]
MARKERS += ["<video>", "<boi>", "<eoi>", "<audio>", "<boa>", "<eoa>"]
PIECES, VOCAB_SIZE = 360, 448
ID = {marker: PIECES + number for number, marker in enumerate(MARKERS)}
WINDOW, FULL, LINEAR = "sliding_attention", "full_attention", "linear_attention"
PROCESSORS = {"Gemma3": "Gemma3", "Gemma4": "Gemma4", "Mistra": "Pixtral"}

# fmt: off
CORE = dict(
    vocab_size=VOCAB_SIZE, bos_token_id=ID["<|startoftext|>"], eos_token_id=ID["<|endoftext|>"],
    pad_token_id=ID["<pad>"], hidden_size=64, num_attention_heads=4, num_key_value_heads=2,
    max_position_embeddings=2048, initializer_range=0.1)
DENSE = dict(CORE, intermediate_size=128, num_hidden_layers=2)
HEADED = dict(DENSE, head_dim=16)
EXPERTS = dict(num_experts=4, num_experts_per_tok=2, moe_intermediate_size=32)
DELTA = dict(
    CORE, num_hidden_layers=2, head_dim=32, linear_key_head_dim=16, linear_value_head_dim=16,
    linear_num_key_heads=2, linear_num_value_heads=4, layer_types=[LINEAR, FULL],
    rope_parameters=dict(rope_type="default", rope_theta=1e7, partial_rotary_factor=0.25,
                         mrope_section=[2, 1, 1], mrope_interleaved=True))
GEMMA = dict(HEADED, sliding_window=16, layer_types=[WINDOW, FULL])
TOWER = dict(hidden_size=32, intermediate_size=64, num_hidden_layers=1, num_attention_heads=2,
             patch_size=4)
YARN = dict(rope_type="yarn", rope_theta=1e6, factor=16.0, original_max_position_embeddings=128,
            beta_fast=32.0, beta_slow=1.0, mscale=1.0, mscale_all_dim=1.0, llama_4_scaling_beta=0.1)


def _qwen(**text):
    return dict(
        text_config=DELTA | text, image_token_id=ID["<image>"], video_token_id=ID["<video>"],
        vision_start_token_id=ID["<boi>"], vision_end_token_id=ID["<eoi>"],
        vision_config=dict(depth=1, hidden_size=32, intermediate_size=64, num_heads=2,
                           out_hidden_size=64, num_position_embeddings=16, patch_size=4))


def _mistral(**text):
    return dict(
        text_config=HEADED | text, image_token_index=ID["<image>"], tie_word_embeddings=False,
        vision_config=dict(TOWER, model_type="pixtral", image_size=16, head_dim=16))


# Each family's class, and the keywords of its config.
FAMILIES = {
    "qwen3": ("Qwen3ForCausalLM", dict(HEADED, tie_word_embeddings=True)),
    "qwen3_moe": ("Qwen3MoeForCausalLM", dict(HEADED, **EXPERTS, norm_topk_prob=True)),
    "qwen3_5": ("Qwen3_5ForConditionalGeneration", _qwen(intermediate_size=128)),
    "qwen3_5_moe": ("Qwen3_5MoeForConditionalGeneration", _qwen(
        **EXPERTS, shared_expert_intermediate_size=32)),
    "qwen4": ("Qwen4ForConditionalGeneration", _qwen(
        intermediate_size=128, layer_types=[LINEAR, "indexed_attention"], hc_count=2,
        hc_lowrank=16, indexer_n_heads=2, indexer_head_dim=32, indexer_budget=16)),
    "gemma2": ("Gemma2ForCausalLM", dict(GEMMA, query_pre_attn_scalar=16)),
    "gemma3": ("Gemma3ForConditionalGeneration", dict(
        text_config=dict(GEMMA, query_pre_attn_scalar=16), mm_tokens_per_image=4,
        vision_config=dict(TOWER, image_size=16, vision_use_head=False),
        boi_token_index=ID["<boi>"], eoi_token_index=ID["<eoi>"],
        image_token_index=ID["<image>"])),
    "gemma4": ("Gemma4ForConditionalGeneration", dict(  # as E4B: per-layer embeddings, shared keys
        text_config=dict(
            GEMMA, num_hidden_layers=4, layer_types=[WINDOW, FULL] * 2, num_kv_shared_layers=2,
            global_head_dim=32, vocab_size_per_layer_input=VOCAB_SIZE,
            hidden_size_per_layer_input=16, final_logit_softcapping=30.0),
        vision_config=dict(TOWER, num_key_value_heads=2, head_dim=16, position_embedding_size=16),
        boi_token_id=ID["<boi>"], eoi_token_id=ID["<eoi>"], image_token_id=ID["<image>"],
        video_token_id=ID["<video>"], boa_token_id=ID["<boa>"], eoa_token_index=ID["<eoa>"],
        audio_token_id=ID["<audio>"])),
    "mistral3": ("Mistral3ForConditionalGeneration", _mistral(
        model_type="mistral", sliding_window=None)),
    "ministral3": ("Mistral3ForConditionalGeneration", _mistral(
        model_type="ministral3", rope_parameters=YARN)),
    "gpt_oss": ("GptOssForCausalLM", dict(
        HEADED, intermediate_size=64, num_local_experts=4, num_experts_per_tok=2,
        sliding_window=16, max_position_embeddings=131072)),
    "lfm2": ("Lfm2ForCausalLM", dict(DENSE, layer_types=["conv", FULL], block_multiple_of=32)),
    "granitemoehybrid": ("GraniteMoeHybridForCausalLM", dict(
        DENSE, intermediate_size=32, layer_types=["mamba", "attention"], num_local_experts=4,
        shared_intermediate_size=64, mamba_n_heads=8, mamba_d_head=16, mamba_d_state=8,
        mamba_chunk_size=16, embedding_multiplier=12.0, logits_scaling=6.0,
        residual_multiplier=0.22, attention_multiplier=0.0625, position_embedding_type="nope",
        tie_word_embeddings=True)),
    "deepseek_v3": ("DeepseekV3ForCausalLM", dict(
        DENSE, n_routed_experts=4, n_shared_experts=1, num_experts_per_tok=2,
        moe_intermediate_size=32, n_group=1, topk_group=1, num_key_value_heads=4,
        first_k_dense_replace=1, kv_lora_rank=16, q_lora_rank=32, qk_rope_head_dim=8,
        qk_nope_head_dim=16, v_head_dim=16)),
    "phi3": ("Phi3ForCausalLM", dict(DENSE, original_max_position_embeddings=2048)),
    "smollm3": ("SmolLM3ForCausalLM", dict(DENSE, no_rope_layer_interval=2)),
}
# fmt: on


@cache
def family_tokenizer():
    from transformers import PreTrainedTokenizerFast

    raw = Tokenizer(models.BPE())
    raw.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    raw.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(vocab_size=PIECES, show_progress=False, initial_alphabet=alphabet)
    raw.train_from_iterator([__doc__], trainer)
    raw.add_special_tokens(MARKERS)
    assert raw.token_to_id(MARKERS[0]) == PIECES
    return PreTrainedTokenizerFast(
        tokenizer_object=raw,
        bos_token="<|startoftext|>",
        eos_token="<|endoftext|>",
        pad_token="<pad>",
        chat_template=CHATML,
        model_max_length=2048,
    )


def family_class(family):
    """The published class. Skips the test where this transformers lacks it."""
    import transformers

    name = FAMILIES[family][0]
    if not hasattr(transformers, name):
        pytest.skip(f"transformers {transformers.__version__} has no {name}")
    return getattr(transformers, name)


def family_config(family, wrapper=None, **settings):
    """`settings` go into the text config, and `wrapper` into the config around it."""
    name, keywords = copy.deepcopy(FAMILIES[family])
    keywords.get("text_config", keywords).update(settings)
    return family_class(family).config_class(**keywords | (wrapper or {}), architectures=[name])


def family_model(folder, family, dtype="bfloat16", wrapper=None, **settings):
    """Write a sound chat model of `family` with random weights, and return `folder`."""
    import torch
    from transformers import GenerationConfig

    config = family_config(family, wrapper, **settings)
    torch.manual_seed(0)
    model = family_class(family)(config).to(getattr(torch, dtype))
    model.generation_config = GenerationConfig(
        bos_token_id=ID["<|startoftext|>"],
        pad_token_id=ID["<pad>"],
        eos_token_id=[ID["<|endoftext|>"], ID["<|im_end|>"]],
    )
    model.save_pretrained(folder)
    family_tokenizer().save_pretrained(folder)
    if "vision_config" in FAMILIES[family][1]:  # enough to see whether the file is carried along
        kind = PROCESSORS.get(FAMILIES[family][0][:6], "Qwen2VL")
        settings = {"image_processor_type": f"{kind}ImageProcessor"}
        (folder / "preprocessor_config.json").write_text(json.dumps(settings))
    return folder


def stock_model(folder, dtype="float32", **options):
    """The model in `folder`, loaded whole by the class that its config names."""
    import transformers

    name = json.loads((folder / "config.json").read_text())["architectures"][0]
    model, loading = getattr(transformers, name).from_pretrained(
        folder, dtype=dtype, output_loading_info=True, **options
    )
    assert not loading["missing_keys"] and not loading["unexpected_keys"]
    return model
