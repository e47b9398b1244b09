"""A PEFT adapter: each of its tokens has an embedding row, in the adapter or in its base."""

from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from launcher.model.adapter import CONFIG
from launcher.model.headers import TensorInfo, list_tensors
from launcher.preflight.checks.tokenizer import check_tokenizer
from launcher.preflight.draft import Draft
from launcher.preflight.findings import Check, Findings, Refused
from launcher.preflight.folder import FolderFiles
from launcher.preflight.tables import EMBEDDING, find_table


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
        known = min(rows, check_tokenizer(FolderFiles.of(base), {}, Findings(), None).end)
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
            f"resized base in {CONFIG}, or train again."
        )
        raise Refused(Check.ADAPTER, entry, message)
