"""A PEFT adapter's folder: finding its base, and that the rows of its tokens exist somewhere."""

from collections.abc import Mapping
from pathlib import Path

from launcher.preflight.draft import Draft
from launcher.preflight.findings import Check, Json, Refused
from launcher.preflight.hub import ADAPTER_ENTRIES
from launcher.preflight.tables import EMBEDDING, find_table
from launcher.preflight.weights import TensorInfo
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
    adapter: Mapping[str, TensorInfo], entry: str, base: Mapping[str, TensorInfo], draft: Draft
) -> None:
    embedding = find_table(base, EMBEDDING)
    if embedding is None or draft.end <= base[embedding].shape[0]:
        return
    rows, width = base[embedding].shape
    if not any(t.shape[1:] == (width,) and t.shape[0] >= draft.end for t in adapter.values()):
        message = (
            f"The tokenizer has {draft.end - rows} tokens past the base model's {rows:,} rows, from "
            f"{draft.text_of(rows)!r} on, and the adapter does not store their rows. Name the "
            f"resized base in {ADAPTER_CONFIG}, or train again."
        )
        raise Refused(Check.ADAPTER, entry, message)
