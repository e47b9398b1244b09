"""`launch plan`: what a launch would do. It starts nothing, fetches no weights, leaves no run."""

import shlex
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from launcher.data import Dataset, open_data, show_summary
from launcher.dispatch import job, placement, slurm
from launcher.dispatch.placement import Node
from launcher.dispatch.workers import agent_command
from launcher.model.shape import ModelShape, model_shape, shape_of_folder
from launcher.pipeline.changes import PREPARED_FROM, file_changes, setting_changes
from launcher.pipeline.fit import plan_as_stated, plan_for_job
from launcher.pipeline.launch import node_command
from launcher.pipeline.request import Request
from launcher.pipeline.sources import read_sources
from launcher.plan.display import show_plan
from launcher.plan.hardware import detect_hardware
from launcher.plan.planner import Plan, checkpoint_bytes, make_plan
from launcher.recipe import load_recipe
from launcher.report.terminal import console


@dataclass(frozen=True)
class DryRun:
    plan: Plan | None
    """None where it depends on nodes that are not at hand."""
    command: list[str]
    script: str | None = None

    def to_json(self) -> dict[str, Any]:
        choices = self.plan.to_json() if self.plan else {}
        return choices | {"command": shlex.join(self.command), "script": self.script}

    def show(self) -> None:
        if self.plan:
            show_plan(self.plan)
        else:
            console.print(
                "The plan is made inside the allocation. Set run.gpu_memory to see it now."
            )
        console.print("Command", style="bold")
        print(shlex.join(self.command), flush=True)
        if self.script:
            console.print("Job script", style="bold")
            print(self.script, end="")


def dry_run(request: Request) -> DryRun:
    if placement.submits(request.recipe):
        job.options_of(request.recipe)
    with tempfile.TemporaryDirectory() as scratch:
        shape, dataset = _shape_and_data(request, Path(scratch))
        show_summary(dataset)
        return _dispatch(request, shape, dataset)


def _shape_and_data(request: Request, scratch: Path) -> tuple[ModelShape, Dataset]:
    recipe, run = request.recipe, request.run
    if run.recipe.is_file() and run.base.is_dir() and run.data.is_dir():
        changed = setting_changes(load_recipe(run.recipe), recipe, run)
        if not any(key.startswith(PREPARED_FROM) for key in changed) and not file_changes(
            recipe, run
        ):
            return shape_of_folder(run.base, recipe.trust_remote_code), open_data(run.data)
    diagnosis, dataset = read_sources(recipe, scratch / "data", download_weights=False)
    code = diagnosis.repair.folder if recipe.trust_remote_code else None
    return model_shape(diagnosis.config, code), dataset


def _dispatch(request: Request, shape: ModelShape, dataset: Dataset) -> DryRun:
    recipe, run = request.recipe, request.run
    if placement.submits(recipe):
        script = job.job_script(recipe, run, checkpoint_bytes(recipe, shape))
        return DryRun(plan_for_job(recipe, shape, dataset), ["sbatch", str(run.job_script)], script)
    if placement.spans_allocation():
        nodes, stated = slurm.allocated_nodes(), recipe.run.gpu_memory != "auto"
        plan = plan_as_stated(recipe, shape, dataset, 0, nodes) if stated else None
        return DryRun(plan, slurm.srun_command(nodes, node_command(request)))
    if recipe.run.nodes > 1 and not placement.is_placed() and not slurm.in_allocation():
        node = Node(0, recipe.run.nodes, "MASTER_ADDR", placement.DEFAULT_PORT)
    else:
        node = placement.locate_node(recipe.run.nodes)
    hardware = detect_hardware(recipe)
    if recipe.run.gpu_memory != "auto" and not hardware.gpus:
        plan = plan_as_stated(recipe, shape, dataset, 0, node.count)
    else:
        plan = make_plan(recipe, shape, dataset, hardware, hardware.processes * node.count)
    command = agent_command(recipe.run.launcher, node, hardware.processes, request.arguments)
    return DryRun(plan, command)
