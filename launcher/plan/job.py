"""What a plan is made from, and the choices that it makes."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Literal

from launcher.model.shape import ModelShape
from launcher.plan.batching import Limits
from launcher.plan.deepspeed_file import deepspeed_settings
from launcher.plan.hardware import Hardware
from launcher.plan.weights import trained_parameters
from launcher.plan.workload import Workload
from launcher.recipe import Recipe

ComputePath = Literal["fused", "packed", "general"]
Precision = Literal["bf16", "fp16", "fp32"]
Optimizer = Literal["adamw", "adamw_8bit"]


@dataclass(frozen=True)
class Choices:
    path: ComputePath
    precision: Precision
    zero: int
    offload: bool
    recomputed_layers: int
    offload_activations: bool
    share_prefixes: bool
    micro_batch_tokens: int
    micro_batch_keys: int
    head_chunk: int  # target tokens whose logits exist at once
    int8: bool = False  # frozen weights and their products; `precision` is the activations'
    graphs: bool = False  # whether the decoder is replayed as CUDA graphs
    micro_batch_sequences: int = 0  # a limit only with graphs
    optimizer: Optimizer = "adamw"

    @property
    def width(self) -> int:
        """Bytes in one element of an activation."""
        return 4 if self.precision == "fp32" else 2

    @property
    def limits(self) -> Limits:
        sizes, padded = (self.micro_batch_tokens, self.micro_batch_keys), self.path == "general"
        return Limits(*sizes, self.share_prefixes, padded, self.micro_batch_sequences)


@dataclass(frozen=True)
class Job:
    """All that a plan is made from."""

    recipe: Recipe
    shape: ModelShape
    workload: Workload
    hardware: Hardware
    world_size: int
    kept_optimizer: Optimizer | None = None  # what `auto` was when the run started

    @property
    def device(self) -> str:
        return "gpu" if self.hardware.gpus else "cpu"

    @property
    def fewest_micro_batches(self) -> int:
        stated = self.recipe.train.gradient_accumulation
        return 1 if stated == "auto" else stated

    @cached_property
    def deepspeed(self) -> dict[str, Any]:
        return deepspeed_settings(self.recipe)

    @cached_property
    def trained(self) -> int:
        return trained_parameters(self.recipe, self.shape)

    def changed(self, section: str, **settings: Any) -> "Job":
        """The job with other settings in one section of its recipe."""
        update = {section: getattr(self.recipe, section).model_copy(update=settings)}
        return replace(self, recipe=self.recipe.model_copy(update=update))
