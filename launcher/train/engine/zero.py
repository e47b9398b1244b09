"""The engine with DeepSpeed's own ZeRO optimizers: for exact AdamW on several ranks, and ZeRO-3."""

from collections.abc import Iterable
from math import inf, isfinite
from typing import Any

import deepspeed
import torch
from deepspeed.utils import (
    safe_get_full_fp32_param,
    safe_get_full_optimizer_state,
    safe_set_full_fp32_param,
    safe_set_full_optimizer_state,
)
from torch import Tensor, nn

from launcher.plan.memory import GROUP_SIZE
from launcher.plan.planner import Plan
from launcher.train.engine.base import BETAS, EPS, ByKind, Engine, Read, parameters_by_decay
from launcher.train.engine.compact import (
    MASTER,
    MOMENTS,
    OUTLIERS,
    REMAINDER,
    master_of,
    remainder_of,
)
from launcher.train.engine.ranks import Ranks
from launcher.train.engine.sharding import whole_shape
from launcher.train.layers.head import head_tensors
from launcher.train.layers.packing import MicroBatch, micro_batch
from launcher.train.objective import Objective


class ZeroEngine(Engine):
    def __init__(self, objective: Objective, plan: Plan, ranks: Ranks) -> None:
        self.stage, self.ranks = plan.choices.zero, ranks
        groups = [
            {"params": group, "weight_decay": decay}
            for decay, alike in parameters_by_decay(objective, plan.job.recipe.train.weight_decay)
            for group in _in_groups(alike)
        ]
        self.adam = torch.optim.AdamW(groups, betas=BETAS, eps=EPS, fused=True)
        if self.stage == 0:
            self.adam.register_step_pre_hook(self._skip_if_not_finite)
        if self.stage == 3 and plan.choices.path != "general":
            # The chunked loss reads these without calling the module that owns them.
            for tensor in head_tensors(objective.language_model.get_output_embeddings())[:3]:
                if isinstance(tensor, nn.Parameter):
                    deepspeed.zero.register_external_parameter(objective, tensor)
        super().__init__(objective, plan, self.adam)
        scales = self.deepspeed.fp16_enabled()
        self.loss_scaler = self.deepspeed.optimizer.loss_scaler if scales else None
        # DeepSpeed looks for Adam's state once, when only the first group would have made its own.
        for group in self.adam.param_groups:
            for master in group["params"]:
                moments = {kind: torch.zeros_like(master) for kind in MOMENTS}
                self.adam.state[master] = {"step": master.new_zeros(()), **moments}

    @property
    def updates(self) -> int:
        return max((int(state["step"]) for state in self.adam.state.values()), default=0)

    def accumulate(self, batch: MicroBatch, weight: float, is_last: bool) -> Tensor:
        # DeepSpeed averages gradients over ranks, and the step's loss is a sum over them.
        return super().accumulate(batch, weight * self.ranks.count, is_last)

    def update(self, learning_rate: float, squared_norm: float) -> float:
        for group in self.adam.param_groups:
            group["lr"] = learning_rate
        self.deepspeed.step()
        norm = float(self.deepspeed.get_global_grad_norm())
        return norm if self.deepspeed.was_step_applied() and isfinite(norm) else inf

    def master(self, parameter: nn.Parameter) -> Tensor:
        return safe_get_full_fp32_param(parameter) if self.stage else parameter.detach()

    def remainder(self, parameter: nn.Parameter) -> ByKind:
        if parameter.dtype == torch.float32:
            return
        master = self.master(parameter).cpu()  # the GPU may have no room for what follows
        weights = master.to(parameter.dtype)
        yield REMAINDER, (remainder := remainder_of(master, weights))
        index = (master_of(weights, remainder) != master).flatten().nonzero().squeeze(1)
        if len(index):
            yield from zip(OUTLIERS, (index, master.flatten()[index]), strict=True)

    def moments(self, parameter: nn.Parameter) -> ByKind:
        for kind in MOMENTS:
            if not self.updates:  # DeepSpeed cannot reach them yet
                yield kind, torch.zeros(whole_shape(parameter))
            elif self.stage:
                yield kind, safe_get_full_optimizer_state(parameter, kind)
            else:
                yield kind, self.adam.state[parameter][kind]

    @torch.no_grad()
    def restore(self, read: Read, updates: int) -> None:
        for parameter in self.trained.values():
            if self.stage:
                safe_set_full_fp32_param(parameter, read(parameter, MASTER))
            else:
                parameter.copy_(read(parameter, MASTER))
        # An empty step copies the master weights into the model, and makes the moments reachable.
        with torch.enable_grad():
            self.accumulate(micro_batch([], self.plan.choices.limits, self.ranks.device), 0.0, True)
        self.update(0.0, 0.0)
        for parameter in self.trained.values():
            for kind in MOMENTS:
                if self.stage:
                    safe_set_full_optimizer_state(parameter, read(parameter, kind), kind)
                else:
                    self.adam.state[parameter][kind].copy_(read(parameter, kind))
        for state in self.adam.state.values():
            state["step"].fill_(updates)

    def _skip_if_not_finite(self, *_: Any) -> None:
        """The ZeRO stages do this by themselves."""
        if not isfinite(self.deepspeed.get_global_grad_norm()):
            self.adam.zero_grad()


def _in_groups(parameters: Iterable[nn.Parameter]) -> list[list[nn.Parameter]]:
    groups: list[list[nn.Parameter]] = []
    size = 0
    for parameter in parameters:
        size += (count := whole_shape(parameter).numel())
        if not groups or size > GROUP_SIZE:
            groups.append([])
            size = count
        groups[-1].append(parameter)
    return groups
