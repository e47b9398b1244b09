"""Loading the base model once, on its device and in its final dtype."""

from pathlib import Path
from typing import Any

import torch
import transformers
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, AutoConfig

from launcher.errors import LaunchError
from launcher.model.headers import list_tensors
from launcher.model.skeleton import auto_class, drop_towers
from launcher.model.weights import DTYPES, STORED, four_bit, read_tensor
from launcher.plan.planner import Plan
from launcher.preflight import rows_to_train
from launcher.train.adapters import add_adapters
from launcher.train.engine.sharding import gathered, sharded_loading
from launcher.train.objective import Objective

LARGE_TENSOR = 2**20  # bytes


def load_objective(base: Path, plan: Plan, device: torch.device) -> Objective:
    recipe, dtype = plan.job.recipe, DTYPES[plan.choices.precision]
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    options: dict[str, Any] = {"dtype": dtype, "trust_remote_code": recipe.trust_remote_code}
    if plan.job.shape.config.get("attn_logit_softcapping"):
        options["attn_implementation"] = "eager"  # the default, SDPA, leaves the cap out
    if recipe.method == "qlora":
        options["quantization_config"] = four_bit(dtype)
    if plan.choices.zero < 3:
        options["device_map"] = {"": device}
    plain = not (plan.choices.zero == 3 or recipe.method == "qlora" or recipe.trust_remote_code)
    with sharded_loading(plan):
        model, loading = _from_folder(base, options, convert_here=plain and device.type == "cpu")
    drop_towers(model)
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
        rows = rows_to_train(base)
        tables = [model.get_input_embeddings().weight, model.get_output_embeddings().weight]
        with gathered(dict.fromkeys(tables) if rows else []):  # PEFT copies the rows to train
            model = add_adapters(model, recipe.lora, rows)
    return Objective(model, dtype, plan.choices).to(device).train()


def _from_folder(base: Path, options: dict[str, Any], convert_here: bool) -> Any:
    """The model, and transformers' account of loading it.

    transformers maps all of the files while it converts them, which on a CPU doubles the peak.
    """
    options = options | {"output_loading_info": True}
    dtype, stored = options["dtype"], list_tensors(base)
    large = {name for name, info in stored.items() if info.nbytes >= LARGE_TENSOR}
    to_convert = {name for name in large if stored[name].dtype in ("F32", "F16", "BF16")}
    # A model that is more than a language model is left to transformers to take apart.
    config = AutoConfig.from_pretrained(base, trust_remote_code=options["trust_remote_code"])
    if (
        not convert_here
        or config.sub_configs
        or all(STORED[stored[name].dtype] == dtype for name in to_convert)
    ):
        return auto_class(config).from_pretrained(base.absolute(), **options)
    # All is allocated first, so that the copies being read leave no holes in the heap.
    tensors = {name: torch.empty(stored[name].shape, dtype=dtype) for name in to_convert}
    for name, tensor in tensors.items():
        tensor.copy_(read_tensor(stored[name]))
    tensors |= {name: read_tensor(stored[name]) for name in stored.keys() - to_convert}
    model_class = MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]
    return model_class.from_pretrained(None, config=config, state_dict=tensors, **options)
