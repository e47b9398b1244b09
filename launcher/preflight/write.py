"""Writing the sound folder, whole or not at all, and never through a link into the source."""

import fcntl
import os
import shutil
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from launcher.errors import LaunchError
from launcher.files import json_bytes, whole_folder
from launcher.model.companions import read_companions
from launcher.model.headers import ENTRIES
from launcher.model.reading import parse_json
from launcher.preflight.checks.embedding import EmbeddingPlan
from launcher.preflight.checks.tokenizer import compare_with_sentencepiece
from launcher.preflight.diagnosis import Diagnosis, Repair
from launcher.preflight.findings import Findings, Json
from launcher.preflight.proof import prove
from launcher.preflight.record import RECORD, Record, stamp
from launcher.preflight.tables import rewrite
from launcher.tokenizer.value import FILE_NAMES

FICLONE = 0x40049409  # Linux's request for a copy that shares blocks until either side is written


def write_repaired(
    diagnosis: Diagnosis,
    out: Path,
    *,
    used_ids: Iterable[int] = (),
    sample_texts: Sequence[str] = (),
) -> Diagnosis:
    """Write and prove the folder. Blank rows among `used_ids` are initialised too."""
    repair, out = diagnosis.repair, Path(out).expanduser().resolve()
    _check_target(diagnosis, out)
    draft = repair.draft
    findings = draft.findings = Findings(diagnosis.findings)
    rows = repair.rows
    if rows.tables:
        rows = rows.needing({int(id_) for id_ in used_ids}, draft)
    compare_with_sentencepiece(draft, sample_texts, "your data")
    try:
        with whole_folder(out) as folder, ThreadPoolExecutor(1) as pool:
            _write_small_files(repair, folder)
            # The weights are linked and hashed while transformers is being imported.
            weights = pool.submit(_write_weights, repair, rows, folder)
            prove(folder, repair.tokenizer, sample_texts, draft.overruled, findings)
            _write_record(repair, rows, folder, weights.result())
    except OSError as error:
        remedy = "Free some space, or choose another folder."
        raise LaunchError(f"{out}: cannot be written ({error.strerror}). {remedy}") from error
    return replace(diagnosis, findings=tuple(findings), outcome=replace(repair, rows=rows))


def _check_target(diagnosis: Diagnosis, out: Path) -> None:
    if not diagnosis.repair.tensors:
        raise LaunchError(f"{diagnosis.model}: the weights are not here. Download them first.")
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise LaunchError(
            f"{out}: it already exists, and nothing is overwritten. Name a new folder."
        )


def _write_small_files(repair: Repair, folder: Path) -> None:
    repair.tokenizer.write(folder)
    for name, settings in repair.settings_files.items():
        (folder / name).write_bytes(repair.source.to_bytes(name, settings))
    for name, content in read_companions(repair.folder).items():
        (folder / name).write_bytes(content)


def _write_weights(
    repair: Repair, rows: EmbeddingPlan, folder: Path
) -> dict[str, tuple[Json, Json]]:
    """Link or rewrite each file, and return its stamps: the source's, and the result's."""
    edits = rows.edits(repair.draft)
    edited = {repair.tensors[name].file for name in edits}
    stamps = {}
    for path in sorted({tensor.file for tensor in repair.tensors.values()}):
        target, before = folder / path.name, stamp(path)
        if path in edited:
            rewrite(path, target, repair.tensors, edits)
        else:
            link(path, target)
        stamps[path.name] = before, stamp(target) if path in edited else before
    if repair.entry.endswith(".json"):
        content = (repair.folder / repair.entry).read_bytes()
        index = parse_json(content)
        metadata = index.get("metadata")
        if rows.count > rows.stored or not isinstance(metadata, dict):  # transformers needs it
            grown = sum(t.tensor.nbytes // rows.stored for t in rows.tables.values())
            size = sum(tensor.nbytes for tensor in repair.tensors.values())
            index["metadata"] = {"total_size": size + grown * (rows.count - rows.stored)}
            content = json_bytes(index)
        (folder / repair.entry).write_bytes(content)
    return stamps


def link(source: Path, target: Path) -> None:
    """A reflink, else a hard link, else a copy. Any of them outlives the source."""
    source = source.resolve()
    with suppress(OSError), source.open("rb") as old, target.open("wb") as new:
        fcntl.ioctl(new, FICLONE, old.fileno())
        status = source.stat()
        os.utime(target, ns=(status.st_atime_ns, status.st_mtime_ns))
        return
    target.unlink(missing_ok=True)
    try:
        os.link(source, target)
    except OSError:
        shutil.copy2(source, target)


def _write_record(
    repair: Repair, rows: EmbeddingPlan, folder: Path, weights: dict[str, tuple[Json, Json]]
) -> None:
    small = [
        path for path in sorted(folder.iterdir()) if path.is_file() and path.name not in weights
    ]
    files = {path.name: stamp(path) for path in small} | {n: s[1] for n, s in weights.items()}
    read = sorted({*repair.settings_files, *FILE_NAMES, repair.entry, ENTRIES[0]} - weights.keys())
    source_files = {n: stamp(repair.folder / n) for n in read if (repair.folder / n).is_file()}
    source_files |= {name: stamps[0] for name, stamps in weights.items()}
    record = Record(sorted(rows.to_train), sorted(rows.untrained), files, source_files)
    earlier = Record.read(repair.folder)
    if replace(record, source_files=earlier.source_files) == earlier:
        record = earlier  # repairing a repaired folder changes nothing
    (folder / RECORD).write_bytes(record.to_bytes())
