"""All that happens once, on the CPU, before a worker holds a GPU. The caller owns the run."""

import os
import secrets
from dataclasses import replace
from pathlib import Path

from launcher.data import Dataset, open_data, show_summary
from launcher.dispatch import slurm
from launcher.errors import LaunchError
from launcher.files import discard, json_bytes, write_whole
from launcher.imports import require
from launcher.pipeline import changes
from launcher.pipeline.ending import forget_node_reports
from launcher.pipeline.planning import Planner, Prepared
from launcher.pipeline.request import Request
from launcher.pipeline.resume import (
    CannotResume,
    has_progress,
    holds_only_copy,
    is_same_unfinished_run,
    resume,
    total_steps,
)
from launcher.pipeline.sources import hub_revision, read_sources, starts_from_result
from launcher.plan.deepspeed_file import deepspeed_settings
from launcher.plan.planner import Plan
from launcher.preflight import Diagnosis, show, write_repaired
from launcher.recipe import Recipe
from launcher.report.terminal import console
from launcher.report.trackers import check_trackers
from launcher.run import ownership
from launcher.run.checkpoints import clear_drafts, explain_write_errors, prove_can_save
from launcher.run.folder import MERGED_ADAPTER, RunFolder
from launcher.run.inputs import Inputs, Stamp, read_inputs, tokens_digest, write_inputs
from launcher.run.state import read_state, record_end, update_state
from launcher.tokenizer import Tokenizer
from launcher.tokenizer.template import with_template_defaults

UNSTARTED = ("preparing", "queued")


def prepare(request: Request, planner: Planner) -> bool:
    """Make the run ready to train, or to carry on. False if it has finished already."""
    recipe, run = request.recipe, request.run
    if not request.looks_finished:
        _refuse_if_queued(run)
    try:
        if not request.looks_finished:
            _check_needs(recipe)
        with explain_write_errors(run):
            clear_drafts(run)
            discard(run.staging.path)
            steps = _resume_or_start(request, planner)
            if steps:
                _mark_running(run, steps)
    except LaunchError as error:
        # A started run keeps its phase, except in a Slurm job, where only `status` shows errors.
        if slurm.is_submitted_job() or read_state(run).phase in UNSTARTED:
            record_end(run, "failed", str(error))
        raise
    return bool(steps)


def _check_needs(recipe: Recipe) -> None:
    """Refuse at once what would otherwise fail after the download or the wait in a queue."""
    check_trackers(recipe.report)
    deepspeed_settings(recipe)
    if recipe.method == "qlora":
        require("bitsandbytes", "QLoRA")


def _resume_or_start(request: Request, planner: Planner) -> int:
    """Returns the run's total number of steps, or 0 if it has finished already."""
    recipe, run = request.recipe, request.run
    if request.overwrite and not is_same_unfinished_run(recipe, run):
        if not holds_only_copy(recipe, run):
            return _start(recipe, run, planner)
        prepared = replace(Prepared.from_run(recipe, run), optimizer=None)
        _check_disk(run, prepared, planner(prepared), afresh=True)
        ownership.clear_results(run)
    try:
        inputs = resume(recipe, run)
    except CannotResume:
        if has_progress(run) and not request.overwrite:
            raise
    else:
        if request.overwrite and has_progress(run):
            console.print("This recipe's run is unfinished, so it resumes in spite of --overwrite.")
        return _carry_on(inputs, run, planner) if inputs else 0
    return _start(recipe, run, planner)


def _carry_on(inputs: Inputs, run: RunFolder, planner: Planner) -> int:
    prepared = Prepared.from_run(inputs.recipe, run)
    _check_disk(run, prepared, planner(prepared))
    write_inputs(run, inputs)
    return total_steps(inputs.recipe, prepared.dataset)


