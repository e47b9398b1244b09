"""Asking Slurm and telling it: the allocation, the queue, submitting and requeueing."""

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

SPECIAL_STEPS = 0xFFFFFFF0  # from here up, step ids stand for the batch, extern or salloc's shell
ENDED = "BOOT_FAIL CANCELLED COMPLETED DEADLINE FAILED NODE_FAIL OUT_OF_MEMORY PREEMPTED TIMEOUT"


def in_allocation() -> bool:
    return bool(os.environ.get("SLURM_JOB_ID"))


def in_step() -> bool:
    """Whether srun started this process."""
    step = os.environ.get("SLURM_STEP_ID", "")
    return step.isdecimal() and int(step) < SPECIAL_STEPS and "SLURM_STEP_NODELIST" in os.environ


def is_submitted_job() -> bool:
    """Whether this is the job that `run.launcher: slurm` submitted."""
    return in_allocation() and "LAUNCH_SUBMITTED" in os.environ


def allocated_nodes() -> int:
    return int(os.environ.get("SLURM_JOB_NUM_NODES") or 1)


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
    # A node that has saved exits with a status of its own, which must not kill one still saving.
    start += ["--cpu-bind=none", "--kill-on-bad-exit=0", "--wait=30", "--export=ALL", "--quiet"]
    return [*start, "--unbuffered", *command]


def run_on_nodes(command: Sequence[str], signals: Signals) -> int:
    """Run `command` once on each node of the allocation, and pass on a request to stop."""
    per_task = ("CPUS_PER_TASK", "GPUS_PER_TASK", "TRES_PER_TASK")  # sized for the user's tasks
    environment = {key: value for key, value in os.environ.items() if not key.endswith(per_task)}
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
