"""The first two stages: a recipe's model is checked, and its data tokenized."""

from pathlib import Path

from launcher.data import Dataset, prepare_data, refuse_missing_files
from launcher.export.formats import merge_for_training
from launcher.hub import locate
from launcher.inference.result import trained_folder
from launcher.model.adapter import find_base
from launcher.preflight import Diagnosis, inspect
from launcher.recipe import Recipe
from launcher.report.terminal import console
from launcher.run.folder import RunFolder


def read_sources(
    recipe: Recipe, data_folder: Path, *, download_weights: bool
) -> tuple[Diagnosis, Dataset]:
    """With `download_weights`, an adapter as `model` is merged into a folder beside the data."""
    refuse_missing_files(recipe.data)
    diagnosis = check_model(recipe, data_folder.with_name("merged") if download_weights else None)
    return diagnosis, tokenize(recipe, diagnosis, data_folder)


def tokenize(recipe: Recipe, diagnosis: Diagnosis, folder: Path) -> Dataset:
    return prepare_data(
        recipe.data,
        diagnosis.tokenizer,
        context_length=diagnosis.context_length,
        seed=recipe.train.seed,
        folder=folder,
        template_kwargs=recipe.tokenizer.chat_template_kwargs,
    )


def check_model(
    recipe: Recipe, merged: Path | None = None, *, avoid_torch: bool = False
) -> Diagnosis:
    """Check what `model` stands for: a model, a run's result, or an adapter on its base.

    Weights are fetched only if `merged` is given, which is where an adapter is merged.
    """

    def check(model: str | Path, tokenizer: str | None = recipe.tokenizer.path) -> Diagnosis:
        settings = recipe.tokenizer.model_copy(update={"path": tokenizer})
        return inspect(
            model,
            settings,
            trust_remote_code=recipe.trust_remote_code,
            download_weights=bool(merged),
            avoid_torch=avoid_torch,
        )

    run, folder = trained_folder(recipe.model)
    diagnosis = check(folder if run else recipe.model)
    if any(found.code == "adapter" and found.severity == "refuse" for found in diagnosis.findings):
        folder = folder if run else locate(recipe.model).folder
        if merged:
            console.print(f"Merging the adapter {recipe.model} into its base model.")
            merge_for_training(recipe.model, merged, recipe.trust_remote_code)
            diagnosis = check(merged)
        else:
            own = str(folder) if (folder / "tokenizer.json").is_file() else None
            base = find_base(folder, run.base if run else None)
            diagnosis = check(base, recipe.tokenizer.path or own)
    diagnosis.raise_if_refused()
    return diagnosis


def starts_from_result(recipe: Recipe, diagnosis: Diagnosis) -> bool:
    """Whether `model` stood for another folder, or for a part of a run."""
    folder = Path(recipe.model)
    return diagnosis.model != recipe.model or bool(RunFolder.containing(folder))


def hub_revision(diagnosis: Diagnosis) -> str | None:
    """The commit of a model from the Hub, which names its folder in the cache."""
    return None if Path(diagnosis.model).is_dir() else diagnosis.repair.folder.name
