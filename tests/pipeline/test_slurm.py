"""Against a real two-node Slurm cluster, in a network namespace of its own."""

import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
from itertools import cycle
from pathlib import Path

import pytest

from launcher.errors import BAD_INPUT
from tests.pipeline.driver import LAUNCH, Launch, metrics, saved_steps, wait_until

SCRIPT = str(Path(__file__).with_name("cluster.sh"))
SLURM = ["recipe.yaml", "run.launcher=slurm"]
NEEDED = ("slurmctld", "slurmd", "sbatch", "munged", "ip", "unshare", "nsenter")
PATH = f"{os.environ['PATH']}:/usr/sbin:/sbin"


class Cluster:
    def __init__(self, folder):
        self.environment = {"SLURM_LAB_DIR": f"{folder}/slurm", "PATH": PATH}

    def control(self, *arguments, folder=None):
        command, environment = [SCRIPT, *map(str, arguments)], os.environ | self.environment
        result = subprocess.run(
            command, env=environment, cwd=folder, capture_output=True, text=True
        )
        assert result.returncode == 0, result.stderr
        return result.stdout

    def launch(self, folder, *arguments, before=(), status=0):
        command = [SCRIPT, "exec", *before, *LAUNCH]
        return Launch(folder, *arguments, command=command, **self.environment).ends_with(status)

    def submit(self, folder, *overrides):
        output = self.launch(folder, *SLURM, *overrides)
        job, log = re.search(r"Submitted Slurm job (\d+)\nLog: (.*)\n$", output).groups()
        return job, Path(log)

    def status(self, run):
        return json.loads(self.launch(run, "status", ".", "--json"))["state"]

    def shown(self, job):
        return self.control("exec", "scontrol", "show", "job", job)

    def has_ended(self, job):
        return job not in self.control("exec", "squeue", "-h", "-o", "%i").split()

    def until_step(self, job, run, step):
        is_due = cycle([False] * 19 + [True])  # asking Slurm costs far more than reading a file
        ended = lambda: next(is_due) and self.has_ended(job)  # noqa: E731
        wait_until(lambda: len(metrics(run)) >= step or ended(), 0.05)

    def until_ended(self, job):
        wait_until(lambda: self.has_ended(job), 1)
        return self.shown(job)


@pytest.fixture(scope="module")
def cluster():
    if missing := [name for name in NEEDED if not shutil.which(name, path=PATH)]:
        pytest.skip(f"needs Debian's slurm-wlm, munge and iproute2: no {missing[0]}")
    if os.geteuid() or subprocess.run(["unshare", "-n", "true"], capture_output=True).returncode:
        pytest.skip("needs root, and permission to make a network namespace")
    with tempfile.TemporaryDirectory() as folder:
        Path(folder).chmod(0o755)  # munge wants every folder above its socket open
        cluster = Cluster(folder)
        cluster.control("up", 2)
        yield cluster
        cluster.control("down")


def test_two_nodes_save_at_the_warning_requeue_and_match_one_process(
    cluster, project, assert_as_unbroken
):
    run = project / "a 'run' \"of\" $(touch gotcha) 100%j #1"
    comment = 'it\'s "$HOME" \\ #1 --exclusive'
    options = [
        f"output={run}",
        "run.nodes=2",
        "run.slurm.time=1:00:00",
        f"run.slurm.comment={comment}",
    ]
    planned = cluster.launch(project, "plan", *SLURM, *options)
    assert not run.exists()
    job, log = cluster.submit(project, *options)
    assert planned.endswith((run / "job.sbatch").read_text())
    shutil.rmtree(project / "model")
    (project / "data.jsonl").write_text("edited while the job waits")
    cluster.until_step(job, run, 3)
    cluster.control(
        "exec", "scancel", "--batch", "--signal=USR1", job
    )  # what --signal=B:USR1 sends
    shown = cluster.until_ended(job)
    assert "JobState=COMPLETED" in shown, log.read_text()
    assert "Restarts=1" in shown
    assert f"Comment={comment}" in shown
    assert re.search(
        r"Stopped with step (\d+) saved.*Resuming after step \1 ", log.read_text(), re.S
    )
    plan = json.loads((run / "plan.json").read_text())
    assert (plan["ranks"], plan["zero"]) == (2, 2)
    assert not (project / "gotcha").exists()
    assert_as_unbroken(run)


