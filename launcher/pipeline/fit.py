"""The plan for a prepared folder."""

from launcher.data import Dataset, open_data
from launcher.dispatch import job
from launcher.model.shape import ModelShape, shape_of_folder
from launcher.plan.hardware import Hardware, stated_hardware
from launcher.plan.planner import Plan, make_plan
from launcher.recipe import Recipe
from launcher.run.folder import RunFolder


def plan_here(recipe: Recipe, folder: RunFolder, hardware: Hardware, world_size: int) -> Plan:
    shape, dataset = shape_of_folder(folder.base, recipe.trust_remote_code), open_data(folder.data)
    return make_plan(recipe, shape, dataset, hardware, world_size)


def plan_for_job(recipe: Recipe, shape: ModelShape, dataset: Dataset) -> Plan | None:
    """What can be known on a login node: nothing, unless the recipe states the GPUs' memory."""
    job.refuse_without_gpus(recipe, shape.parameters)
    if recipe.run.gpu_memory == "auto":
        return None
    return plan_as_stated(recipe, shape, dataset, job.gpus_per_node(recipe), recipe.run.nodes)


def plan_as_stated(
    recipe: Recipe, shape: ModelShape, dataset: Dataset, gpus: int, nodes: int
) -> Plan:
    gpus = gpus or (1 if recipe.run.processes == "auto" else recipe.run.processes)
    hardware = stated_hardware(recipe, gpus)
    return make_plan(recipe, shape, dataset, hardware, hardware.processes * nodes)
