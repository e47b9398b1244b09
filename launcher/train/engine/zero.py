"""DeepSpeed's engine, set up from the plan, and one optimizer step on it."""

import json
import logging
from collections.abc import Iterable
from importlib.resources import files
from math import isfinite
from typing import Any

import deepspeed
import torch
from torch import Tensor, nn

from launcher.plan.memory import BUCKET_SIZE, GROUP_SIZE, STAGE_3_LIVE_SIZE, trains_in_fp32
from launcher.plan.planner import Plan
from launcher.train.layers.head import head_tensors
from launcher.train.layers.packing import MicroBatch
from launcher.train.objective import Objective

MOMENTS = ("exp_avg", "exp_avg_sq")
NO_CLIPPING = 1e30  # with 0, stage 0 would not measure the norm


def deepspeed_config(plan: Plan) -> dict[str, Any]:
    recipe, choices = plan.job.recipe, plan.choices
    config = json.loads(files("launcher").joinpath("configs/deepspeed.json").read_text())
    config["gradient_clipping"] = recipe.train.max_grad_norm or NO_CLIPPING
    bucket = min(BUCKET_SIZE, plan.job.trained + plan.job.trained % 2 + 2)
    zero = config["zero_optimization"]
    zero |= {
        "stage": choices.zero,
        "reduce_bucket_size": bucket,
        "allgather_bucket_size": GROUP_SIZE,
        "sub_group_size": GROUP_SIZE,
        "stage3_max_live_parameters": STAGE_3_LIVE_SIZE,
    }
    if choices.offload:
        zero["offload_optimizer"] = {"device": "cpu", "pin_memory": plan.pins_host_memory}
    if not trains_in_fp32(recipe, choices.precision, choices.zero):
        config[choices.precision]["enabled"] = True
        # With offload, DeepSpeed would keep the fp32 sums on the GPU, which defeats it.
        if not choices.offload:
            config["data_types"] = {"grad_accum_dtype": "fp32"}
    return config


class Engine:
    def __init__(self, objective: Objective, plan: Plan) -> None:
        self.objective = objective
        self.stage = plan.choices.zero
        named = objective.named_parameters()
        self.trained = {name.removeprefix("model."): p for name, p in named if p.requires_grad}
        groups = _parameter_groups(objective, plan.job.recipe.train.weight_decay)
        self.adam = torch.optim.AdamW(groups, betas=(0.9, 0.999), eps=1e-8, fused=True)
        if self.stage == 0:
            self.adam.register_step_pre_hook(self._skip_if_not_finite)
        if self.stage == 3 and plan.choices.path != "general":
            # The chunked loss reads these without calling the module that owns them.
            for tensor in head_tensors(objective.language_model.get_output_embeddings())[:3]:
                if isinstance(tensor, nn.Parameter):
                    deepspeed.zero.register_external_parameter(objective, tensor)
        deepspeed.utils.logger.setLevel(logging.ERROR)
        self.deepspeed, *_ = deepspeed.initialize(
            model=objective, optimizer=self.adam, config=deepspeed_config(plan)
        )
        # DeepSpeed looks for Adam's state once, when only the first group would have made its own.
        for group in self.adam.param_groups:
            for master in group["params"]:
                moments = {kind: torch.zeros_like(master) for kind in MOMENTS}
                self.adam.state[master] = {"step": master.new_zeros(()), **moments}

    def accumulate(self, batch: MicroBatch, weight: float, is_last: bool) -> Tensor:
        """Add `weight` times the gradient of the batch's loss. The last one also updates."""
        self.deepspeed.set_gradient_accumulation_boundary(is_last)
        loss = self.deepspeed(batch)
        # DeepSpeed averages gradients over ranks, and the step's loss is a sum over them.
        self.deepspeed.backward(loss * (weight * self.deepspeed.world_size), scale_wrt_gas=False)
        self.deepspeed.step()
        return loss.detach()

    def step(self, batches: list[MicroBatch], weight: float, learning_rate: float) -> Tensor:
        """One update. Returns this rank's summed loss, still on the device."""
        for group in self.adam.param_groups:
            group["lr"] = learning_rate
        losses = [self.accumulate(batch, weight, batch is batches[-1]) for batch in batches]
        return torch.stack(losses).sum()

    @property
    def grad_norm(self) -> float:
        """Before clipping. Infinite where the update was skipped for not being finite."""
        norm = float(self.deepspeed.get_global_grad_norm())
        return norm if self.deepspeed.was_step_applied() and isfinite(norm) else float("inf")

    @property
    def updates(self) -> int:
        """Adam's own count, which leaves out skipped steps."""
        return max((int(state["step"]) for state in self.adam.state.values()), default=0)

    @property
    def loss_scaler(self) -> Any:
        return self.deepspeed.optimizer.loss_scaler if self.deepspeed.fp16_enabled() else None

    def _skip_if_not_finite(self, *_: Any) -> None:
        """The ZeRO stages do this by themselves."""
        if not isfinite(self.deepspeed.get_global_grad_norm()):
            self.adam.zero_grad()


def _parameter_groups(objective: Objective, weight_decay: float) -> list[dict[str, Any]]:
    def decays(parameter: nn.Parameter) -> bool:
        return (
            parameter is objective.adapters
            or len(getattr(parameter, "ds_shape", parameter.shape)) > 1
        )

    trained = [parameter for parameter in objective.parameters() if parameter.requires_grad]
    return [
        {"params": group, "weight_decay": weight_decay if decay else 0.0}
        for decay in (True, False)
        for group in _in_groups(p for p in trained if decays(p) == decay)
    ]


def _in_groups(parameters: Iterable[nn.Parameter]) -> list[list[nn.Parameter]]:
    groups: list[list[nn.Parameter]] = []
    size = 0
    for parameter in parameters:
        size += (count := getattr(parameter, "ds_numel", parameter.numel()))
        if not groups or size > GROUP_SIZE:
            groups.append([])
            size = count
        groups[-1].append(parameter)
    return groups
