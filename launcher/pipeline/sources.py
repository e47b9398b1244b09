"""A recipe's model and data, checked and tokenized."""

from pathlib import Path

from launcher.data import Dataset, prepare_data
from launcher.preflight import Diagnosis, inspect
from launcher.recipe import Recipe


def read_sources(
    recipe: Recipe, data_folder: Path, *, download_weights: bool
) -> tuple[Diagnosis, Dataset]:
    diagnosis = inspect(
        recipe.model,
        recipe.tokenizer,
        trust_remote_code=recipe.trust_remote_code,
        download_weights=download_weights,
    )
    diagnosis.raise_if_refused()
    dataset = prepare_data(
        recipe.data,
        diagnosis.tokenizer,
        context_length=diagnosis.context_length,
        seed=recipe.train.seed,
        folder=data_folder,
    )
    return diagnosis, dataset
