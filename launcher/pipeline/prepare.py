"""All that happens once, on the CPU, before a worker holds a GPU. The caller owns the run."""

import os
import secrets
from collections.abc import Callable
from pathlib import Path

from launcher.data import open_data, sample_with_mask, show_summary
from launcher.data.steps import Steps
from launcher.dispatch import slurm
from launcher.errors import LaunchError
from launcher.files import discard, json_bytes, write_whole
from launcher.imports import require
from launcher.model.adapter import set_base
from launcher.model.shape import shape_of_folder
from launcher.pipeline import changes
from launcher.pipeline.ending import forget_node_reports
from launcher.pipeline.request import Request
from launcher.pipeline.sources import read_sources
from launcher.plan.planner import checkpoint_bytes
from launcher.preflight import show, verify_unchanged, write_repaired
from launcher.recipe import Recipe, load_recipe, recipe_text
from launcher.report.page import write_page
from launcher.report.terminal import console
from launcher.report.trackers import check_trackers
from launcher.run.checkpoints import explain_write_errors, prove_can_save, saved_steps
from launcher.run.folder import RunFolder
from launcher.run.state import State, read_state, record_end, update_state

Check = Callable[[RunFolder], object]
UNSTARTED = ("preparing", "queued")


def prepare(request: Request, check_fit: Check) -> bool:
    """Make the run ready to train, or to carry on. False if it has finished already.

    `check_fit` is given a folder with the base and data, and raises if they cannot be trained.
    """
    run = request.run
    if not request.looks_finished:
        _refuse_if_queued(run)
    try:
        return _prepare(request, check_fit)
    except LaunchError as error:
        # Refusing a launch leaves the run as it was, unless nobody is there to see the refusal.
        if slurm.is_submitted_job() or (read_state(run) or State()).phase in UNSTARTED:
            record_end(run, "failed", str(error))
        raise


def _prepare(request: Request, check_fit: Check) -> bool:
    recipe, run = request.recipe, request.run
    check_trackers(recipe.report)
    if recipe.method == "qlora" and not request.looks_finished:
        require("bitsandbytes", "QLoRA")
    with explain_write_errors(run):
        before = load_recipe(run.recipe) if run.recipe.exists() and not request.overwrite else None
        if before and _can_reuse(before, recipe, run):
            set_base(run.base, run.final, run.best, *run.checkpoints.glob("step-*"))
            if run.final.is_dir():
                return False
            verify_unchanged(run.base)
            check_fit(run)
            write_whole(run.recipe, recipe_text(changes.anchored(recipe, run, before)).encode())
        else:
            _start_afresh(request, check_fit)
        steps = Steps(open_data(run.data).train, recipe.train, recipe.data.shuffle).total
        every = recipe.checkpoint.every
        keep = min(recipe.checkpoint.keep, steps // (1 if every == "auto" else every) + 1)
        prove_can_save(
            run, checkpoint_bytes(recipe, shape_of_folder(run.base, recipe.trust_remote_code)), keep
        )
        forget_node_reports(run)
        update_state(
            run,
            phase="running",
            launch_id=secrets.token_hex(8),
            host=os.uname().nodename,
            pid=os.getpid(),
            job=os.environ.get("SLURM_JOB_ID") if slurm.is_submitted_job() else None,
            total_steps=steps,
            error=None,
        )
    return True


def has_progress(run: RunFolder) -> bool:
    return bool(saved_steps(run)) or run.final.exists()


def write_report(run: RunFolder) -> None:
    try:
        write_page(run, sample_with_mask(run.data))
    except OSError as error:
        console.print(f"{run.report} could not be written: {error.strerror}.")


def _refuse_if_queued(run: RunFolder) -> None:
    job = (read_state(run) or State()).job
    if job and job != os.environ.get("SLURM_JOB_ID") and (state := slurm.job_state(job)):
        raise LaunchError(
            f"{run.path}: is already in use by Slurm job {job}, which is {state.lower()}. "
            f"Wait for it, or stop it with `scancel {job}`."
        )


def _can_reuse(before: Recipe, recipe: Recipe, run: RunFolder) -> bool:
    """Whether the run's base and data serve this recipe. Refuses a change that costs work."""
    settings = changes.setting_changes(before, recipe, run)
    stale = any(key.startswith(changes.PREPARED_FROM) for key in settings)
    if missing := [path for path in (run.base, run.data) if not path.is_dir()]:
        if has_progress(run) and not run.final.is_dir():
            raise LaunchError(
                f"{missing[0]}: is missing, and the run cannot resume without it. Put it back, or "
                "add --overwrite to start again."
            )
        stale, files = not run.final.is_dir(), []
    else:
        # A job trains on what was submitted, whatever becomes of the sources while it waits.
        files = [] if stale or slurm.is_submitted_job() else changes.file_changes(recipe, run)
    if has_progress(run) and (settings or files):
        listed = "".join(f"\n  {change}" for change in [*settings.values(), *files])
        raise LaunchError(
            f"{run.path}: holds a run that was started differently, so it cannot carry on. "
            f"These have changed:{listed}\nUndo that to resume, name another `output`, or add "
            "--overwrite to discard the run and start again."
        )
    return not (stale or files)


def _start_afresh(request: Request, check_fit: Check) -> None:
    """Build the base and data aside, and give up the old ones only when the new are known good."""
    recipe, run, staging = request.recipe, request.run, request.run.staging
    if has_progress(run) and not request.overwrite:
        raise LaunchError(
            f"{run.recipe}: is missing, so the run cannot be compared with this recipe. "
            "Put it back, or add --overwrite to start again."
        )
    _refuse_sources_inside(recipe, run)
    discard(staging.path)
    staging.path.mkdir()
    try:
        diagnosis, dataset = read_sources(recipe, staging.data, download_weights=True)
        diagnosis = write_repaired(
            diagnosis, staging.base, used_ids=dataset.used_ids, sample_texts=dataset.sample_texts
        )
        diagnosis.raise_if_refused()
        show(diagnosis)
        check_fit(staging)
        for path in _products(run):
            discard(path)
        staging.base.replace(run.base)
        staging.data.replace(run.data)
    finally:
        discard(staging.path)
    show_summary(open_data(run.data))
    write_whole(run.preflight, json_bytes(diagnosis.to_json()))
    update_state(run, digests=changes.digests(recipe))
    write_whole(
        run.recipe, recipe_text(changes.anchored(recipe, run)).encode()
    )  # marks it prepared


def _products(run: RunFolder) -> list[Path]:
    """What a run has made, results first. Any other file in its folder is the user's."""
    results = [run.final, run.checkpoints, run.metrics, run.evaluations, run.report, run.plan]
    trackers = [run.path / "tensorboard", run.path / "wandb-id"]
    return [*results, *trackers, run.recipe, run.job_script, run.base, run.data]


def _refuse_sources_inside(recipe: Recipe, run: RunFolder) -> None:
    for key, location in changes.local_sources(recipe):
        if any(Path(location).resolve().is_relative_to(path) for path in _products(run)):
            raise LaunchError(
                f"{key}: {location} lies in the run that starting again would replace. "
                "Name another `output`."
            )
