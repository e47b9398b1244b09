"""Loading the base model once, on its device and in its final dtype."""

from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers import AutoModelForCausalLM, BitsAndBytesConfig
from transformers.integrations import HfDeepSpeedConfig

from launcher.errors import LaunchError
from launcher.plan.planner import Plan
from launcher.preflight import rows_to_train
from launcher.train.adapters import add_adapters
from launcher.train.engine import deepspeed_config
from launcher.train.objective import Objective

DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}


def load_objective(base: Path, plan: Plan, device: torch.device) -> Objective:
    recipe, dtype = plan.job.recipe, DTYPES[plan.choices.precision]
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    options: dict[str, Any] = {"dtype": dtype, "trust_remote_code": recipe.trust_remote_code}
    if plan.job.shape.config.get("attn_logit_softcapping"):
        options["attn_implementation"] = "eager"  # the default, SDPA, leaves the cap out
    if recipe.method == "qlora":
        options["quantization_config"] = _four_bit(dtype)
    sharding = None
    if plan.choices.zero == 3:  # while this object lives, transformers loads each rank's part only
        sharding = HfDeepSpeedConfig(deepspeed_config(plan))
    else:
        options["device_map"] = {"": device}
    model, loading = AutoModelForCausalLM.from_pretrained(
        base.absolute(), output_loading_info=True, **options
    )
    del sharding
    for module in model.modules():
        # On some CPUs bitsandbytes repacks a weight for good when it is first evaluated.
        if hasattr(module, "support_avx512bf16_for_cpu"):
            module.support_avx512bf16_for_cpu = False
    if missing := sorted(loading["missing_keys"]):
        raise LaunchError(
            f"{recipe.model}: the weights lack {len(missing)} tensor(s) that config.json needs, "
            f"such as {missing[0]}, and these would start from noise. Download the model again."
        )
    if recipe.method != "full":
        torch.manual_seed(recipe.train.seed)
        model = add_adapters(model, recipe.lora, rows_to_train(base))
    return Objective(model, dtype, plan.choices).to(device).train()


def _four_bit(dtype: torch.dtype) -> BitsAndBytesConfig:
    if not find_spec("bitsandbytes"):
        raise LaunchError("method: qlora needs bitsandbytes. Run `pip install bitsandbytes`.")
    return BitsAndBytesConfig(
        load_in_4bit=True,
        bnb_4bit_quant_type="nf4",
        bnb_4bit_use_double_quant=True,
        bnb_4bit_compute_dtype=dtype,
    )
