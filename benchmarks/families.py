"""Train every text-generating family of transformers at a tiny size, against a plain loop.

    python -m benchmarks.families [--method full] [MODEL_TYPE ...]

Each family is `right` on some path, `refused` before training, or `WRONG`. One whose default
config cannot be shrunk into a model that stock transformers runs is `untested`.
"""

import argparse
import tempfile
import warnings
from collections import Counter
from pathlib import Path

import torch
import transformers
from safetensors.torch import load_file
from transformers.models.auto import modeling_auto

from launcher.errors import LaunchError
from launcher.model.skeleton import auto_class, meta_model
from tests.families import ID, VOCAB_SIZE, family_tokenizer, stock_model
from tests.model.helpers import assert_matches_stock, recipe_for
from tests.train.harness import planned, train_here

# fmt: off
SIZES = {
    64: "hidden_size d_model n_embd n_embed embed_dim dim emb_dim embedding_size embedding_dim "
        "word_embed_proj_dim out_hidden_size lru_width attention_hidden_size projection_dim "
        "output_dim hidden_dim",
    96: "intermediate_size ffn_dim d_ff n_inner dff d_inner decoder_ffn_dim encoder_ffn_dim "
        "ffn_hidden_size intermediate_size_mlp dense_intermediate_size mlp_dim",
    32: "moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size "
        "expert_ffn_hidden_size moe_shared_expert_intermediate_size q_lora_rank kv_lora_rank "
        "o_lora_rank",
    16: "head_dim v_head_dim kv_channels global_head_dim linear_key_head_dim index_head_dim "
        "linear_value_head_dim hidden_size_per_layer_input mamba_d_state state_size chunk_size "
        "ssm_state_size mamba_chunk_size dim_head d_head attention_head_dim",
    8: "qk_rope_head_dim qk_nope_head_dim rotary_dim num_experts num_local_experts "
       "n_routed_experts moe_num_experts",
    4: "num_attention_heads n_head n_heads num_heads num_key_value_heads num_kv_heads "
       "decoder_attention_heads encoder_attention_heads attention_heads linear_num_key_heads "
       "linear_num_value_heads index_n_heads num_hidden_layers n_layer n_layers num_layers "
       "decoder_layers",
    2: "num_experts_per_tok moe_topk moe_k top_k_experts",
    1: "n_group topk_group n_groups first_k_dense_replace depth encoder_layers",
    0: "num_kv_shared_layers",
    VOCAB_SIZE: "vocab_size vocab_size_per_layer_input",
}
# fmt: on
SMALL = {key: size for size, keys in SIZES.items() for key in keys.split()}
LARGEST = 2e7  # parameters


def shrunk(settings: dict) -> dict:
    layers, result = settings.get("num_hidden_layers"), {}
    for key, value in settings.items():
        if key in SMALL and (type(value) is int or (value is None and "expert" in key)):
            result[key] = SMALL[key]
        elif key.endswith("_config") and isinstance(value, dict):
            result[key] = shrunk(value)
        elif key in ("bos_token_id", "eos_token_id", "pad_token_id"):
            result[key] = ID["<pad>" if "pad" in key else "<|endoftext|>"]
        elif isinstance(value, list) and len(value) == layers:  # keep each kind of layer
            kinds = [each for at, each in enumerate(value) if each not in value[:at]]
            result[key] = (kinds * 4)[:4]
        elif "drop" in key and isinstance(value, float):
            result[key] = 0.0
        elif key == "mrope_section":
            continue
        elif key not in ("qk_head_dim", "per_layer_config"):
            result[key] = value
    return result


def write_tiny(model_type: str, folder: Path) -> None:
    config_class = transformers.CONFIG_MAPPING[model_type]
    config = config_class.from_dict(shrunk(config_class().to_dict()))
    if (count := meta_model(config).num_parameters()) > LARGEST:
        raise ValueError(f"it still has {count:,} parameters")
    torch.manual_seed(0)
    model = auto_class(config).from_config(config, dtype=torch.float32)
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
        write_tiny(model_type, folder / "model")
    except Exception as error:  # noqa: BLE001
        return "untested", repr(error)
    recipe = recipe_for(folder / "model", folder, method=method, train={"learning_rate": 1e-4})
    try:
        try:
            planned(recipe)
        except LaunchError as error:
            return "refused", str(error)
        assert is_causal(folder / "model"), "it sees later tokens"
        plan = train_here(recipe)
        assert_matches_stock(recipe, tolerance=1e-3)
        if method == "lora":
            adapter = load_file(recipe.output / "final/adapter_model.safetensors")
            assert sum(map(torch.numel, adapter.values())) == plan["trained_parameters"], "count"
            idle = [name for name, tensor in adapter.items() if not tensor.any()]
            assert not idle, f"never trained: {idle[0]}"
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
