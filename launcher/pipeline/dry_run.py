"""`launch plan`: what a launch would do. It starts nothing, fetches no weights, leaves no run."""

import shlex
import tempfile
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from launcher.data import show_summary
from launcher.dispatch import job, placement, slurm
from launcher.dispatch.placement import Node, Role
from launcher.dispatch.workers import agent_command
from launcher.errors import LaunchError
from launcher.pipeline.launch import node_command
from launcher.pipeline.planning import Prepared
from launcher.pipeline.request import Request
from launcher.pipeline.resume import matching_inputs
from launcher.pipeline.sources import read_sources
from launcher.plan.deepspeed_file import deepspeed_settings
from launcher.plan.display import show_plan
from launcher.plan.hardware import detect_hardware
from launcher.plan.planner import Plan
from launcher.report.terminal import console, printable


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
        print(printable(shlex.join(self.command)), flush=True)
        if self.script:
            console.print("Job script", style="bold")
            print(printable(self.script), end="")


def dry_run(request: Request) -> DryRun:
    deepspeed_settings(request.recipe)
    role = placement.role(request.recipe)
    if role is Role.SUBMITTER:
        job.options_of(request.recipe)  # a bad option fails before the data is read
    with tempfile.TemporaryDirectory() as scratch:
        prepared = _prepared(request, Path(scratch))
        show_summary(prepared.dataset)
        return _dispatch(request, role, prepared)


def _prepared(request: Request, scratch: Path) -> Prepared:
    """The run's own base and data if they serve this recipe, and otherwise its sources."""
    recipe, run = request.recipe, request.run
    with suppress(LaunchError):
        matching_inputs(recipe, run)
        if run.has_base:
            return Prepared.from_run(recipe, run)
    diagnosis, dataset = read_sources(recipe, scratch / "data", download_weights=False)
    return Prepared.from_sources(recipe, diagnosis, dataset)


def _dispatch(request: Request, role: Role, prepared: Prepared) -> DryRun:
    recipe, run = request.recipe, request.run
    stated = recipe.run.gpu_memory != "auto"
    if role is Role.SUBMITTER:
        script = job.job_script(recipe, run, prepared.checkpoint_bytes)
        return DryRun(prepared.plan_for_job(), ["sbatch", str(run.job_script)], script)
    if role is Role.HEAD:
        nodes = slurm.allocated_nodes()
        plan = prepared.plan_as_stated(0, nodes) if stated else None
        return DryRun(plan, slurm.srun_command(nodes, node_command(request)))
    if recipe.run.nodes > 1 and not placement.is_placed() and not slurm.in_allocation():
        node = Node(0, recipe.run.nodes, "MASTER_ADDR", placement.DEFAULT_PORT)
    else:
        node = placement.locate_node(recipe.run.nodes)
    hardware = detect_hardware(recipe)
    if stated and not hardware.gpus:
        plan = prepared.plan_as_stated(0, node.count)
    else:
        plan = prepared.plan(hardware, hardware.processes * node.count)
    command = agent_command(recipe.run.launcher, node, hardware.processes, request.arguments)
    return DryRun(plan, command)
