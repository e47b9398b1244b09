"""Whether a recipe may carry on the run in its folder, and getting that run ready to."""

from dataclasses import replace

from launcher.data import Dataset, open_data
from launcher.data.steps import Steps
from launcher.dispatch import slurm
from launcher.errors import LaunchError
from launcher.files import discard
from launcher.model.adapter import set_base
from launcher.pipeline import changes
from launcher.pipeline.sources import read_sources
from launcher.preflight import verify_unchanged
from launcher.recipe import Recipe
from launcher.report.metrics import read_metrics
from launcher.report.terminal import console
from launcher.run.checkpoints import saved_steps
from launcher.run.folder import RunFolder
from launcher.run.inputs import Inputs, length_of, read_inputs, tokens_digest
from launcher.run.ownership import install, write_manifest
from launcher.run.results import is_finished

LENGTH_KEYS = ("train.epochs", "train.max_steps")
# These change the result, and may still be changed when resuming.
ADJUSTABLE = (*LENGTH_KEYS, "train.optimizer", "train.eval_every", "train.patience")
START_AGAIN = "add --overwrite to discard the run and start again"
STEPS_COMPARED = 50


class CannotResume(LaunchError):
    """The run would have to start again. That is done unasked only if it has no progress."""


def has_progress(run: RunFolder) -> bool:
    return bool(saved_steps(run)) or run.has_final


def total_steps(recipe: Recipe, dataset: Dataset) -> int:
    return Steps(dataset.train, recipe.train, recipe.data.shuffle).total


def is_same_unfinished_run(recipe: Recipe, run: RunFolder) -> bool:
    """Whether starting again could only reach the weights that resuming reaches."""
    if run.has_final or not saved_steps(run):
        return False
    try:
        inputs = matching_inputs(recipe, run)
    except LaunchError:
        return False
    return not inputs.extensions and not changes.setting_changes(inputs.recipe, recipe, run)


def holds_only_copy(recipe: Recipe, run: RunFolder) -> bool:
    """Whether a source is gone, and the run's base and data can stand in to start again."""
    try:
        inputs = read_inputs(run)
        _check_base(run)
    except LaunchError:
        return False
    if inputs is None:
        return False
    settings, files = (
        changes.setting_changes(inputs.recipe, recipe, run),
        changes.source_files(recipe),
    )
    return (
        any(len(files[key]) < len(stamps) for key, stamps in inputs.files.items())
        and not any(key.startswith(changes.PREPARED_FROM) for key in settings)
        and not changes.file_changes(inputs, recipe, run)
        and _intact_data(run, inputs) is not None
    )


def matching_inputs(recipe: Recipe, run: RunFolder) -> Inputs:
    """The run's record, if its base and data serve this recipe. Changes no file."""
    inputs = read_inputs(run)
    if inputs is None:
        raise CannotResume(
            f"{run.inputs}: is missing, and so is {run.recipe.name}, so the run cannot be compared "
            f"with this recipe. Put one of them back, or {START_AGAIN}."
        )
    settings = changes.setting_changes(inputs.recipe, recipe, run)
    if has_progress(run):
        settings = {key: text for key, text in settings.items() if key not in ADJUSTABLE}
    else:
        settings = {key: settings[key] for key in settings if key.startswith(changes.PREPARED_FROM)}
    # A job trains on what was submitted, whatever becomes of the sources while it waits.
    files = {} if slurm.is_submitted_job() else changes.file_changes(inputs, recipe, run)
    if settings or files:
        listed = "".join(f"\n  {change}" for change in (files | settings).values())
        copies = " ".join(f"{key}={changes.own_copy(key, run)}" for key in files)
        as_read = "" if settings else f" To resume with what the run read then, add `{copies}`."
        raise CannotResume(
            f"{run.path}: holds a run that was started differently, so it cannot carry on. "
            f"These have changed:{listed}\nUndo that to resume, name another `output`, or "
            f"{START_AGAIN}.{as_read}"
        )
    return inputs


