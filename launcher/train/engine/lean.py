"""The engine with the chunked optimizer: for one rank, for offload and for 8-bit moments."""

from math import inf, isfinite, sqrt

import torch
from deepspeed.runtime.fp16.loss_scaler import DynamicLossScaler
from torch import Tensor, nn

from launcher.plan.planner import Plan
from launcher.train.engine.adamw import ChunkedAdamW
from launcher.train.engine.base import ByKind, Engine, Read, parameters_by_decay
from launcher.train.engine.compact import MOMENTS, MOMENTS_8BIT, REMAINDER, WEIGHTS, master_of
from launcher.train.engine.offload import HostStore, Store
from launcher.train.engine.ranks import Ranks
from launcher.train.layers.packing import MicroBatch
from launcher.train.objective import Objective


class LeanEngine(Engine):
    def __init__(self, objective: Objective, plan: Plan, ranks: Ranks) -> None:
        job, choices = plan.job, plan.choices
        by_decay = parameters_by_decay(objective, job.recipe.train.weight_decay)
        groups = [{"params": group, "weight_decay": decay} for decay, group in by_decay if group]
        store = (HostStore if choices.offload and job.device == "gpu" else Store)(ranks.device)
        self.adam = ChunkedAdamW(groups, ranks, store, choices.optimizer == "adamw_8bit")
        super().__init__(objective, plan, self.adam)
        self.deepspeed.enable_backward_allreduce = False  # the optimizer reduces the gradients
        # It frees them too. DeepSpeed would walk every module for that, while the GPU waits.
        self.deepspeed.zero_grad = lambda: None
        self.loss_scaler = None
        if choices.precision == "fp16":
            self.loss_scaler = DynamicLossScaler(
                init_scale=2 ** job.deepspeed["fp16.initial_scale_power"],
                scale_window=job.deepspeed["fp16.loss_scale_window"],
                min_scale=job.deepspeed["fp16.min_loss_scale"],
                delayed_shift=job.deepspeed["fp16.hysteresis"],
                consecutive_hysteresis=False,
            )

    @property
    def updates(self) -> int:
        return self.adam.updates

    @property
    def _loss_scale(self) -> float:
        return self.loss_scaler.cur_scale if self.loss_scaler else 1.0

    def accumulate(self, batch: MicroBatch, weight: float, is_last: bool) -> Tensor:
        self.adam.in_last_micro_batch = is_last
        loss = super().accumulate(batch, weight * self._loss_scale, is_last)
        self.adam.store.join()
        return loss

    def squared_norm(self) -> Tensor:
        return self.adam.squared_norm()

    def update(self, learning_rate: float, squared_norm: float) -> float:
        norm = sqrt(squared_norm) / self._loss_scale if isfinite(squared_norm) else inf
        limit = self.plan.job.recipe.train.max_grad_norm or inf
        factor = min(1.0, limit / (norm + 1e-6)) / self._loss_scale  # as torch clips
        self.adam.gradient_factor = factor if isfinite(norm) and learning_rate else None
        for group in self.adam.param_groups:
            group["lr"] = learning_rate
        self.deepspeed.step()
        if self.loss_scaler:
            self.loss_scaler.update_scale(overflow=not isfinite(norm))
        return norm

    def master(self, parameter: nn.Parameter) -> Tensor:
        if parameter.dtype == torch.float32:
            return parameter.detach()
        return master_of(parameter.detach().cpu(), self._gather(parameter, REMAINDER))

    def remainder(self, parameter: nn.Parameter) -> ByKind:
        if parameter.dtype != torch.float32:
            yield REMAINDER, self._gather(parameter, REMAINDER)

    def moments(self, parameter: nn.Parameter) -> ByKind:
        for kind in MOMENTS_8BIT if self.adam.eight_bit else MOMENTS:
            yield kind, self._gather(parameter, kind)

    def _gather(self, parameter: nn.Parameter, kind: str) -> Tensor:
        whole = self.adam.gather(parameter, kind)
        return whole if kind in MOMENTS_8BIT else whole.view(parameter.shape)

    @torch.no_grad()
    def restore(self, read: Read, updates: int) -> None:
        for parameter in self.trained.values():
            for kind in self.adam.kinds(parameter):
                self.adam.scatter(parameter, kind, read(parameter, kind))
            parameter.copy_(read(parameter, WEIGHTS))
        self.adam.updates = updates
