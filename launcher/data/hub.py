"""The files of one split of a Hub data set. No loading script is ever run."""

import re
from collections.abc import Sequence
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

import yaml
from huggingface_hub import dataset_info, errors, hf_hub_download, try_to_load_from_cache
from huggingface_hub.repocard import metadata_load

from launcher.data.formats.rows import DataFile
from launcher.data.paths import SPLIT_WORDS, in_order, is_data_file, named_for
from launcher.errors import LaunchError
from launcher.hub import explain_hub_errors

CARD = "README.md"
_SHARD = re.compile(r"-\d+-of-(\d+)")
_SHARDED_SPLIT = re.compile(r"data/(.+?)-\d{5}-of-\d{5}")


def hub_files(repository: str, config: str | None, splits: Sequence[str]) -> list[DataFile]:
    """Download the first of `splits` that exists, and no other."""
    with explain_hub_errors(repository, "dataset"):
        snapshot, listing, online = _open_repository(repository)
    data_files = in_order([name for name in listing if is_data_file(name)])
    if not data_files:
        raise LaunchError(
            f"{repository}: it holds no JSON, JSONL, CSV, TSV, Parquet or xlsx file. "
            "If a script loads it, save it with the `datasets` library and name that file."
        )
    try:
        by_split = _splits(data_files, _config(repository, snapshot / CARD, config))
    except (yaml.YAMLError, ValueError, LookupError, TypeError, AttributeError):
        raise LaunchError(
            f"{repository}: the `configs` in its {CARD} cannot be read. "
            f"Get the files with `hf download {repository} --repo-type dataset` and name them."
        ) from None
    names = next((by_split[split] for split in splits if by_split.get(split)), [])
    shards = _SHARD.search(names[0]) if names else None
    if not online and (not names or (shards and len(names) < int(shards[1]))):
        raise LaunchError(
            f"{repository}: the Hub cannot be reached, and the split `{splits[0]}` is not "
            "wholly in the cache. Run this once with a network, or name a local file."
        )
    if not names:
        present = [split for split in by_split if by_split[split]]
        raise LaunchError(
            f"{repository}: it has no split `{'` or `'.join(splits)}`, only {', '.join(present)}. "
            f"Name one as {repository}{f':{config}' if config else ''}@SPLIT."
        )
    with explain_hub_errors(repository, "dataset"):
        for name in names:
            if not (snapshot / name).exists():
                hf_hub_download(repository, name, repo_type="dataset", revision=snapshot.name)
    return [DataFile(f"{repository}/{name}", snapshot / name) for name in names]


def _open_repository(repository: str) -> tuple[Path, list[str], bool]:
    """Its folder in the cache, its files, and whether the Hub itself listed them."""
    try:
        info = dataset_info(repository, timeout=20)
    except (OSError, errors.HTTPError):
        for name in (CARD, ".gitattributes"):
            if isinstance(
                cached := try_to_load_from_cache(repository, name, repo_type="dataset"), str
            ):
                snapshot = Path(cached).parent
                return snapshot, [str(f.relative_to(snapshot)) for f in snapshot.rglob("*")], False
        raise
    listing = [sibling.rfilename for sibling in info.siblings or []]
    candidates = [name for name in (CARD, ".gitattributes") if name in listing] or listing
    if not candidates:
        return Path(), [], True
    # Asking by branch records its commit in the cache, where an offline run looks for it.
    first = Path(hf_hub_download(repository, candidates[0], repo_type="dataset"))
    return first.parents[candidates[0].count("/")], listing, True


def _config(repository: str, card: Path, wanted: str | None) -> dict[str, Any]:
    stated = (metadata_load(card) or {}).get("configs") if card.exists() else None
    configs = {
        str(entry["config_name"]): entry for entry in stated or [] if isinstance(entry, dict)
    }
    configs = configs or {"default": {}}
    marked = [name for name in configs if configs[name].get("default") or name == "default"]
    name = wanted or next(iter(configs if len(configs) == 1 else marked), None)
    if name not in configs:
        problem = f"it has no subset `{wanted}`" if wanted else "it has several subsets"
        raise LaunchError(
            f"{repository}: {problem}. Name one of {', '.join(list(configs)[:30])}, "
            f"as in {repository}:{next(iter(configs))}."
        )
    return configs[name]


def _splits(names: list[str], config: dict[str, Any]) -> dict[str, list[str]]:
    """The files of each split: as the card states them, or else by their names."""
    folder = f"{config['data_dir'].strip('/')}/" if config.get("data_dir") else ""

    def matching(patterns: str | list[str]) -> list[str]:
        patterns = [patterns] if isinstance(patterns, str) else patterns
        return [name for name in names if any(_matches(name, folder + p) for p in patterns)]

    if stated := config.get("data_files"):
        if isinstance(stated, list) and isinstance(stated[0], dict):
            return {entry["split"]: matching(entry["path"]) for entry in stated}
        return {"train": matching(stated)}
    names = matching("**")
    sharded: dict[str, list[str]] = {}
    for name in names:
        if found := _SHARDED_SPLIT.match(name.removeprefix(folder)):
            sharded.setdefault(found[1], []).append(name)
    named = {split: named_for(split, names) for split in SPLIT_WORDS}
    return sharded or (named if any(named.values()) else {"train": names})


def _matches(name: str, pattern: str) -> bool:
    pattern = pattern.removeprefix("./")
    if "**" in pattern:
        return fnmatchcase(name, pattern.replace("**/", "*"))
    return fnmatchcase(name, pattern) and name.count("/") == pattern.count("/")
