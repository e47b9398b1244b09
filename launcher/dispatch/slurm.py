"""Slurm's environment and commands: the allocation, the queue, submitting and requeueing."""

import os
import re
import signal
import subprocess
import sys
import time
from collections.abc import Sequence
from pathlib import Path

from launcher.dispatch.signals import Signals
from launcher.errors import LaunchError

SPECIAL_STEPS = 0xFFFFFFF0  # ids from here up are the batch script, extern and salloc's shell
ENDED = "BOOT_FAIL CANCELLED COMPLETED DEADLINE FAILED NODE_FAIL OUT_OF_MEMORY PREEMPTED TIMEOUT"
# Variables that would pass srun the sizes and GPU bindings meant for the job's own tasks.
TASK_SETTING = re.compile(r"S(LURM|RUN)_(\w+_PER_TASK|NTASKS_PER_(GPU|TRES)|(GPU|TRES)_BIND)")


def in_allocation() -> bool:
    return bool(os.environ.get("SLURM_JOB_ID"))


def in_step() -> bool:
    """Whether srun started this process."""
    step = os.environ.get("SLURM_STEP_ID", "")
    return step.isdecimal() and int(step) < SPECIAL_STEPS and "SLURM_STEP_NODELIST" in os.environ


def is_one_of_several_tasks() -> bool:
    """Whether srun started several tasks on a node. Of `srun --pty bash`, only one is in use."""
    if not in_step() or os.isatty(0):
        return False
    return max(tasks_per_node()) > 1


def tasks_per_node() -> list[int]:
    """Of this step. Slurm writes [4, 4, 2] as `4(x2),2`."""
    groups = re.findall(r"(\d+)(?:\(x(\d+)\))?", os.getenv("SLURM_STEP_TASKS_PER_NODE", "1"))
    return [int(tasks) for tasks, nodes in groups for _ in range(int(nodes or 1))]


def has_gpu_for_each_task(tasks_here: int) -> bool:
    """`SLURM_GPUS_ON_NODE` is the step's count in some releases, and the task's in others."""
    binding = os.environ.get("SLURMD_TRES_BIND") or os.environ.get("SLURM_TRES_BIND", "")
    bound = re.search(r"gpu:(verbose,)?(per_task|single:1\b)", binding)
    return bool(bound) or int(os.environ.get("SLURM_GPUS_ON_NODE", 0)) >= tasks_here


def is_submitted_job() -> bool:
    """Whether this is the job that `run.launcher: slurm` submitted."""
    return in_allocation() and "LAUNCH_SUBMITTED" in os.environ


def allocated_nodes() -> int:
    return int(os.environ.get("SLURM_JOB_NUM_NODES") or 1)


def allocated_gpus() -> int:
    """Over all nodes of the job, however they were asked for."""
    shown = ask("scontrol", "--details", "show", "job", os.environ["SLURM_JOB_ID"])
    totals = "".join(re.findall(r"\bJOB_GRES=(\S+)", shown))  # as in gpu:a100:8,tmpfs:100
    return sum(map(int, re.findall(r"\bgpu(?::[^:,]+)?:(\d+)\b(?![.:])", totals)))


def needs_srun() -> bool:
    """Whether the allocation is more than this machine. salloc's shell is on none of its nodes."""
    return in_allocation() and (allocated_nodes() > 1 or "SLURMD_NODENAME" not in os.environ)


def ask(*command: str, timeout: float | None = None) -> str:
    try:
        result = subprocess.run(
            command, capture_output=True, text=True, timeout=timeout, check=False
        )
    except FileNotFoundError as error:
        raise LaunchError(
            f"`{command[0]}` was not found. Run this on a machine with Slurm's commands, such as "
            "the cluster's login node, or set `run.launcher: torchrun`."
        ) from error
    if result.returncode:
        raise LaunchError(f"{command[0]} refused: {result.stderr.strip()}")
    return result.stdout.strip()


def first_address(node_list: str) -> str:
    """Slurm's names for nodes need not resolve, but `NodeAddr` does."""
    name = ask("scontrol", "show", "hostnames", node_list).split()[0]
    found = re.search(r"\bNodeAddr=(\S+)", ask("scontrol", "show", "node", name))
    return found[1] if found else name


def submit(script: Path) -> str:
    try:
        answer = ask("sbatch", "--parsable", str(script))
    except LaunchError as error:
        raise LaunchError(f"{error}\nThe script is {script}. Check `run.slurm`.") from error
    return answer.splitlines()[-1].split(";")[0]


def job_state(job: str) -> str | None:
    """PENDING, RUNNING and so on. None if the job has ended, or Slurm is not at hand to ask."""
    try:
        query = ("--noheader", "--states=all", "--format=%T", f"--jobs={job}")
        state = ask("squeue", *query, timeout=15)
    except (LaunchError, subprocess.TimeoutExpired):
        return None
    return state if state and state not in ENDED.split() else None


def srun_command(nodes: int, command: Sequence[str]) -> list[str]:
    """One task on each node, with all that the job has there."""
    start = ["srun", f"--nodes={nodes}", f"--ntasks={nodes}", "--ntasks-per-node=1"]
    # A step inherits the job's --gpus-per-task from Slurm's controller too, and not only from the
    # environment, unless it asks for GPUs in another way.
    per_task = "SLURM_GPUS_PER_TASK" in os.environ or "gpu" in os.getenv("SLURM_TRES_PER_TASK", "")
    if per_task and (gpus := allocated_gpus()):
        start.append(f"--gpus={gpus}")
    # A node that has saved exits with a status of its own, which must not kill one still saving.
    start += ["--cpu-bind=none", "--kill-on-bad-exit=0", "--wait=30", "--export=ALL", "--quiet"]
    return [*start, "--unbuffered", *command]


def run_on_nodes(command: Sequence[str], signals: Signals) -> int:
    """Run `command` once on each node of the allocation, and pass on a request to stop."""
    environment = {key: text for key, text in os.environ.items() if not TASK_SETTING.match(key)}
    try:
        srun = subprocess.Popen(
            srun_command(allocated_nodes(), command),
            env=environment,
            stdin=subprocess.DEVNULL,
            start_new_session=True,
        )
    except FileNotFoundError as error:
        raise LaunchError(
            "SLURM_JOB_ID is set and `srun` was not found. Put it on PATH, or unset SLURM_JOB_ID "
            "to train on this machine alone."
        ) from error
    told = False
    while srun.poll() is None:
        if signals.impatient:
            srun.terminate()
        elif signals.received and not told:
            srun.send_signal(signal.SIGUSR1)  # srun forwards this, whereas SIGTERM kills its tasks
            told = True
        time.sleep(0.05)
    return srun.returncode


def requeue_if_out_of_time(signals: Signals) -> None:
    """Requeue after the warning, or at the limit itself, but never after `scancel`."""
    job = os.environ["SLURM_JOB_ID"]
    shown = ask("scontrol", "show", "job", job).split()
    warned = signal.SIGUSR1 in signals.received and "JobState=RUNNING" in shown
    if "Requeue=1" in shown and (warned or "Reason=TimeLimit" in shown):
        print(f"Time is up, so job {job} goes back into the queue.", file=sys.stderr)
        ask("scontrol", "requeue", job)
