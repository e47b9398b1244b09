"""The files of one split of a Hub data set, as the `datasets` library chooses them."""

import re
import tempfile
from collections.abc import Sequence
from dataclasses import fields
from pathlib import Path
from typing import Any

from huggingface_hub import errors, get_cached_repo_tree, hf_hub_download, snapshot_download

from launcher.data.formats.rows import DataFile
from launcher.errors import LaunchError
from launcher.hub import explain_hub_errors

CARDS = ("README.md", ".huggingface.yaml")
FORMATS = ("json", "csv", "parquet", "arrow", "text")
# Options of a card that leave the rows as they are, or that our readers detect themselves.
HARMLESS_OPTIONS = {"name", "version", "description", "data_dir", "data_files", "features"}
HARMLESS_OPTIONS |= {"sep", "delimiter", "chunksize", "batch_size"}


def hub_files(repository: str, subset: str | None, splits: Sequence[str]) -> list[DataFile]:
    """Download the first of `splits` that exists, and no other. No loading script is run."""
    with explain_hub_errors(repository, "dataset"):
        snapshot = Path(
            snapshot_download(repository, repo_type="dataset", allow_patterns=list(CARDS))
        )
        try:
            tree = get_cached_repo_tree(repository, repo_type="dataset", revision=snapshot.name)
        except errors.CachedRepoTreeNotFoundError:
            raise _not_cached(repository, splits[0]) from None
    kind, by_split = _files_by_split(repository, subset, snapshot, [file.path for file in tree])
    names = next((by_split[split] for split in splits if by_split.get(split)), None)
    if not names:
        raise LaunchError(
            f"{repository}: it has no split `{'` or `'.join(splits)}`, only {', '.join(by_split)}. "
            f"Name one as {repository}{f':{subset}' if subset else ''}@SPLIT."
        )
    with explain_hub_errors(repository, "dataset"):
        try:
            for name in names:
                hf_hub_download(repository, name, repo_type="dataset", revision=snapshot.name)
        except errors.LocalEntryNotFoundError:
            raise _not_cached(repository, splits[0]) from None
    return [DataFile(f"{repository}/{name}", snapshot / name, kind == "text") for name in names]


def _not_cached(repository: str, split: str) -> LaunchError:
    return LaunchError(
        f"{repository}: the Hub cannot be reached, and the split `{split}` is not "
        "wholly in the cache. Run this once with a network, or name a local file."
    )


def _files_by_split(
    repository: str, subset: str | None, snapshot: Path, listing: list[str]
) -> tuple[str, dict[str, list[str]]]:
    """The data's format, and the files of each split.

    `datasets` decides by the card and the file names alone, so it is shown a folder of empty
    files. That needs no download, and gives the same answer offline.
    """
    import datasets

    by_hand = f"Get the files with `hf download {repository} --repo-type dataset` and name them."
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch).resolve() / "repository"
        folder.mkdir()
        for name in listing:
            if name != "dataset_infos.json" and not name.endswith((".py", ".zip")):
                if not (path := (folder / name).resolve()).is_relative_to(folder):
                    continue
                path.parent.mkdir(parents=True, exist_ok=True)
                path.write_bytes((snapshot / name).read_bytes() if name in CARDS else b"")
        try:
            builder = datasets.load_dataset_builder(str(folder), subset, cache_dir=scratch)
            by_split = {
                str(split): [str(Path(file).relative_to(folder)) for file in files]
                for split, files in builder.config.data_files.items()
            }
        except Exception as error:  # noqa: BLE001  A card can hold anything.
            raise LaunchError(f"{repository}: {_why(error, repository, subset, folder)}") from None
    kind = builder.info.builder_name
    if kind not in FORMATS:
        raise LaunchError(f"{repository}: it holds {kind} data, and only text can be trained on.")
    if options := _reading_options(builder.config):
        raise LaunchError(f"{repository}: its card sets {', '.join(options)}. {by_hand}")
    return kind, by_split


def _reading_options(config: Any) -> list[str]:
    usual = type(config)()
    names = (field.name for field in fields(config) if field.name not in HARMLESS_OPTIONS)
    return [name for name in names if getattr(config, name) != getattr(usual, name)]


def _why(error: Exception, repository: str, subset: str | None, folder: Path) -> str:
    text = str(error).replace(f"{folder}/", "").replace(str(folder), repository)
    if found := re.search(r"(?:Available|available configs): \[(.*?)\]", text):
        names = re.findall(r"'(.*?)'", found[1])[:30]
        problem = f"it has no subset `{subset}`" if subset else "it has several subsets"
        return f"{problem}. Name one of {', '.join(names)}, as in {repository}:{names[0]}."
    return (
        f"the `datasets` library finds no rows to read ({text[:200]}). If a script loads it or "
        f"it is zipped, get it with `hf download {repository} --repo-type dataset` and name a file."
    )
