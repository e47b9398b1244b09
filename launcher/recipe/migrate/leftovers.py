"""What is said about a setting that no converter reads."""

from collections.abc import Iterable
from fnmatch import fnmatch
from typing import Any

# Speed, memory, logging and loading, which launch settles itself. None alters the result.
NOT_NEEDED = """
    *_attention flash_attn* flash_optimum flex_attn* fused_attn_kernel attn_implementation *liger*
    cut_cross_entropy lora_*_kernel use_*kernels kernel_config experts_implementation tiled_mlp
    use_scattermoe use_sonicmoe tf32 torch_compile* gradient_checkpointing*
    *activation_checkpointing activation_offloading pad_to_* padding_free batch_flattening
    *num_workers batching_workers dataloader_* dataset_num_proc dataset_processes
    dataset_prepared_path skip_prepare_dataset overwrite_cache cache_dir model_type tokenizer_type
    processor_type use_fast_tokenizer tokenizer_use_fast strict ddp ddp_* is_*_derived_model
    local_rank do_eval plot_loss log_level logging_strategy run_name wandb_name *eval_batch_size
    eval_sample_packing eval_on_start remove_unused_columns resize_vocab device_map
    low_cpu_mem_usage experimental_skip_move_to_device auto_resume_from_checkpoints save_safetensors
    sample_backend max_new_tokens init_config hf_use_auth_token
"""
# The other tool has these on unless told otherwise, so switching one off changes its result.
ON_BY_DEFAULT = ("completion_only_loss", "double_quantization", "freeze_*", "shuffle_*")
ANSWERS_ONLY = "the targets here are every answer, and nothing else"
FROM_VOCABULARY = "special tokens are taken from the model's vocabulary and its chat template"
REASONS = {
    "*packing": "a step here is a number of examples, so with packing yours held more of them: "
    "raise train.global_batch_size to match",
    "train_on_*": ANSWERS_ONLY,
    "mask_history": ANSWERS_ONLY,
    "completion_only_loss": ANSWERS_ONLY,
    "load_in_8bit": "the base model stays in 16 bits; for less memory see `method: qlora` and "
    "`train.precision: int8`",
    "*_per_epoch": "intervals here are in steps: see train.eval_every and checkpoint.every",
    "load_best_model_at_end": "final/ is the last step's result, and best/ that of the lowest loss",
    "save_only_model": "checkpoints always hold the optimizer, so that they resume",
    "resume_from_checkpoint": "the same command always resumes its own run",
    "overwrite_output_dir": "pass --overwrite to discard a run",
    "*revision*": "the newest revision is used; download another and give its folder as `model`",
    "*hub*": "nothing is uploaded",
    "special_tokens": FROM_VOCABULARY,
    "*_token": FROM_VOCABULARY,
    "eot_tokens": FROM_VOCABULARY,
    "fsdp*": "sharding is by ZeRO; `run.zero: 3` shards the weights, as FSDP does",
    "dist_config": "sharding is by ZeRO; `run.zero: 3` shards the weights, as FSDP does",
    "*_parallel*": "ranks here are data parallel only",
    "adam_*": "AdamW has betas 0.9 and 0.999, and eps 1e-8",
    "*modules_to_save": "only adapters and the rows of new tokens are trained",
    "additional_target": "only adapters and the rows of new tokens are trained",
    "unfrozen_parameters": "`method: full` trains every weight of the language model",
    "mix_strategy": "data sets are joined and shuffled; give an entry of data.path a `weight`",
    "interleave_probs": "give each entry of data.path a `weight`: how often an epoch takes a row",
    "*_max_pixels": "only text is trained on",
}


def why_lost(key: str, value: Any) -> str | None:
    """None if leaving this setting out changes nothing in the result."""
    is_off = str(value).lower() in ("false", "none") and not _matching(key, ON_BY_DEFAULT)
    if is_off or _matching(key, NOT_NEEDED.split()):
        return None
    return REASONS.get(_matching(key, REASONS), "there is no such setting, so this is not done")


def _matching(key: str, patterns: Iterable[str]) -> str:
    return next((pattern for pattern in patterns if fnmatch(key, pattern)), "")