def resume(recipe: Recipe, run: RunFolder) -> Inputs | None:
    """Check the run, and return the record for this launch. None if there is nothing to train."""
    inputs = matching_inputs(recipe, run)
    before = inputs.recipe
    set_base(run.base, run.final, run.best, *run.checkpoints.glob("step-*"))
    if is_finished(run) and length_of(before) == length_of(recipe):
        return None
    _check_base(run)
    recipe = changes.anchored(recipe, run, before)
    dataset = _intact_data(run, inputs) or _rebuild_data(recipe, run, inputs)
    old, new = total_steps(before, dataset), total_steps(recipe, dataset)
    if not has_progress(run):
        inputs = replace(inputs, extensions=0)
    elif new != old:
        _check_new_length(run, before, recipe, old, new)
        console.print(f"Training on, to step {new} in place of {old}.")
        inputs = replace(inputs, extensions=inputs.extensions + 1)
    elif is_finished(run):
        return None
    settings = recipe.model_dump(mode="json")
    return replace(inputs, settings=settings, tokens=inputs.tokens or tokens_digest(run.data))


def _check_base(run: RunFolder) -> None:
    if not run.has_base:
        raise CannotResume(
            f"{run.base}: is missing, and the run cannot resume without it. Put it back, or "
            f"{START_AGAIN}."
        )
    try:
        verify_unchanged(run.base)
    except LaunchError as error:
        raise CannotResume(str(error)) from error


def _check_new_length(run: RunFolder, before: Recipe, recipe: Recipe, old: int, new: int) -> None:
    changed = changes.setting_changes(before, recipe, run)
    if new < old:
        listed = "; ".join(changed[key] for key in LENGTH_KEYS if key in changed)
        raise CannotResume(
            f"{run.path}: holds a run of {old} steps, and this recipe has {new} ({listed}). A run "
            f"can be made longer, not shorter. `launch {run.recipe}` carries it on as it is. "
            f"Otherwise name another `output`, or {START_AGAIN}."
        )
    if not saved_steps(run):
        raise CannotResume(
            f"{run.path}: has no checkpoint, and so no optimizer state to train on from. To start "
            f"a new run from its result, set `model={run.path}` and name another `output`."
        )


def _intact_data(run: RunFolder, inputs: Inputs) -> Dataset | None:
    try:
        dataset = open_data(run.data)
    except LaunchError:
        return None
    return dataset if inputs.tokens in (None, tokens_digest(run.data)) else None


def _rebuild_data(recipe: Recipe, run: RunFolder, inputs: Inputs) -> Dataset:
    """Tokenize the source again with the run's own tokenizer. The result must be as it was."""
    console.print(f"{run.data} is missing or damaged, so it is made again from `data.path`.")
    own_tokenizer = {"tokenizer.path": None, "tokenizer.chat_template": "auto"}
    own_model = {"model": str(run.base), "tokenizer.add_tokens": []}
    recipe = changes.with_settings(recipe, {**own_tokenizer, **own_model})
    staging = run.staging
    try:
        _, dataset = read_sources(recipe, staging.data, download_weights=False)
        if inputs.tokens:
            same = tokens_digest(staging.data) == inputs.tokens
        else:
            same = _agrees_with_metrics(recipe, run, dataset)
        if not same:
            raise LaunchError("data.path: now gives other tokens than the run was trained on.")
        write_manifest(staging.data, run.data)
        install(staging.data, run.data)
    except LaunchError as error:
        raise CannotResume(
            f"{run.data}: is missing or damaged, and cannot be made again. {error}\n"
            f"Put that folder or its source back as it was, or {START_AGAIN}."
        ) from error
    finally:
        discard(staging.path)
    return open_data(run.data)


def _agrees_with_metrics(recipe: Recipe, run: RunFolder, dataset: Dataset) -> bool:
    """A run of format 1 has no checksum of its tokens, but it logged each step's target count."""
    steps = Steps(dataset.train, recipe.train, recipe.data.shuffle)

    def targets(step: int) -> int:
        examples = map(dataset.train.sequences, steps.examples(step))
        return sum(int(sequence.targets.sum()) for example in examples for sequence in example)

    logged = read_metrics(run)[-STEPS_COMPARED:]
    return bool(logged) and all(each["target_tokens"] == targets(each["step"]) for each in logged)
