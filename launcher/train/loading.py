"""The model that a plan trains: its base, in the plan's precision, with any adapters."""

from pathlib import Path
from typing import Any

import torch
import transformers

from launcher.model.loader import attention_options, load_model, open_folder, refuse_missing
from launcher.model.skeleton import auto_class, drop_towers
from launcher.model.targets import nf4_weights, quantizable_linears
from launcher.model.weights import DTYPES
from launcher.plan.planner import Plan
from launcher.plan.weights import keeps_4bit
from launcher.preflight import rows_to_train
from launcher.train.adapters import add_adapters, rounds_experts
from launcher.train.engine.sharding import gathered, sharded_loading
from launcher.train.layers.experts import use_grouped_experts
from launcher.train.layers.int8 import Int8Linear
from launcher.train.objective import Objective


def load_objective(base: Path, plan: Plan, device: torch.device) -> Objective:
    recipe, shape, dtype = plan.job.recipe, plan.job.shape, DTYPES[plan.choices.precision]
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    if plan.choices.zero == 3:
        model = _load_sharded(base, plan, dtype)
    else:
        in_8_bits = quantizable_linears(shape.model) if plan.choices.int8 else {}
        model = load_model(
            base,
            dtype,
            device,
            trust_remote_code=recipe.trust_remote_code,
            keep_4bit=keeps_4bit(recipe),
            nf4=nf4_weights(shape, rounds_experts(recipe)) if recipe.method == "qlora" else None,
            convert=dict.fromkeys(in_8_bits, Int8Linear),
        )
    if recipe.method != "full":
        torch.manual_seed(recipe.train.seed)
        token_ids = rows_to_train(base)
        tables = [model.get_input_embeddings().weight, model.get_output_embeddings().weight]
        with gathered(dict.fromkeys(tables) if token_ids else []):  # PEFT copies their vectors
            model = add_adapters(model, shape, recipe, token_ids)
    use_grouped_experts(model)
    return Objective(model, dtype, plan.choices).to(device).train()


def _load_sharded(base: Path, plan: Plan, dtype: torch.dtype) -> Any:
    """Under ZeRO-3, where transformers gives each rank its part of every weight."""
    trust = plan.job.recipe.trust_remote_code
    config, stored = open_folder(base, trust)
    options = {"config": config, "dtype": dtype, "output_loading_info": True}
    options |= attention_options(config)
    with sharded_loading(plan):
        if plan.job.shape.quantization:  # transformers would not shard the files' own form
            tensors = {name: tensor.load().to(dtype) for name, tensor in stored.items()}
            model_class = type(plan.job.shape.model)
            model, loading = model_class.from_pretrained(None, state_dict=tensors, **options)
        else:
            model, loading = auto_class(config).from_pretrained(
                base.absolute(), trust_remote_code=trust, **options
            )
    drop_towers(model)
    refuse_missing(base, set(loading["missing_keys"]) & model.state_dict().keys())
    return model
