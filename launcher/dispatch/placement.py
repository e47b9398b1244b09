"""What this process is, from the environment that its starter gave it."""

import os
from dataclasses import dataclass

from launcher.dispatch import job, slurm
from launcher.errors import LaunchError
from launcher.recipe import Recipe

DEFAULT_PORT = 29500


@dataclass(frozen=True)
class Node:
    rank: int = 0
    count: int = 1
    host: str = "127.0.0.1"
    port: int = 0
    """0 is any free port."""


def is_worker() -> bool:
    """Whether a launcher of the user's own started this process as one rank."""
    return {"RANK", "LOCAL_RANK", "WORLD_SIZE"} <= os.environ.keys()


def is_placed() -> bool:
    """Whether the user has started one launch on each node."""
    return _number("NODE_RANK", "PET_NODE_RANK", "RANK") is not None or slurm.in_step()


def adopt_slurm_task() -> None:
    """`srun` with several tasks on a node starts ranks, as torchrun does."""
    if is_worker() or not slurm.in_step():
        return
    tasks, nodes = _number("SLURM_STEP_NUM_TASKS") or 1, _number("SLURM_STEP_NUM_NODES") or 1
    if tasks > nodes:
        host, port = _slurm_rendezvous()
        os.environ.update(
            RANK=os.environ["SLURM_PROCID"],
            LOCAL_RANK=os.environ["SLURM_LOCALID"],
            WORLD_SIZE=str(tasks),
            LOCAL_WORLD_SIZE=str(-(-tasks // nodes)),
            MASTER_ADDR=host if nodes > 1 else Node.host,
            MASTER_PORT=str(port),
        )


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


def spans_allocation() -> bool:
    """Whether this process must start a launch on each node of the allocation that it is in."""
    return slurm.needs_srun() and not is_placed()


def submits(recipe: Recipe) -> bool:
    return recipe.run.launcher == "slurm" and not slurm.in_allocation()


def world_size(recipe: Recipe, processes_here: int) -> int:
    """How many ranks a launch from this process will have."""
    adopt_slurm_task()
    if is_worker():
        return int(os.environ["WORLD_SIZE"])
    if submits(recipe):
        stated = recipe.run.processes
        return recipe.run.nodes * (job.gpus_per_node(recipe) or 1 if stated == "auto" else stated)
    nodes = slurm.allocated_nodes() if spans_allocation() else locate_node(recipe.run.nodes).count
    return processes_here * nodes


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
