"""Train every text-generating family of transformers at a tiny size, against a plain loop.

    python -m benchmarks.families [--method full] [MODEL_TYPE ...]

Each family is `right` on some path, `refused` before training, or `WRONG`. One whose default
config cannot be shrunk into a model that stock transformers runs is `untested`. A few
need timm or scipy installed.
"""

import argparse
import tempfile
import warnings
from collections import Counter
from collections.abc import Iterator
from dataclasses import fields
from pathlib import Path

import torch
import transformers
from peft import PeftModel
from safetensors.torch import load_file
from transformers.models.auto import modeling_auto

from launcher.errors import LaunchError
from launcher.model.shape import model_shape
from launcher.model.skeleton import auto_class, meta_model
from launcher.preflight.checks.config import why_untrainable
from tests.families import ID, VOCAB_SIZE, family_tokenizer, stock_model
from tests.model.helpers import assert_matches_stock, recipe_for
from tests.train.harness import planned, train_here

# fmt: off
SIZES = {
    64: "hidden_size d_model n_embd n_embed embed_dim dim emb_dim embedding_size embedding_dim "
        "word_embed_proj_dim out_hidden_size lru_width attention_hidden_size projection_dim "
        "output_dim hidden_dim text_hidden_size codebook_dim adapter_in_dim adapter_out_dim "
        "adapter_input_size mlp_only_intermediate_size hidden_size_global base_channels "
        "encoder_hash_byte_group_vocab",
    96: "intermediate_size ffn_dim d_ff n_inner dff d_inner decoder_ffn_dim encoder_ffn_dim "
        "ffn_hidden_size intermediate_size_mlp dense_intermediate_size mlp_dim",
    32: "moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size "
        "expert_ffn_hidden_size moe_shared_expert_intermediate_size q_lora_rank kv_lora_rank "
        "o_lora_rank moe_hidden_size projector_hidden_size shared_experts_intermediate_size",
    16: "head_dim v_head_dim kv_channels global_head_dim linear_key_head_dim index_head_dim "
        "linear_value_head_dim hidden_size_per_layer_input mamba_d_state state_size chunk_size "
        "ssm_state_size mamba_chunk_size dim_head d_head attention_head_dim linear_head_dim "
        "swa_head_dim",
    8: "qk_rope_head_dim qk_nope_head_dim rotary_dim num_experts num_local_experts "
       "n_routed_experts moe_num_experts",
    24: "index_topk indexer_budget floor_scale "  # fewer than an example's tokens
        "index_n_heads indexer_n_heads",  # with few heads, an indexer chooses among ties
    4: "num_attention_heads n_head n_heads num_heads num_key_value_heads num_kv_heads "
       "decoder_attention_heads encoder_attention_heads attention_heads linear_num_key_heads "
       "linear_num_value_heads num_hidden_layers n_layer n_layers num_layers "
       "decoder_layers encoder_layers linear_num_heads swa_num_attention_heads "
       "swa_num_key_value_heads",
    2: "n_shared_experts num_experts_per_tok moe_topk moe_k top_k_experts zero_expert_num",
    1: "n_group topk_group n_groups first_k_dense_replace depth",
    0: "num_kv_shared_layers",
    VOCAB_SIZE: "vocab_size vocab_size_per_layer_input unpadded_vocab_size",
}
NEEDED = ("head_dim", "num_experts", "num_experts_per_tok", "n_routed_experts", "n_shared_experts",
          "n_group", "topk_group", "top_k_experts", "moe_intermediate_size")
