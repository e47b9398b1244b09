"""What this process is to do, and where it stands among the nodes, from its environment."""

import os
from dataclasses import dataclass
from enum import Enum, auto

from launcher.dispatch import job, slurm
from launcher.errors import LaunchError
from launcher.plan.hardware import GPU_PER_TASK, detect_hardware
from launcher.recipe import Recipe

DEFAULT_PORT = 29500


@dataclass(frozen=True)
class Node:
    rank: int = 0
    count: int = 1
    host: str = "127.0.0.1"
    port: int = 0
    """0 is any free port."""


class Role(Enum):
    """A `NODE` starts workers, which get their orders from it and never read the command line."""

    RANK = auto()
    """Train as one rank. The user's own torchrun, accelerate or srun started them all."""
    HEAD = auto()
    """Start a launch on each node of the Slurm allocation that this process is in."""
    SUBMITTER = auto()
    """Prepare the run, and submit a Slurm job for it."""
    NODE = auto()
    """Start this machine's workers, and supervise them."""


def role(recipe: Recipe) -> Role:
    if _has_rank() or slurm.is_one_of_several_tasks():
        return Role.RANK
    if slurm.needs_srun() and not is_placed():
        return Role.HEAD
    if recipe.run.launcher == "slurm" and not slurm.in_allocation():
        return Role.SUBMITTER
    return Role.NODE


def _has_rank() -> bool:
    return {"RANK", "LOCAL_RANK", "WORLD_SIZE"} <= os.environ.keys()


def is_placed() -> bool:
    """Whether the user has started one launch on each node."""
    return _number("NODE_RANK", "PET_NODE_RANK", "RANK") is not None or slurm.in_step()


def rank_environment() -> dict[str, str]:
    """For a `RANK` that srun started: the variables that torchrun would have set."""
    if _has_rank():
        return {}
    tasks = slurm.tasks_per_node()
    tasks_here, local_rank = tasks[_number("SLURM_NODEID") or 0], _number("SLURM_LOCALID") or 0
    host, port = _slurm_rendezvous()
    variables = {
        "RANK": os.environ["SLURM_PROCID"],
        "LOCAL_RANK": str(local_rank),
        "WORLD_SIZE": str(sum(tasks)),
        "LOCAL_WORLD_SIZE": str(tasks_here),
        "MASTER_ADDR": host if len(tasks) > 1 else Node.host,
        "MASTER_PORT": str(port),
    }
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    if visible and slurm.has_gpu_for_each_task(tasks_here):
        # torch and DeepSpeed take LOCAL_RANK as an index into the GPUs that this task can see.
        variables |= {"LOCAL_RANK": str(local_rank % len(visible.split(","))), GPU_PER_TASK: "1"}
    return variables


def locate_node(nodes: int) -> Node:
    """This machine's place among `nodes`, unless the environment says how many there are."""
    rank = _number("NODE_RANK", "PET_NODE_RANK", "RANK")
    if rank is None and slurm.in_allocation():
        count = (_number("SLURM_STEP_NUM_NODES") or 1) if slurm.in_step() else 1
        if count == 1:
            return Node()
        return Node(_number("SLURM_NODEID") or 0, count, *_slurm_rendezvous())
    # Without LOCAL_RANK, RANK and WORLD_SIZE count nodes, as Kubernetes' operators set them.
    counted = ["WORLD_SIZE"] if "RANK" in os.environ else []
    count = _number("NNODES", "PET_NNODES", *counted) or nodes
    if count == 1 and not rank:
        return Node()
    host = os.environ.get("MASTER_ADDR") or os.environ.get("PET_MASTER_ADDR")
    if rank is None or not host:
        raise LaunchError(
            f"run.nodes: {count} nodes need NODE_RANK (0 to {count - 1}) and MASTER_ADDR (the "
            "address of node 0) set on each, or `run.launcher: slurm`."
        )
    if rank >= count:
        raise LaunchError(f"NODE_RANK is {rank}, and `run.nodes` is {count}. Ranks start at 0.")
    return Node(rank, count, host, _port() or DEFAULT_PORT)


def world_size(recipe: Recipe) -> int:
    """How many ranks a launch from this process will have."""
    match role(recipe):
        case Role.RANK:
            return int((os.environ | rank_environment())["WORLD_SIZE"])
        case Role.SUBMITTER:
            stated = recipe.run.processes
            per_node = job.gpus_per_node(recipe) or 1 if stated == "auto" else stated
            return per_node * recipe.run.nodes
        case Role.HEAD:
            if recipe.run.processes == "auto" and (gpus := slurm.allocated_gpus()):
                return gpus
            return detect_hardware(recipe).processes * slurm.allocated_nodes()
        case Role.NODE:
            return detect_hardware(recipe).processes * locate_node(recipe.run.nodes).count


def _slurm_rendezvous() -> tuple[str, int]:
    host = os.environ.get("MASTER_ADDR") or slurm.first_address(os.environ["SLURM_STEP_NODELIST"])
    # Every node derives the same port, below the ephemeral range and apart from other jobs'.
    spread = (_number("SLURM_JOB_ID") or 0) * 7 + (_number("SLURM_STEP_ID") or 0)
    return host, _port() or 20000 + spread % 9000


def _port() -> int | None:
    port = _number("MASTER_PORT", "PET_MASTER_PORT")
    if port and port > 65535:
        raise LaunchError(f"MASTER_PORT is {port}. Choose a port up to 65535.")
    return port


def _number(*names: str) -> int | None:
    for name in names:
        if text := os.environ.get(name):
            if not text.isdecimal():
                raise LaunchError(f"{name} is {text!r}. Set it to a whole number, or unset it.")
            return int(text)
    return None
