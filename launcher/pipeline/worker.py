"""One rank, from its start to the training loop and back."""

import json
import os
import sys
import time
import traceback
from collections.abc import Callable
from contextlib import ExitStack
from importlib import import_module
from pathlib import Path
from typing import NoReturn

from launcher.dispatch.link import Link, Outcome
from launcher.dispatch.placement import rank_environment
from launcher.dispatch.rendezvous import Meeting
from launcher.dispatch.signals import Signals, die_with_parent, ignore_broken_stderr
from launcher.errors import RESUMABLE, LaunchError
from launcher.imports import keep_imports_offline, without_gc
from launcher.pipeline import ending
from launcher.pipeline.request import Request
from launcher.plan.hardware import detect_hardware, worker_environment
from launcher.recipe import Recipe
from launcher.run.checkpoints import explain_write_errors
from launcher.run.folder import RunFolder
from launcher.run.lock import owning
from launcher.run.state import read_state

SHARED_WITHIN = 90  # seconds: NFS may show a client an old folder for a minute


def work_for_our_launcher() -> NoReturn:
    """Under a launch of ours, which prepares the run and sends the recipe over the link."""
    die_with_parent()
    keep_imports_offline()
    signals = Signals()
    os.dup2(sys.stdout.fileno(), sys.stderr.fileno())  # torchrun's standard error is only a log
    ignore_broken_stderr()
    sys.stdout = sys.stderr
    link = Link()

    def work() -> Outcome:
        _import_loop()  # while the launcher prepares
        orders = link.orders()
        recipe, run = Recipe.model_validate(orders["recipe"]), RunFolder(Path(orders["run"]))
        agreed = _agree(Meeting(), recipe, run)
        link.begin()
        return _train(agreed, run, lambda: link.stop_requested() or bool(signals.received))

    outcome = _attempt(work)
    link.end(outcome)
    os._exit(0)  # the launcher has the outcome, and tearing down torch takes a second or hangs


def work_for_another_launcher(request: Request) -> int:
    """Under the user's own torchrun, accelerate or srun, where rank 0 prepares and owns the run."""
    os.environ.update(rank_environment())
    if "TORCHELASTIC_RUN_ID" in os.environ:
        die_with_parent()
    signals = Signals()
    recipe, run, first = request.recipe, request.run, os.environ["RANK"] == "0"
    with ExitStack() as stack:
        try:
            with signals.interrupting():
                os.environ.update(worker_environment(detect_hardware(recipe)))
                meeting = Meeting()
                if first:
                    stack.enter_context(owning(run))
                    if not _prepare(request):
                        return ending.say_finished_already(run)
                elif request.looks_finished:
                    return 0
                _import_loop()
                agreed = _agree(meeting, recipe, run)
        except KeyboardInterrupt:
            return RESUMABLE
        outcome = _attempt(lambda: _train(agreed, run, lambda: bool(signals.received)))
        if first:
            ending.record(run, outcome)
    if outcome.failed:
        _tell_torchrun(outcome.text)
        return ending.conclude(run, outcome)
    from torch.distributed import destroy_process_group

    destroy_process_group()
    # If another rank exited as resumable, torchrun would end rank 0 and blame that rank.
    return ending.conclude(run, outcome) if first else 0


def _import_loop() -> None:
    with without_gc(freeze=True):
        import_module("launcher.train.loop")


def _prepare(request: Request) -> bool:
    from launcher.pipeline.prepare import prepare

    hardware, ranks = detect_hardware(request.recipe), int(os.environ["WORLD_SIZE"])
    try:
        return prepare(request, lambda prepared: prepared.plan(hardware, ranks))
    except LaunchError as error:
        _tell_torchrun(str(error))
        raise


def _agree(meeting: Meeting, recipe: Recipe, run: RunFolder) -> Recipe:
    """Wait for rank 0, and check that this rank has the same recipe and the same folder."""
    from launcher.pipeline.changes import setting_changes
    from launcher.run.inputs import read_inputs

    if os.environ["RANK"] == "0":
        inputs = read_inputs(run)
        assert inputs, "the run is prepared"
        recipe = inputs.recipe  # with absolute paths, which hold from any folder
        meeting.announce(json.dumps([read_state(run).launch_id, recipe.model_dump(mode="json")]))
        return recipe
    heard = meeting.hear()
    if heard is None:
        raise LaunchError("Rank 0 ended before training began. Its output has the cause.")
    launch_id, values = json.loads(heard)
    agreed = Recipe.model_validate(values)
    if differences := setting_changes(agreed, recipe, run):
        listed = "; ".join(differences.values())
        raise LaunchError(
            f"This node's recipe differs from node 0's ({listed}). Give both the same."
        )
    deadline = time.monotonic() + SHARED_WITHIN
    while read_state(run).launch_id != launch_id:
        if time.monotonic() > deadline:
            raise LaunchError(
                f"output: {run.path} on {os.uname().nodename} is not the folder that node 0 "
                "prepared. Put `output` on a file system that all nodes share."
            )
        time.sleep(0.2)
    return agreed


def _train(recipe: Recipe, run: RunFolder, stop_requested: Callable[[], bool]) -> Outcome:
    from launcher.pipeline.planning import plan_here
    from launcher.plan.display import show_plan
    from launcher.train.loop import train

    plan = plan_here(recipe, run, detect_hardware(recipe), int(os.environ["WORLD_SIZE"]))
    if os.environ["RANK"] == "0":
        show_plan(plan)
    with explain_write_errors(run):
        return Outcome("finished" if train(recipe, run, plan, stop_requested) else "stopped")


def _attempt(work: Callable[[], Outcome]) -> Outcome:
    try:
        return work()
    except LaunchError as error:
        return Outcome("mistake", str(error))
    except Exception:  # noqa: BLE001 (whatever it is, it must be the last thing printed)
        return Outcome("crash", f"Rank {os.environ['RANK']} failed.\n{traceback.format_exc()}")


def _tell_torchrun(text: str) -> None:
    """torchrun ends its own report with what this file holds."""
    if path := os.environ.get("TORCHELASTIC_ERROR_FILE"):
        details = {"py_callstack": text, "timestamp": str(int(time.time()))}
        Path(path).write_text(json.dumps({"message": {"message": text, "extraInfo": details}}))
