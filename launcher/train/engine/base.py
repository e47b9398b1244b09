"""What the loop asks of DeepSpeed's engine, whichever optimizer it drives."""

import logging
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from typing import Any

import deepspeed
import torch
from torch import Tensor, nn

from launcher.plan.planner import Plan
from launcher.train.engine.config import deepspeed_config
from launcher.train.engine.sharding import whole_shape
from launcher.train.layers.packing import MicroBatch
from launcher.train.objective import Objective

BETAS = (0.9, 0.999)
EPS = 1e-8

Read = Callable[[nn.Parameter, str], Tensor]  # one kind of a parameter's state, whole
ByKind = Iterator[tuple[str, Tensor]]  # drawn one at a time, so that a save needs little memory


class Engine(ABC):
    """Methods that touch the optimizer's state are collective: every rank must call them."""

    loss_scaler: Any  # DeepSpeed's, under fp16; else None

    def __init__(self, objective: Objective, plan: Plan, optimizer: torch.optim.Optimizer) -> None:
        self.objective, self.plan = objective, plan
        named = objective.named_parameters()
        self.trained = {name.removeprefix("model."): p for name, p in named if p.requires_grad}
        if not plan.job.recipe.run.deepspeed:  # a user's file may ask for DeepSpeed's logs
            deepspeed.utils.logger.setLevel(logging.ERROR)
        self.deepspeed, *_ = deepspeed.initialize(
            model=objective, optimizer=optimizer, config=deepspeed_config(plan)
        )

    @property
    @abstractmethod
    def updates(self) -> int:
        """Adam's own count, which leaves out skipped steps."""

    def accumulate(self, batch: MicroBatch, weight: float, is_last: bool) -> Tensor:
        """Add `weight` times the gradient of the batch's loss. Returns the loss, on the device."""
        self.deepspeed.set_gradient_accumulation_boundary(is_last)
        loss = self.deepspeed(batch)
        self.deepspeed.backward(loss * weight, scale_wrt_gas=False)
        if not is_last:
            self.deepspeed.step()  # it only counts the micro-batch
        return loss.detach()

    def squared_norm(self) -> Tensor | float:
        """This rank's share of the gradient's squared norm, if `update` needs it."""
        return 0.0

    @abstractmethod
    def update(self, learning_rate: float, squared_norm: float) -> float:
        """End the step. Returns the gradient norm before clipping; if infinite, nothing moved."""

    @abstractmethod
    def master(self, parameter: nn.Parameter) -> Tensor:
        """A trained parameter, whole and in fp32."""

    @abstractmethod
    def remainder(self, parameter: nn.Parameter) -> ByKind:
        """What must be added to 16-bit weights to get the master weights."""

    @abstractmethod
    def moments(self, parameter: nn.Parameter) -> ByKind:
        """Adam's moments, as this optimizer holds them."""

    @abstractmethod
    def restore(self, read: Read, updates: int) -> None:
        """Take the master weights and the moments from a checkpoint."""


def parameters_by_decay(objective: Objective, decay: float) -> list[tuple[float, list[Any]]]:
    """Matrices get weight decay. Biases and norm scales get none."""
    trained = [parameter for parameter in objective.parameters() if parameter.requires_grad]
    matrices = {p for p in trained if p is objective.adapters or len(whole_shape(p)) > 1}
    return [
        (decay, [parameter for parameter in trained if parameter in matrices]),
        (0.0, [parameter for parameter in trained if parameter not in matrices]),
    ]
