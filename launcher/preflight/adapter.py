"""A PEFT adapter's folder: finding its base, and that the rows of its tokens exist somewhere."""

from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from launcher.hub import ADAPTER_ENTRIES
from launcher.model.headers import TensorInfo, list_tensors
from launcher.preflight.draft import Draft
from launcher.preflight.findings import Check, Findings, Json, Refused
from launcher.preflight.source import Source
from launcher.preflight.tables import EMBEDDING, find_table
from launcher.preflight.tokenizer_checks import check_tokenizer
from launcher.run.folder import RunFolder

ADAPTER_CONFIG = "adapter_config.json"
BASE_KEY = "base_model_name_or_path"


def adapter_entry(folder: Path) -> str:
    return next((name for name in ADAPTER_ENTRIES if (folder / name).exists()), ADAPTER_ENTRIES[0])


def find_base(folder: Path, adapter: Json) -> Path | None:
    """The base on this machine. A Hub id is not followed, since nobody here asked for it."""
    run, named = RunFolder.containing(folder), adapter.get(BASE_KEY)
    places = [run.base] if run else []
    if named and isinstance(named, str) and len(named) < 255 and "\0" not in named:
        places += [folder / named, Path(named)]
    return next((path.resolve() for path in places if (path / "config.json").is_file()), None)


def check_adapter_rows(
    adapter: Mapping[str, TensorInfo], entry: str, base: Path, draft: Draft
) -> None:
    """A token that the base lacks needs its row in the adapter, even if the row was a spare one."""
    tensors = list_tensors(base)
    embedding = find_table(tensors, EMBEDDING)
    if embedding is None:
        return
    rows, width = tensors[embedding].shape
    known = rows
    with suppress(Refused):  # the base need not have a tokenizer
        known = min(rows, check_tokenizer(Source.of(base), {}, Findings(), None).end)
    whole = any(t.shape[1:] == (width,) and t.shape[0] >= draft.end for t in adapter.values())
    some = any("trainable_tokens" in name for name in adapter)
    lost = [
        id_
        for id_ in range(known, draft.end)
        if id_ >= rows or (id_ in draft.needed_ids and not some)
    ]
    if lost and not whole:
        message = (
            f"The tokenizer has {len(lost)} tokens that the base model lacks, from "
            f"{draft.text_of(lost[0])!r} on, and the adapter does not store their rows. Name the "
            f"resized base in {ADAPTER_CONFIG}, or train again."
        )
        raise Refused(Check.ADAPTER, entry, message)
