"""Running every check on a model, without writing anything."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from launcher.hub import Location, Unavailable, locate
from launcher.model import adapter as adapters
from launcher.model.headers import ENTRIES, DamagedWeights, TensorInfo, list_tensors, read_index
from launcher.model.reading import FETCH_AGAIN, is_id
from launcher.preflight.checks import adapter
from launcher.preflight.checks.config import (
    CONFIG,
    check_names,
    check_shapes,
    dimension,
    read_config,
)
from launcher.preflight.checks.embedding import EmbeddingPlan, check_rows, check_same_model
from launcher.preflight.checks.generation import GENERATION, check_generation
from launcher.preflight.checks.tokenizer import check_tokenizer, tokenizer_files
from launcher.preflight.checks.vocabulary import FILES, TOKENIZER_JSON
from launcher.preflight.draft import Draft
from launcher.preflight.findings import Check, Finding, Findings, Json, Refused
from launcher.preflight.folder import FolderFiles
from launcher.preflight.record import Record
from launcher.run.folder import RunFolder
from launcher.tokenizer import Tokenizer
from launcher.tokenizer.spec import TokenizerError

if TYPE_CHECKING:
    from launcher.recipe.schema import TokenizerSettings

DEFAULT_CONTEXT = 2048  # for models that state no limit, such as Mamba and BLOOM


@dataclass(frozen=True)
class Repair:
    """All that is needed to write the sound folder."""

    folder: Path
    source: FolderFiles
    draft: Draft
    tokenizer: Tokenizer
    config: Json
    settings_files: Mapping[str, Json]
    entry: str  # the weight file, or the index of the shards
    tensors: Mapping[str, TensorInfo]
    rows: EmbeddingPlan


@dataclass(frozen=True)
class Diagnosis:
    model: str
    findings: tuple[Finding, ...]
    outcome: Repair | None = None

    @property
    def verdict(self) -> Literal["healthy", "repair", "refuse"]:
        severities = {finding.severity for finding in self.findings}
        return (
            "refuse"
            if "refuse" in severities
            else "repair"
            if "repair" in severities
            else "healthy"
        )

    def raise_if_refused(self) -> None:
        for finding in self.findings:
            if finding.severity == "refuse":
                raise _naming(self.model, finding)

    @property
    def repair(self) -> Repair:
        self.raise_if_refused()
        assert self.outcome
        return self.outcome

    @property
    def tokenizer(self) -> Tokenizer:
        return self.repair.tokenizer

    @property
    def config(self) -> Json:
        return self.repair.config

    @property
    def tensor_shapes(self) -> dict[str, tuple[int, ...]]:
        rows = self.repair.rows
        return {
            name: (rows.count, *tensor.shape[1:]) if name in rows.tables else tensor.shape
            for name, tensor in self.repair.tensors.items()
        }

    @property
    def context_length(self) -> int:
        limit = self.tokenizer.settings.get("model_max_length")
        stated = limit if is_id(limit) and 0 < limit < 10**8 else DEFAULT_CONTEXT
        return dimension(self.config, "context") or stated

    def to_json(self) -> Json:
        return {
            "verdict": self.verdict,
            "findings": [finding.to_json() for finding in self.findings],
        }


def inspect(
    model: str | Path,
    settings: "TokenizerSettings | None" = None,
    *,
    trust_remote_code: bool = False,
    download_weights: bool = True,
) -> Diagnosis:
    """Diagnose a folder or a Hub id. With a recipe's `settings`, also install its chat template.

    Without `download_weights`, weights are checked only if they are already here.
    """
    findings = Findings()
    try:
        with _as_refusals(str(model)):
            location = locate(str(model))
            source, training = FolderFiles.of(location.folder), settings is not None
            if adapters.CONFIG in source and CONFIG not in source:
                repair = _inspect_adapter(location, source, findings, training)
            else:
                config = read_config(source, findings)
                check_names(config, findings, training=training, trust_code=trust_remote_code)
                files = tokenizer_files(settings.path if settings else None, source)
                draft = check_tokenizer(files, config, findings, settings)
                repair = _inspect_model(location, source, config, draft, download_weights)
    except Refused as refusal:
        return Diagnosis(str(model), (*findings, refusal.finding))
    return Diagnosis(str(model), tuple(findings), repair)


def inspect_tokenizer(path: str | Path) -> Tokenizer:
    """The repaired tokenizer of a folder, a Hub id or one vocabulary file. No model is needed."""
    try:
        with _as_refusals(str(path)):
            source = tokenizer_files(str(path))
            config = source.settings(CONFIG, Findings())
            return check_tokenizer(source, config, Findings(), None).finish()
    except Refused as refusal:
        raise _naming(str(path), refusal.finding) from None


def _naming(model: str, finding: Finding) -> Refused:
    file = finding.file if finding.file == model else f"{model}: {finding.file}"
    return Refused(finding.check, file, finding.message)


@contextmanager
def _as_refusals(model: str) -> Iterator[None]:
    try:
        yield
    except Unavailable as error:
        raise Refused(Check.MODEL_UNAVAILABLE, error.name, error.reason) from None
    except DamagedWeights as error:
        raise Refused(Check.DAMAGED_WEIGHTS, error.file, error.reason) from None
    except OSError as error:
        message = f"It cannot be read: {error.strerror}."
        raise Refused(Check.MODEL_UNAVAILABLE, str(error.filename or model), message) from error
    except TokenizerError as error:
        message = f"It fails on some text: {error}. {FETCH_AGAIN}"
        raise Refused(Check.DAMAGED_VOCABULARY, TOKENIZER_JSON, message) from error


def _inspect_model(
    location: Location, source: FolderFiles, config: Json, draft: Draft, download: bool
) -> Repair:
    folder = location.folder
    if download and (missing := _missing_weights(location)):
        check_same_model(draft, dimension(config, "rows") or draft.end, CONFIG)
        location.download(missing)
    entry, tensors = _read_weights(folder, draft.findings, required=download)
    if tensors:
        check_shapes(config, tensors, entry)
    rows = check_rows(config, tensors, entry, draft, Record.read(folder))
    files = {CONFIG: config, GENERATION: check_generation(source, config, draft, rows.count)}
    return Repair(folder, source, draft, draft.finish(), config, files, entry, tensors, rows)


def _missing_weights(location: Location) -> list[str]:
    """The files of one weight format that are still to be downloaded."""
    entry = next((name for name in (*ENTRIES, *adapters.ENTRIES) if name in location.listing), None)
    if entry is None:
        return []
    names = set(read_index(location.folder / entry).values()) if ".json" in entry else {entry}
    if absent := sorted(names - set(location.listing)):
        message = f"{entry} names it, and {location.repository} does not hold it."
        raise Refused(Check.DAMAGED_WEIGHTS, absent[0], message)
    return sorted(name for name in names if not (location.folder / name).exists())


def _read_weights(
    folder: Path, findings: Findings, required: bool
) -> tuple[str, dict[str, TensorInfo]]:
    refusals = []
    for entry in [name for name in ENTRIES if (folder / name).exists()] or [None]:  # type: ignore[list-item]
        try:
            tensors = list_tensors(folder, entry)
        except DamagedWeights as refusal:
            refusals.append(refusal)
            continue
        for damage in refusals:
            outcome = f"{entry} is used"
            findings.repair(Check.DAMAGED_WEIGHTS, damage.file, damage.reason, "damaged", outcome)
        return entry, tensors
    if required or (folder / refusals[0].file).exists():
        raise refusals[0]
    findings.note(
        Check.DAMAGED_WEIGHTS, ENTRIES[0], "The weights are not here, so they are unchecked."
    )
    return ENTRIES[0], {}


def _inspect_adapter(
    location: Location, source: FolderFiles, findings: Findings, training: bool
) -> Repair:
    if training:
        message = (
            "This is an adapter. Merge it with `launch export --format merged`, and train that."
        )
        raise Refused(Check.ADAPTER, adapters.CONFIG, message)
    folder, settings = location.folder, source.settings(adapters.CONFIG, findings)
    if missing := _missing_weights(location):
        location.download(missing)
    entry = adapters.weights_entry(folder)
    tensors = list_tensors(folder, entry)
    run = RunFolder.containing(folder)
    found = adapters.find_base(folder, run.base if run else None)
    base = found if isinstance(found, Path) else None
    config = read_config(FolderFiles.of(base), Findings()) if base else {}
    own_tokenizer = base is None or any(name in source for name in FILES)
    files = tokenizer_files(None if own_tokenizer else str(base), source)
    draft = check_tokenizer(files, config, findings, None)
    if base:
        adapter.check_adapter_rows(tensors, entry, base, draft)
        settings[adapters.BASE_KEY] = str(base)
    else:
        message = f"Its base, {settings.get(adapters.BASE_KEY)}, is not here and is not checked."
        findings.note(Check.ADAPTER, adapters.CONFIG, message)
    written = {adapters.CONFIG: settings}
    count = max(dimension(config, "rows") or 0, draft.end)
    if GENERATION in source:
        written[GENERATION] = check_generation(source, {}, draft, count)
    rows = EmbeddingPlan(count, count, {}, {}, frozenset(), frozenset())
    return Repair(folder, source, draft, draft.finish(), config, written, entry, tensors, rows)