def _start(recipe: Recipe, run: RunFolder, planner: Planner) -> int:
    """Build the base and data aside, and discard the old run only when the new one can start."""
    _refuse_sources_inside(recipe, run)
    staging = run.staging
    try:
        # Stamped first, so that an edit made while the data is read shows at the next launch.
        files = changes.source_files(recipe)
        stamps = {key: list(map(Stamp.of, files[key])) for key in files if key != "model"}
        diagnosis, dataset = read_sources(recipe, staging.data, download_weights=False)
        prepared = Prepared.from_sources(recipe, diagnosis, dataset)
        plan = planner(prepared)
        from_result = starts_from_result(recipe, diagnosis)
        if from_result or not diagnosis.repair.tensors:  # the weights are still to fetch or merge
            diagnosis, dataset = read_sources(recipe, staging.data, download_weights=True)
        diagnosis = _write_base(recipe, diagnosis, dataset, staging)
        stamps["model"] = list(map(Stamp.of, files["model"]))
        settings = changes.anchored(recipe, run).model_dump(mode="json")
        inputs = Inputs(
            settings,
            stamps,
            tokens_digest(staging.data),
            starts_from_result=from_result,
            revision=hub_revision(diagnosis),
        )
        _check_disk(run, prepared, plan, afresh=True)

        ownership.clear_run(run)
        write_whole(run.preflight, json_bytes(diagnosis.to_json()))
        write_inputs(run, inputs)
        # The base goes last: a launch that finds none starts again.
        for draft, folder in ((staging.data, run.data), (staging.base, run.base)):
            ownership.write_manifest(draft, folder)
            ownership.install(draft, folder)
    finally:
        discard(staging.path)
    show_summary(open_data(run.data))
    return total_steps(recipe, dataset)


def _write_base(
    recipe: Recipe, diagnosis: Diagnosis, dataset: Dataset, staging: RunFolder
) -> Diagnosis:
    just_merged = diagnosis.repair.folder.is_relative_to(staging.path)
    diagnosis = write_repaired(
        diagnosis,
        staging.base,
        used_ids=dataset.used_ids,
        sample_texts=dataset.sample_texts,
        link_weights=recipe.run.link_weights or just_merged,
    )
    diagnosis.raise_if_refused()
    show(diagnosis)
    if just_merged and (adapter := diagnosis.repair.folder / MERGED_ADAPTER).is_dir():
        adapter.replace(staging.base / MERGED_ADAPTER)
    if dataset.template_kwargs:  # so that the result answers in the mode that it was trained in
        tokenizer = with_template_defaults(Tokenizer.load(staging.base), dataset.template_kwargs)
        tokenizer.write(staging.base)
    return diagnosis


def _check_disk(
    run: RunFolder, prepared: Prepared, plan: Plan | None, afresh: bool = False
) -> None:
    recipe = prepared.recipe
    every = 1 if recipe.checkpoint.every == "auto" else recipe.checkpoint.every
    keep = min(recipe.checkpoint.keep, total_steps(recipe, prepared.dataset) // every + 1)
    best = 0
    if plan and prepared.dataset.eval and (afresh or not run.has_best):
        best = plan.job.trained * (plan.choices.width if recipe.method == "full" else 4)
    prove_can_save(run, (plan or prepared).checkpoint_bytes, keep, best, afresh)


def _mark_running(run: RunFolder, steps: int) -> None:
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


def _refuse_if_queued(run: RunFolder) -> None:
    job = read_state(run).job
    if job and job != os.environ.get("SLURM_JOB_ID") and (state := slurm.job_state(job)):
        inputs = read_inputs(run)
        if inputs and inputs.recipe.output != run.path:
            return  # the job trains the folder that this one was copied from
        raise LaunchError(
            f"{run.path}: is already in use by Slurm job {job}, which is {state.lower()}. "
            f"Wait for it, or stop it with `scancel {job}`."
        )


def _refuse_sources_inside(recipe: Recipe, run: RunFolder) -> None:
    for key, location in changes.local_paths(recipe):
        path = Path(location).resolve()
        if ownership.is_cleared(run, path) or (key == "model" and path == run.path):
            raise LaunchError(
                f"{key}: {location} lies in the run that starting again would replace. "
                "Name another `output`."
            )