DEPTHS = ("num_hidden_layers", "depth", "num_layers", "encoder_layers")
ROPE = {"rope_type": "default", "rope_theta": 1e4}
MAMBA = {"mamba_n_heads": 8, "mamba_d_head": 16}
SPECIAL = {
    "bamba": MAMBA | {"attn_layer_indices": [1]},
    "granitemoehybrid": MAMBA | {"layer_types": ["mamba", "attention"] * 2},
    "falcon_h1": MAMBA | {"mamba_d_ssm": 128},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "kolibri1_1": {"layer_types": ["sliding_attention", "indexed_attention"] * 2,
                   "index_layers": [1, 3], "kv_source_layers": None, "index_pool_size": 64,
                   "index_num_local_tokens": 8, "index_num_heads": 1, "index_compression": 4},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "mimo_v2_flash": {"num_key_value_heads": 2},
    "qwen4_exp": {"indexer_n_heads": 24, "indexer_kv_heads": 1, "indexer_head_dim": 16,
                  "indexer_budget": 16, "indexer_compress_ratio": 4},
    "reformer": {"axial_pos_embds_dim": [32, 32]},
    "xmod": {"default_language": "en_XX"},
    "zamba": {"attention_hidden_size": 128, "attention_head_dim": 32, "mamba_dt_rank": 4},
    "zamba2": {"attention_hidden_size": 128, "attention_head_dim": 32, "mamba_headdim": 16,
               "layers_block_type": ["mamba", "hybrid"] * 2, "hybrid_layer_ids": [1, 3]},
    "zaya": {"num_experts_per_tok": 1},
    "nemotron": {"num_key_value_heads": 4},
    "mamba2": {"num_heads": 8},
    "nemotron_h": {"mamba_num_heads": 8, "mamba_head_dim": 16},
    "bailing_hybrid": {"num_experts": 16, "num_experts_per_token": 2},
    "cohere_compass": {"rope_parameters": {"full_attention": ROPE | {"mrope_section": [2, 3, 3]}}},
    "dbrx": {"attn_config": {"kv_n_heads": 2, "rope_theta": 1e4, "clip_qkv": 8.0}},
    "deepseek_ocr2": {"mlp_layer_types": ["dense", "sparse"] * 2},
    "glm5_next": {"qk_rope_head_dim": 0, "index_kpool": 4},
    "gpt_neo": {"attention_types": [[["global", "local"], 2]], "window_size": 16},
    "apertus1p5": {"vocab_size": 266752},  # it must hold the image and audio tokens
    "ernie4_5_vl_moe": {"moe_intermediate_size": [32, 32],
                        "rope_parameters": ROPE | {"mrope_section": [3, 3, 2]}},
}
# Settings outside the text config that a wrapper needs, and that its class leaves unset.
WRAPPERS = {
    "granite4_vision": {"deepstack_layer_map": [[0, 0]], "downsample_rate": "1/2",
                        "spatial_target_layers": [0, 1, 2, 3]},
    "perception_lm": {"vision_config": {
        "model_type": "timm_wrapper", "architecture": "vit_tiny_patch16_224", "num_labels": 0,
        "model_args": {"embed_dim": 48, "depth": 1}}},
}
# fmt: on
SMALL = {key: size for size, keys in SIZES.items() for key in keys.split()}
UNCALLED = "_adapter_list."  # each Zamba2 layer holds all layers' blocks, and calls only its own
LARGEST = 4e8  # parameters


def shrunk(settings: dict) -> dict:
    layers, result = settings.get("num_hidden_layers"), {}
    for key, value in settings.items():
        if key in SMALL and (type(value) is int or (value is None and key in NEEDED)):
            result[key] = SMALL[key]
        elif key.endswith("_config") and isinstance(value, dict) and key != "per_layer_config":
            result[key] = shrunk(value)
        elif key in ("bos_token_id", "eos_token_id", "pad_token_id"):
            result[key] = ID["<pad>" if "pad" in key else "<|endoftext|>"]
        elif isinstance(value, list) and len(value) == layers:  # keep each kind of layer
            kinds = [each for at, each in enumerate(value) if each not in value[:at]]
            result[key] = (kinds * 4)[:4]
        elif key in ("sliding_window", "sliding_window_size", "attention_chunk_size"):
            result[key] = 16  # shorter than the examples, so that it matters
        elif key == "initializer_range":
            result[key] = 0.1  # large enough for a wrong mask to show in the loss
        elif key == "logits_scaling":
            result[key] = 2.0
        elif key == "vision_feature_layer" and isinstance(value, list):
            result[key] = [0] * len(value)
        elif key == "vocabulary_map":
            result[key] = {"<image>": ID["<image>"], "<|extra_200|>": ID["<eoi>"]}
        elif key == "max_position_embeddings" and value:
            result[key] = max(value, 1024)  # RoBERTa's positions begin after the pad id
        elif ("drop" in key or "jitter" in key) and isinstance(value, float):
            result[key] = 0.0
        elif key == "mrope_section":
            continue
        elif key not in ("qk_head_dim", "per_layer_config", "attention_layers"):
            result[key] = value
    return result


def shallow(settings: dict) -> dict:
    """Towers at their own widths, with one layer each."""
    parts = {key: shallow(value) for key, value in settings.items() if isinstance(value, dict)}
    return settings | parts | {key: 1 for key in DEPTHS if type(settings.get(key)) is int}


def declared(config) -> dict:
    """A config's settings, without those that its class works out from the others."""
    derived = {field.name for field in fields(config) if field.default is None} - SMALL.keys()
    settings = {key: value for key, value in config.to_dict().items() if key not in derived}
    parts = {key: getattr(config, key, None) for key in config.sub_configs}
    return settings | {key: declared(part) for key, part in parts.items() if part}


