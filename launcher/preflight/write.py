"""Writing the repaired folder, atomically. The source is never written to."""

import errno
import fcntl
import os
import shutil
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from launcher.errors import LaunchError
from launcher.files import json_bytes, whole_folder
from launcher.hub import is_cached_blob
from launcher.model import adapter as adapters
from launcher.model.companions import read_companions
from launcher.model.headers import ENTRIES, TensorInfo
from launcher.model.pickled import is_legacy
from launcher.model.reading import parse_json
from launcher.model.writer import RawTensor, write_file, write_shards
from launcher.preflight.checks.embedding import EmbeddingPlan
from launcher.preflight.checks.tokenizer import compare_with_sentencepiece
from launcher.preflight.diagnosis import Diagnosis, Repair
from launcher.preflight.findings import Findings
from launcher.preflight.proof import prove
from launcher.preflight.record import RECORD, Record, stamp
from launcher.preflight.tables import with_values
from launcher.tokenizer.value import FILE_NAMES


def write_repaired(
    diagnosis: Diagnosis,
    out: Path,
    *,
    used_ids: Iterable[int] = (),
    sample_texts: Sequence[str] = (),
    link_weights: bool = False,
) -> Diagnosis:
    """Write the folder and read it back. Blank rows among `used_ids` are initialised too.

    With `link_weights`, a local model's files are hard-linked. Rewriting them then changes `out`.
    """
    repair, out = diagnosis.repair, Path(out).expanduser().resolve()
    _check_target(diagnosis, out)
    draft = repair.draft
    findings = draft.findings = Findings(diagnosis.findings)
    plan = repair.embedding
    if plan.tables:
        plan = plan.needing({int(id_) for id_ in used_ids}, draft)
    compare_with_sentencepiece(draft, sample_texts, "your data")
    try:
        with whole_folder(out) as folder:
            _write_small_files(repair, folder)
            prove(folder, repair.tokenizer, sample_texts, draft.overruled, findings)
            _write_weights(repair, plan, folder, link_weights)
            _write_record(repair, plan, folder)
    except OSError as error:
        remedy = "Choose another folder."
        if error.errno in (errno.ENOSPC, errno.EDQUOT):
            remedy = "Free some space, or share the source's weights with `run.link_weights: true`."
        raise LaunchError(f"{out}: cannot be written ({error.strerror}). {remedy}") from error
    return replace(diagnosis, findings=tuple(findings), outcome=replace(repair, embedding=plan))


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


def _write_weights(repair: Repair, plan: EmbeddingPlan, folder: Path, link: bool) -> None:
    """Only the files whose rows change are written anew, unless they are pickles."""
    tensors, paths = repair.tensors, _weight_files(repair)
    edited = {n: with_values(tensors[n], values) for n, values in plan.edits(repair.draft).items()}
    result: dict[str, TensorInfo | RawTensor] = {**tensors, **edited}
    if any(map(is_legacy, paths)) or (edited and paths[0].suffix == ".bin"):
        stem = "adapter_model" if repair.entry in adapters.ENTRIES else "model"
        write_shards(result.items(), folder, stem)
        return
    for path in paths:
        held = [name for name, tensor in tensors.items() if tensor.file == path]
        if edited.keys() & held:
            write_file(folder / path.name, {name: result[name] for name in held})
        else:
            _copy(path.resolve(), folder / path.name, link)
    if repair.entry.endswith(".json"):
        content = (repair.folder / repair.entry).read_bytes()
        index = parse_json(content)
        has_metadata = isinstance(index.get("metadata"), dict)  # transformers needs it
        if plan.count > plan.stored or not has_metadata:
            size = sum(tensor.nbytes for tensor in result.values())
            content = json_bytes(index | {"metadata": {"total_size": size}})
        (folder / repair.entry).write_bytes(content)


def _weight_files(repair: Repair) -> list[Path]:
    return sorted({tensor.file for tensor in repair.tensors.values()})


def _copy(source: Path, target: Path, link: bool) -> None:
    """A reflink, else a hard link to a file that nobody will rewrite, else a copy."""
    before = source.stat()
    try:
        with source.open("rb") as old, target.open("wb") as new:
            fcntl.ioctl(new, fcntl.FICLONE, old.fileno())
    except OSError:
        target.unlink(missing_ok=True)
        if link or is_cached_blob(source):
            with suppress(OSError):  # on another file system, for one
                target.hardlink_to(source)
                return
        shutil.copyfile(source, target)
    if source.stat().st_mtime_ns != before.st_mtime_ns:
        raise LaunchError(f"{source}: changed while it was being copied. Run this again.")
    os.utime(target, ns=(before.st_atime_ns, before.st_mtime_ns))


def _write_record(repair: Repair, plan: EmbeddingPlan, folder: Path) -> None:
    files = {path.name: stamp(path) for path in sorted(folder.iterdir()) if path.is_file()}
    read = {*repair.settings_files, *FILE_NAMES, repair.entry, ENTRIES[0]}
    paths = sorted({*(repair.folder / name for name in read), *_weight_files(repair)})
    source_files = {path.name: stamp(path) for path in paths if path.is_file()}
    record = Record(sorted(plan.to_train), sorted(plan.untrained), files, source_files)
    earlier = Record.read(repair.folder)
    if replace(record, source_files=earlier.source_files) == earlier:
        record = earlier  # repairing a repaired folder changes nothing
    (folder / RECORD).write_bytes(record.to_bytes())
