"""The third stage: the plan for a model and its data, on the hardware at hand or as stated."""

from collections.abc import Callable
from dataclasses import dataclass

from launcher.data import Dataset, open_data
from launcher.dispatch import job
from launcher.files import read_object
from launcher.model.shape import ModelShape, model_shape, shape_of_folder
from launcher.plan.hardware import Hardware, stated_hardware
from launcher.plan.job import Optimizer
from launcher.plan.memory import checkpoint_bytes
from launcher.plan.planner import Plan, make_plan
from launcher.preflight import Diagnosis
from launcher.recipe import Recipe
from launcher.run.checkpoints import saved_steps
from launcher.run.folder import RunFolder


@dataclass(frozen=True)
class Prepared:
    """What the earlier stages hand to the planner."""

    recipe: Recipe
    shape: ModelShape
    dataset: Dataset
    optimizer: Optimizer | None = None
    """That of the run's checkpoints, which `train.optimizer: auto` keeps."""

    @classmethod
    def from_sources(cls, recipe: Recipe, diagnosis: Diagnosis, dataset: Dataset) -> "Prepared":
        code = diagnosis.repair.folder if recipe.trust_remote_code else None
        return cls(recipe, model_shape(diagnosis.config, code), dataset)

    @classmethod
    def from_run(cls, recipe: Recipe, run: RunFolder) -> "Prepared":
        shape = shape_of_folder(run.base, recipe.trust_remote_code)
        optimizer = read_object(run.plan).get("optimizer", "adamw") if saved_steps(run) else None
        return cls(recipe, shape, open_data(run.data), optimizer)

    @property
    def checkpoint_bytes(self) -> int:
        """For when there is no plan yet. A job checks again once it knows its hardware."""
        return checkpoint_bytes(self.recipe, self.shape)

    def plan(self, hardware: Hardware, world_size: int) -> Plan:
        return make_plan(
            self.recipe, self.shape, self.dataset, hardware, world_size, self.optimizer
        )

    def plan_as_stated(self, gpus: int, nodes: int) -> Plan:
        """For GPUs that are not at hand, of the size that `run.gpu_memory` states."""
        processes = self.recipe.run.processes
        hardware = stated_hardware(self.recipe, gpus or (1 if processes == "auto" else processes))
        return self.plan(hardware, hardware.processes * nodes)

    def plan_for_job(self) -> Plan | None:
        """What can be known on a login node: nothing, unless the recipe states the GPUs' memory."""
        job.refuse_without_gpus(self.recipe, self.shape.parameters)
        if self.recipe.run.gpu_memory == "auto":
            return None
        return self.plan_as_stated(job.gpus_per_node(self.recipe), self.recipe.run.nodes)


type Planner = Callable[[Prepared], Plan | None]
"""Raises if the job cannot be trained. Returns None if only the nodes can tell."""


def plan_here(recipe: Recipe, run: RunFolder, hardware: Hardware, world_size: int) -> Plan:
    return Prepared.from_run(recipe, run).plan(hardware, world_size)