def test_a_queued_job_holds_its_folder_and_scancel_is_final(cluster, project):
    run, endless = project / "run", ["train.max_steps=100000", "checkpoint.every=100000"]
    job, log = cluster.submit(project, *endless, "run.slurm.hold=true")
    assert cluster.status(run) == "queued"
    assert f"scancel {job}" in cluster.launch(project, *SLURM, *endless, status=BAD_INPUT)
    cluster.control("exec", "scontrol", "release", job)
    cluster.until_step(job, run, 3)
    assert cluster.status(run) == "running"
    cluster.control("exec", "scancel", job)
    shown = cluster.until_ended(job)
    assert "JobState=CANCELLED" in shown
    assert "Restarts=0" in shown
    assert saved_steps(run) == [len(metrics(run))], log.read_text()
    assert cluster.status(run) == "stopped"


def test_a_real_failure_is_not_requeued(cluster, project):
    job, log = cluster.submit(project, "run.host_memory=2MB")  # which only the node can judge
    shown = cluster.until_ended(job)
    assert "JobState=FAILED" in shown
    assert "Restarts=0" in shown
    assert "does not fit" in log.read_text()
    assert cluster.status(project / "run") == "failed"


def test_mistakes_never_reach_the_queue(cluster, project):
    assert "none.jsonl" in cluster.launch(project, *SLURM, "data.path=none.jsonl", status=2)
    assert "does not fit" in cluster.launch(project, *SLURM, "run.gpu_memory=2MB", status=2)
    assert "partition" in cluster.launch(project, *SLURM, "run.slurm.partition=none", status=2)
    assert not cluster.control("exec", "squeue", "-h")


def test_an_allocation_of_the_users_own_is_used_whole(cluster, project, assert_as_unbroken):
    output = cluster.launch(project, *SLURM, before=["salloc", "--nodes=2", "--ntasks-per-node=2"])
    assert "Submitted" not in output
    assert json.loads((project / "run/plan.json").read_text())["ranks"] == 2
    assert_as_unbroken(project / "run")


NVIDIA_SMI = """#!/bin/sh
case $1 in
*driver_version*) echo 580.65.06 ;;
--query*) for i in 0 1 2 3; do echo "$i, GPU-$i, 80000, 9.0"; done ;;
esac
"""
PROBE = """
import json, os, sys
from launcher.dispatch import placement, slurm
from launcher.dispatch.signals import Signals
from launcher.plan.hardware import detect_hardware
from launcher.recipe import Recipe

recipe = Recipe(model="m", output="o", data={"path": "d"})
role = placement.role(recipe)
if role is placement.Role.HEAD:
    sys.exit(slurm.run_on_nodes([sys.executable, __file__], Signals()))
if role is placement.Role.RANK:
    os.environ |= placement.rank_environment()
found, gpus = detect_hardware(recipe), os.environ["CUDA_VISIBLE_DEVICES"].split(",")
local_rank = os.environ.get("LOCAL_RANK")
used = [gpus[int(local_rank)]] if local_rank else gpus[: found.processes]
assert found.processes <= found.gpus, "the planner would refuse this"
with open("used", "a") as file:
    file.write("".join(f"{os.environ['SLURMD_NODENAME']}:{gpu} " for gpu in used))
"""


@pytest.mark.parametrize(
    ("start", "gpus"),
    [
        ("sbatch --wait --ntasks-per-node=4 --gpus-per-task=1", (4, 4)),
        ("salloc --ntasks=6 --gpus-per-task=1", (4, 2)),
        ("salloc --gpus-per-node=4 --ntasks-per-gpu=1", (4, 4)),
        ("salloc --gres=gpu:3 --ntasks-per-node=3 --gpu-bind=single:1", (3, 3)),
        ("srun --ntasks-per-node=2 --gpus-per-task=1", (2, 2)),
        ("srun --ntasks-per-node=2 --gpus-per-node=2", (2, 2)),
    ],
)
def test_each_allocated_gpu_gets_exactly_one_worker(cluster, tmp_path, start, gpus):
    """Slurm allocates and binds stand-in devices, so this goes as far as the choice of a GPU."""
    scripts = {"nvidia-smi": NVIDIA_SMI, "probe.py": PROBE}
    scripts["job"] = f"#!/bin/sh\nPATH={tmp_path}:$PATH exec {sys.executable} probe.py\n"
    for name, text in scripts.items():
        (tmp_path / name).write_text(text)
        (tmp_path / name).chmod(0o755)
    cluster.control("exec", *start.split(), "--nodes=2", "./job", folder=tmp_path)
    expected = [f"n{node + 1}:{gpu}" for node, count in enumerate(gpus) for gpu in range(count)]
    assert sorted((tmp_path / "used").read_text().split()) == expected


def test_srun_with_a_task_for_each_gpu_trains(cluster, project, assert_as_unbroken):
    srun = ["srun", "--ntasks=2", "--gpus-per-task=1"]
    assert "nanobind" not in cluster.launch(project, "recipe.yaml", before=srun)
    assert json.loads((project / "run/plan.json").read_text())["ranks"] == 2
    assert_as_unbroken(project / "run")
