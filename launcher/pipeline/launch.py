"""`launch RECIPE`, from the command to its exit status.

A launch locks the run, prepares it (`prepare.py`), and has workers train it (`worker.py`). Its role
says where those workers come from. The stages are imported late, so that the workers, which are
started first, import torch meanwhile.
"""

import os

from launcher.dispatch import PYTHON, job, placement, slurm
from launcher.dispatch.link import Outcome
from launcher.dispatch.placement import Node, Role
from launcher.dispatch.signals import Signals, ignore_broken_stderr
from launcher.dispatch.workers import Workers, agent_command, start_workers
from launcher.errors import RESUMABLE
from launcher.files import write_whole
from launcher.pipeline import ending
from launcher.pipeline.request import Request
from launcher.plan.hardware import Hardware, detect_hardware, worker_environment
from launcher.report.terminal import console, stdout
from launcher.run.checkpoints import explain_write_errors
from launcher.run.lock import owning
from launcher.run.state import read_state, record_end, update_state

SUBMITTER_LEAVES_WITHIN = 60  # seconds: a job may start while its submitter still has the lock


def launch(request: Request) -> int:
    """Returns the exit status."""
    ignore_broken_stderr()
    role = placement.role(request.recipe)
    if role is Role.RANK:
        from launcher.pipeline.worker import work_for_another_launcher

        return work_for_another_launcher(request)
    signals = Signals()
    try:
        if role is Role.HEAD:
            status = _run_across_allocation(request, signals)
        elif role is Role.SUBMITTER:
            with signals.interrupting():
                return _submit(request)
        else:
            status = _run_node(request, signals)
    except KeyboardInterrupt:
        status = ending.conclude(request.run, Outcome("stopped"))
    if status == RESUMABLE and slurm.is_submitted_job() and not slurm.in_step():
        slurm.requeue_if_out_of_time(signals)
    return status


def node_command(request: Request) -> list[str]:
    return [*PYTHON, "-m", "launcher", *request.arguments]


def _run_node(request: Request, signals: Signals) -> int:
    recipe, run = request.recipe, request.run
    node = placement.locate_node(recipe.run.nodes)
    if "ACCELERATE_MIXED_PRECISION" in os.environ and recipe.run.processes == "auto":
        os.environ.setdefault("LOCAL_WORLD_SIZE", "1")  # `accelerate launch` was asked for just one
    hardware = detect_hardware(recipe)
    command = agent_command(recipe.run.launcher, node, hardware.processes, request.arguments)
    started = start_workers(command, hardware.processes, worker_environment(hardware))
    if node.rank:
        if request.looks_finished:
            return ending.say_finished_already(run)
        with started as workers:
            outcome = _supervise(workers, request, node, signals)
        return ending.conclude(run, outcome)

    with owning(run, SUBMITTER_LEAVES_WITHIN if slurm.is_submitted_job() else 1):
        # No workers are started for a run that is likely to have finished.
        if request.looks_finished and not _prepare(request, node, hardware, signals):
            return ending.say_finished_already(run)
        with started as workers:
            if not _prepare(request, node, hardware, signals):
                return ending.say_finished_already(run)
            outcome = _supervise(workers, request, node, signals)
        ending.record(run, outcome)
    return ending.conclude(run, outcome)


def _prepare(request: Request, node: Node, hardware: Hardware, signals: Signals) -> bool:
    with signals.interrupting():
        from launcher.pipeline.prepare import prepare

        ranks = hardware.processes * node.count
        return prepare(request, lambda prepared: prepared.plan(hardware, ranks))


def _supervise(workers: Workers, request: Request, node: Node, signals: Signals) -> Outcome:
    orders = {"recipe": request.recipe.model_dump(mode="json"), "run": str(request.run.path)}
    if node.count > 1:
        console.print(f"Node {node.rank} of {node.count} meets at {node.host}:{node.port}.")
    outcome = workers.supervise(
        orders, signals, lambda: ending.failures_elsewhere(request.run, node)
    )
    if outcome.kind == "killed" and signals.urgent:
        return Outcome("stopped")  # the save outlasted the grace period
    if outcome.failed and node.count > 1:
        return ending.cause_among_nodes(request.run, node, outcome)
    if node.count > 1 and workers.begun and not signals.impatient:
        workers.linger(60)  # node 0's torchrun serves the others until they have all ended
    return outcome


def _run_across_allocation(request: Request, signals: Signals) -> int:
    """Prepare here, then srun a launch on each node. The one on node 0 locks the run."""
    if not slurm.is_submitted_job():
        from launcher.pipeline.prepare import prepare

        with signals.interrupting(), owning(request.run):
            if not prepare(request, planner=lambda _: None):  # only the nodes can tell
                return ending.say_finished_already(request.run)
            record_end(request.run, "queued")
    before = read_state(request.run)
    status = slurm.run_on_nodes(node_command(request), signals)
    state = read_state(request.run)
    if status and state != before and state.phase == "failed":
        console.print(f"The run failed. {state.error}")  # so that it follows srun's own messages
        return 1 if status == RESUMABLE else status
    return RESUMABLE if status and signals.received else status


def _submit(request: Request) -> int:
    recipe, run = request.recipe, request.run
    job.job_script(recipe, run, 0)  # a bad option, or no Slurm, fails before anything is fetched
    slurm.ask("sbatch", "--version")

    from launcher.pipeline.planning import Prepared
    from launcher.pipeline.prepare import prepare

    with owning(run):
        if not prepare(request, Prepared.plan_for_job):
            return ending.say_finished_already(run)
        record_end(run, "stopped")  # unless the job is accepted
        with explain_write_errors(run):
            script = job.job_script(recipe, run, Prepared.from_run(recipe, run).checkpoint_bytes)
            run.logs.mkdir(exist_ok=True)
            write_whole(run.job_script, script.encode())
            number = slurm.submit(run.job_script)
            update_state(run, phase="queued", job=number)
    stdout.print(f"Submitted Slurm job {number}\nLog: {job.log_path(recipe, run, number)}")
    return 0
