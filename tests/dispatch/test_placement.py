import os
from unittest.mock import patch

import pytest

from launcher.dispatch import slurm
from launcher.dispatch.link import Outcome, root_cause
from launcher.dispatch.placement import Node, Role, locate_node, rank_environment, role
from launcher.errors import LaunchError
from launcher.recipe import Recipe

RECIPE = Recipe(model="m", output="o", data={"path": "d"}, run={"launcher": "slurm"})
STEP = "SLURM_JOB_ID=5 SLURM_STEP_ID=0 SLURM_STEP_NODELIST=n1 SLURMD_NODENAME=n1 MASTER_ADDR=n1"


def environment(text):
    return patch.dict(os.environ, dict(pair.split("=") for pair in text.split()), clear=True)


@pytest.mark.parametrize(
    ("variables", "nodes", "expected"),
    [
        ("MASTER_ADDR=head MASTER_PORT=1", 1, Node(0, 1, "127.0.0.1", 0)),
        ("NODE_RANK=1 MASTER_ADDR=head", 2, Node(1, 2, "head", 29500)),
        ("PET_NODE_RANK=2 PET_NNODES=3 PET_MASTER_ADDR=h PET_MASTER_PORT=7", 1, Node(2, 3, "h", 7)),
        ("RANK=3 WORLD_SIZE=4 MASTER_ADDR=head MASTER_PORT=7", 1, Node(3, 4, "head", 7)),
        ("SLURM_JOB_ID=5 SLURM_JOB_NUM_NODES=1", 2, Node()),
    ],
)
def test_the_usual_settings_place_a_node(variables, nodes, expected):
    with environment(variables):
        assert role(RECIPE) is not Role.RANK
        assert locate_node(nodes) == expected


@pytest.mark.parametrize(
    "variables", ["", "NODE_RANK=0", "NODE_RANK=2 MASTER_ADDR=h", "NODE_RANK=a"]
)
def test_a_node_that_cannot_be_placed_is_told_what_to_set(variables):
    with environment(variables), pytest.raises(LaunchError, match="NODE_RANK"):
        locate_node(2)


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ("", Role.SUBMITTER),
        ("RANK=1 LOCAL_RANK=1 WORLD_SIZE=2", Role.RANK),
        ("SLURM_JOB_ID=5 SLURM_JOB_NUM_NODES=1", Role.HEAD),  # salloc, on the login node
        ("SLURM_JOB_ID=5 SLURM_JOB_NUM_NODES=1 SLURMD_NODENAME=n1", Role.NODE),
        ("SLURM_JOB_ID=5 SLURM_JOB_NUM_NODES=2 SLURMD_NODENAME=n1", Role.HEAD),
        (f"{STEP} SLURM_JOB_NUM_NODES=2 SLURM_STEP_TASKS_PER_NODE=1(x2)", Role.NODE),
        (f"{STEP} SLURM_STEP_TASKS_PER_NODE=2,1", Role.RANK),
    ],
)
def test_the_environment_decides_the_role(variables, expected):
    with environment(variables), patch("os.isatty", return_value=False):
        assert role(RECIPE) is expected


def test_an_interactive_shell_does_not_wait_for_sruns_other_tasks():
    with environment(f"{STEP} SLURM_STEP_TASKS_PER_NODE=4"), patch("os.isatty", return_value=True):
        assert role(RECIPE) is Role.NODE


@pytest.mark.parametrize(
    ("gpus", "local_rank", "own_gpu"),
    [
        ("CUDA_VISIBLE_DEVICES=0,1,2,3 SLURM_GPUS_ON_NODE=4", "3", True),
        ("CUDA_VISIBLE_DEVICES=2,3 SLURM_GPUS_ON_NODE=4", "1", True),
        ("CUDA_VISIBLE_DEVICES=0 SLURM_TRES_BIND=gres/gpu:per_task:1", "0", True),
        ("CUDA_VISIBLE_DEVICES=0 SLURM_GPUS_ON_NODE=1 SLURMD_TRES_BIND=gpu:single:4", "3", False),
    ],
)
def test_a_tasks_local_rank_names_a_gpu_that_it_can_see(gpus, local_rank, own_gpu):
    task = "SLURM_STEP_TASKS_PER_NODE=2(x2),4 SLURM_NODEID=2 SLURM_LOCALID=3 SLURM_PROCID=7"
    with environment(f"{STEP} {task} {gpus}"):
        found = rank_environment()
    assert (found["RANK"], found["WORLD_SIZE"], found["LOCAL_WORLD_SIZE"]) == ("7", "8", "4")
    assert (found["LOCAL_RANK"], "LAUNCH_GPU_PER_TASK" in found) == (local_rank, own_gpu)


@pytest.mark.parametrize(
    ("gres", "count"),
    [("gpu:8", 8), ("gpu:a100:4,gpu:v100:2,tmpfs:9", 6), ("gpu:1g.5gb:2", 2), ("gpu:4090:3", 3)],
)
def test_the_jobs_gpus_are_counted_whatever_their_type(gres, count):
    with environment("SLURM_JOB_ID=5"), patch.object(slurm, "ask", return_value=f"JOB_GRES={gres}"):
        assert slurm.allocated_gpus() == count


def test_srun_inherits_no_binding_that_newer_releases_of_slurm_export():
    job = "SLURM_JOB_ID=5 SLURM_JOB_NUM_NODES=2 SLURM_GPUS_ON_NODE=4"
    per_task = "SLURM_TRES_BIND=gres/gpu:per_task:1 SLURM_TRES_PER_TASK=gres/gpu:1"
    with (
        environment(f"{job} {per_task} SLURM_NTASKS_PER_GPU=1 SRUN_CPUS_PER_TASK=2"),
        patch.object(slurm, "ask", return_value="JOB_GRES=gpu:8"),
        patch("subprocess.Popen") as srun,
    ):
        slurm.run_on_nodes(["true"], signals=None)
    assert "--gpus=8" in srun.call_args.args[0]
    assert srun.call_args.kwargs["env"] == dict(pair.split("=") for pair in job.split())


def test_a_broken_collective_is_not_blamed_for_the_failure_that_broke_it():
    broken, full = Outcome("crash", "Connection closed", time=1), Outcome("mistake", "full", time=2)
    assert root_cause([broken, full]) is full
    assert root_cause([Outcome("crash", "later", time=3), broken]) is broken