def tiny_configs(model_type: str) -> Iterator[dict]:
    """No one rule shrinks every family, so there are several to try."""
    default = transformers.CONFIG_MAPPING[model_type]()
    for read in (lambda config: config.to_dict(), declared):
        for section in (None, [2, 3, 3], [2, 1, 1]):
            settings = shrunk(read(default)) | WRAPPERS.get(model_type, {})
            text = settings.get("text_config") or settings
            text |= SPECIAL.get(model_type.removesuffix("_text"), {})
            text |= {"is_decoder": True} if "is_decoder" in text else {}
            if "qk_rope_head_dim" in text and "head_dim" in text:
                text["head_dim"] = text["qk_rope_head_dim"]
            if section:
                rope = text.get("rope_parameters") or ROPE
                text["rope_parameters"] = rope | {"mrope_section": section}
            yield settings
            if text is not settings:
                yield shallow(read(default)) | {"text_config": text}


def write_tiny(model_type: str, folder: Path) -> None:
    errors = []
    for settings in tiny_configs(model_type):
        try:
            return write_model(transformers.CONFIG_MAPPING[model_type].from_dict(settings), folder)
        except Exception as error:  # noqa: BLE001
            errors.append(error)
    raise errors[0]


def write_model(config, folder: Path) -> None:
    if (count := meta_model(config).num_parameters()) > LARGEST:
        raise ValueError(f"it still has {count:,} parameters")
    torch.manual_seed(0)
    model = auto_class(config).from_config(config, dtype=torch.float32)
    for weight in model.parameters():  # zeros would keep gradients from some adapters
        if not weight.any():
            torch.nn.init.normal_(weight, std=0.02)
    model.generation_config = transformers.GenerationConfig(eos_token_id=ID["<|im_end|>"])
    model.save_pretrained(folder)
    family_tokenizer().save_pretrained(folder)
    stock_model(folder)(input_ids=torch.arange(9)[None], use_cache=False).logits.sum().backward()


@torch.no_grad()
def is_causal(folder: Path) -> bool:
    model, ids = stock_model(folder), torch.arange(5, 25)[None]
    changed = ids.where(ids < 20, ids + 50)
    first, second = (model(input_ids=each, use_cache=False).logits for each in (ids, changed))
    return torch.allclose(first[:, :15], second[:, :15], atol=1e-5)


def outcome(model_type: str, method: str, folder: Path) -> tuple[str, str]:
    try:
        default = transformers.CONFIG_MAPPING[model_type]()
        if reason := why_untrainable({}, default, own_code=False):
            return "refused", reason
        model_shape(next(tiny_configs(model_type)) | {"is_decoder": True})
    except Exception as error:  # noqa: BLE001
        if "decoder-only" in str(error):
            return "refused", str(error)
    try:
        write_tiny(model_type, folder / "model")
    except Exception as error:  # noqa: BLE001
        return "untested", repr(error)
    recipe = recipe_for(folder / "model", folder, method=method, train={"learning_rate": 2e-5})
    try:
        try:
            expected = planned(recipe)[1].choices.path
        except LaunchError as error:
            return "refused", str(error)
        assert is_causal(folder / "model"), "it sees later tokens"
        plan = train_here(recipe)
        assert_matches_stock(recipe, tolerance=1e-3)
        assert plan["path"] == expected, f"planned as {expected}, and trained as {plan['path']}"
        if method == "lora":
            final = recipe.output / "final"
            adapter = load_file(final / "adapter_model.safetensors")
            assert sum(map(torch.numel, adapter.values())) == plan["trained_parameters"], "count"
            idle = [name for name, x in adapter.items() if not x.any() and UNCALLED not in name]
            assert not idle, f"never trained: {idle[0]}"
            loaded = PeftModel.from_pretrained(stock_model(recipe.output / "base"), final)
            zero = [n for n, x in loaded.named_parameters() if "lora_B" in n and not x.any()]
            lost = [name for name in zero if UNCALLED not in name]
            assert not lost, f"PEFT does not load {lost[0]}"
    except Exception as error:  # noqa: BLE001
        return "WRONG", repr(error)
    return "right", plan["path"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model_types", nargs="*")
    parser.add_argument("--method", default="lora", choices=["lora", "full"])
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    every = modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.keys() | (
        modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES.keys()
    )
    totals: Counter[str] = Counter()
    for model_type in options.model_types or sorted(every):
        with tempfile.TemporaryDirectory() as folder:
            verdict, detail = outcome(model_type, options.method, Path(folder))
        totals[verdict] += 1
        print(f"{verdict:9}{model_type}: {' '.join(detail.split())[:240]}", flush=True)
    print(dict(totals))


if __name__ == "__main__":
    main()
