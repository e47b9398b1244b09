"""Running every check on a model, without writing anything."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from launcher.hub import Location, Unavailable, locate
from launcher.imports import without_gc
from launcher.model import adapter as adapters
from launcher.model.config import CONFIG, context_length, import_without_torch, text_values
from launcher.model.headers import DamagedWeights, TensorInfo
from launcher.model.mismatch import needs_torch
from launcher.model.published import format_of
from launcher.model.reading import FETCH_AGAIN, Json
from launcher.preflight.checks.adapter import check_adapter_rows
from launcher.preflight.checks.config import (
    check_config,
    parse,
    read_config_file,
    uses_own_code,
    why_untrainable,
)
from launcher.preflight.checks.embedding import (
    EmbeddingPlan,
    check_rows,
    check_same_model,
    described_rows,
)
from launcher.preflight.checks.generation import GENERATION, check_generation
from launcher.preflight.checks.tokenizer import check_tokenizer, tokenizer_files
from launcher.preflight.checks.vocabulary import FILES, TOKENIZER_JSON
from launcher.preflight.checks.weights import (
    can_check_tensors,
    check_tensors,
    check_weight_files,
    files_to_download,
    unquantized_shapes,
)
from launcher.preflight.draft import Draft
from launcher.preflight.findings import Check, Finding, Findings, Refused
from launcher.preflight.folder import FolderFiles
from launcher.preflight.record import Record
from launcher.run.folder import RunFolder
from launcher.tokenizer import Tokenizer
from launcher.tokenizer.spec import TokenizerError

if TYPE_CHECKING:
    from launcher.recipe.schema import TokenizerSettings


NEEDS_TRUST = "The model needs its folder's own code. Read it, then set `trust_remote_code: true`."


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
    embedding: EmbeddingPlan
    context_length: int | None = None


@dataclass(frozen=True)
class Diagnosis:
    model: str
    findings: tuple[Finding, ...]
    outcome: Repair | None = None

    @property
    def verdict(self) -> Literal["healthy", "repair", "refuse"]:
        severities = {finding.severity for finding in self.findings}
        if "refuse" in severities:
            return "refuse"
        return "repair" if "repair" in severities else "healthy"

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
        return self.repair.embedding.shapes(self.repair.tensors)

    @property
    def context_length(self) -> int | None:
        """None if the model takes sequences of any length."""
        return self.repair.context_length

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
    must_train: bool = False,
    avoid_torch: bool = False,
) -> Diagnosis:
    """Diagnose a folder or a Hub id. With a recipe's `settings`, also install its chat template.

    Without `download_weights`, weights are checked only if they are already here. A model that
    cannot be trained is refused if it `must_train`, as with `settings`. `avoid_torch` is faster,
    but transformers may then be unable to load a model in this process.
    """
    findings = Findings()
    try:
        with _as_refusals(str(model)), without_gc():
            location = locate(str(model))
            source = FolderFiles.of(location.folder)
            is_adapter = adapters.CONFIG in source and CONFIG not in source
            values = {} if is_adapter else read_config_file(source, findings)
            if avoid_torch and (is_adapter or not needs_torch(values)):
                import_without_torch()
            if is_adapter:
                repair = _inspect_adapter(location, source, findings, settings is not None)
            else:
                options = _Options(settings, trust_remote_code, download_weights, must_train)
                repair = _inspect_model(location, source, values, findings, options)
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


@dataclass(frozen=True)
class _Options:
    recipe: "TokenizerSettings | None"
    trust_code: bool
    download: bool
    must_train: bool


def _inspect_model(
    location: Location, source: FolderFiles, values: Json, findings: Findings, options: _Options
) -> Repair:
    folder, recipe = location.folder, options.recipe
    own_code = uses_own_code(values, options.trust_code)
    config = check_config(values, findings, own_code)
    if obstacle := why_untrainable(values, config, own_code):
        if recipe or options.must_train:
            raise Refused(Check.ARCHITECTURE, CONFIG, obstacle)
        findings.note(Check.ARCHITECTURE, CONFIG, obstacle)
    elif own_code and not options.trust_code:
        if recipe:
            raise Refused(Check.ARCHITECTURE, CONFIG, NEEDS_TRUST)
        findings.note(Check.ARCHITECTURE, CONFIG, NEEDS_TRUST)
    can_build = not (obstacle or own_code) and can_check_tensors(values)
    draft = check_tokenizer(
        tokenizer_files(recipe.path if recipe else None, source), values, findings, recipe
    )

    if options.download and (names := files_to_download(location)):
        # All that the small files can show comes before the download.
        check_same_model(draft, described_rows(config) or draft.end, CONFIG)
        if can_build:
            check_tensors(values, config, {}, CONFIG, findings)
        location.download(names)
    entry, tensors = check_weight_files(folder, findings, required=options.download)
    embedding = check_rows(values, config, tensors, entry, draft, Record.read(folder))
    files = {
        CONFIG: values,
        GENERATION: check_generation(source, values, config, draft, embedding.count),
    }
    config = parse(values, own_code)  # as repaired
    if can_build:
        shapes = embedding.shapes(tensors)
        if tensors and format_of(values):
            grown = {name: shapes[name] for name in embedding.tables}
            shapes = unquantized_shapes(values, folder, entry) | grown
        check_tensors(values, config, shapes, entry, findings)
    context = context_length(config)
    return Repair(
        folder, source, draft, draft.finish(), values, files, entry, tensors, embedding, context
    )


def _inspect_adapter(
    location: Location, source: FolderFiles, findings: Findings, training: bool
) -> Repair:
    if training:
        message = (
            "This is an adapter. Merge it with `launch export --format merged`, and train that."
        )
        raise Refused(Check.ADAPTER, adapters.CONFIG, message)
    folder, settings = location.folder, source.settings(adapters.CONFIG, findings)
    if names := files_to_download(location):
        location.download(names)
    entry, tensors = check_weight_files(folder, findings, adapters.ENTRIES)
    run = RunFolder.containing(folder)
    found = adapters.find_base(folder, run.base if run else None)
    base = found if isinstance(found, Path) else None
    config = read_config_file(FolderFiles.of(base), Findings()) if base else {}
    own_tokenizer = base is None or any(name in source for name in FILES)
    files = tokenizer_files(None if own_tokenizer else str(base), source)
    draft = check_tokenizer(files, config, findings, None)
    if base:
        check_adapter_rows(tensors, entry, base, draft)
        settings[adapters.BASE_KEY] = str(base)
    else:
        message = f"Its base, {settings.get(adapters.BASE_KEY)}, is not here and is not checked."
        findings.note(Check.ADAPTER, adapters.CONFIG, message)
    written = {adapters.CONFIG: settings}
    count = max(text_values(config).get("vocab_size") or 0, draft.end)
    if GENERATION in source:
        written[GENERATION] = check_generation(source, {}, None, draft, count)
    plan = EmbeddingPlan(count, count, {}, {}, frozenset(), frozenset())
    return Repair(folder, source, draft, draft.finish(), config, written, entry, tensors, plan)
