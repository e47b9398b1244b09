"""What `RUN` stands for on the command line: a run, a checkpoint, an adapter or any model."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from launcher import preflight
from launcher.errors import LaunchError
from launcher.files import read_object
from launcher.hub import locate
from launcher.inference.original import base_of, unchanged
from launcher.model import adapter as adapters
from launcher.model.provenance import WITHHELD, Provenance
from launcher.model.reading import Damaged, parse_json, read_bytes
from launcher.recipe import Recipe
from launcher.recipe.schema import TokenizerSettings
from launcher.report.metrics import read_metrics
from launcher.report.terminal import console
from launcher.run.checkpoints import checkpoint_path, damage_in, saved_steps
from launcher.run.folder import MANIFEST, RunFolder
from launcher.run.inputs import Origin, read_inputs
from launcher.tokenizer import Tokenizer

if TYPE_CHECKING:
    from launcher.data import Prompting
    from launcher.model.shape import ModelShape

VOCABULARY_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json")


@dataclass(frozen=True)
class Result:
    """A model ready to load: its folders have passed the preflight, or were written by a run."""

    base: Path  # the config and the weights
    folder: Path  # the tokenizer and the generation settings
    scratch: Path  # an empty folder that lasts as long as this result is open
    adapter: Path | None = None
    run: RunFolder | None = None
    trust_remote_code: bool = False

    @cached_property
    def config(self) -> dict[str, Any]:
        return read_json(self.base / "config.json")

    @cached_property
    def tokenizer(self) -> Tokenizer:
        return Tokenizer.load(self.folder)

    @cached_property
    def generation(self) -> dict[str, Any]:
        path = self.folder / "generation_config.json"
        return read_json(path) if path.exists() else {}

    @cached_property
    def stop_ids(self) -> list[int]:
        declared = self.generation.get("eos_token_id", self.config.get("eos_token_id"))
        ids = [*(declared if isinstance(declared, list) else [declared])]
        ids.append(self.tokenizer.id_of("eos_token"))
        return [index for index in dict.fromkeys(ids) if index is not None]

    @cached_property
    def provenance(self) -> Provenance:
        return Provenance.read(self.adapter or self.folder)

    @cached_property
    def origin(self) -> Origin:
        return Origin.of_run(self.run) if self.run else Origin.of_result(self.folder) or Origin()

    @cached_property
    def shape(self) -> "ModelShape":
        """The base on the meta device. It imports transformers' models, which takes seconds."""
        from transformers import CONFIG_MAPPING

        from launcher.model.shape import shape_of_folder

        kind = self.config.get("model_type")
        if kind not in CONFIG_MAPPING and not self.trust_remote_code:
            raise LaunchError(
                f"config.json: transformers has no model type {kind!r}. "
                "If the folder has its own code and you trust it, add --trust-remote-code."
            )
        return shape_of_folder(self.base, self.trust_remote_code)

    @property
    def trained_dtype(self) -> Any:
        """None if launch did not train it. int8 training keeps its activations in bf16."""
        from launcher.model.weights import DTYPES

        precision = self.provenance.precision
        return DTYPES.get(precision, DTYPES["bf16"]) if precision else None

    @property
    def is_qlora(self) -> bool:
        """Whether the adapter was trained against a 4-bit copy of the base."""
        return self.adapter is not None and self.provenance.method == "qlora"

    @property
    def nf4_weights(self) -> dict[str, bool]:
        """The weights that training saw rounded to NF4, and whether each is stored transposed."""
        from launcher.model.targets import nf4_weights

        return nf4_weights(self.shape, self.provenance.rounds_experts) if self.is_qlora else {}

    @cached_property
    def recipe(self) -> Recipe | None:
        """None outside a run, and for a run's base."""
        inputs = read_inputs(self.run) if self.run and self.folder != self.run.base else None
        return inputs.recipe if inputs else None

    @cached_property
    def prompting(self) -> "Prompting":
        """The system prompt, the columns and the template's arguments, as in training."""
        from launcher.data import Prompting, trained_prompting

        stored = dict(self.provenance.prompting or {})
        is_withheld = stored.pop(WITHHELD, False)
        if self.recipe and (is_withheld or not stored):
            stated = trained_prompting(self.recipe, None)
            stored = asdict(stated) | stored | {"system": stated.system, "entries": stated.entries}
        return Prompting(**stored)

    @property
    def lacks_system_prompt(self) -> bool:
        """Whether this is an uploaded result that was trained with one."""
        return WITHHELD in (self.provenance.prompting or {}) and not self.recipe

    @property
    def steps(self) -> int:
        """How long a result that lies in its run was trained."""
        assert self.run
        return read_object(self.folder / MANIFEST).get("step") or len(read_metrics(self.run))

    def before_training(self) -> "Result | None":
        """The model that training began with, under this result's tokenizer. None if unknown."""
        if self.adapter:
            return replace(self, adapter=None)
        if self.run:
            return replace(self, base=self.run.base) if self.recipe else None
        if self.provenance.model and (model := unchanged(self.provenance.model, self.origin)):
            settings = TokenizerSettings(path=str(self.folder))
            base = _repaired(model, settings, self.scratch / "before", self.trust_remote_code)
            return replace(self, base=base)
        return None


def read_json(path: Path) -> dict[str, Any]:
    try:
        return parse_json(read_bytes(path))
    except Damaged as error:
        raise LaunchError(f"{path}: {error}") from error


@contextmanager
def open_result(
    name: str,
    *,
    near: Path | None = None,
    for_chat: bool = False,
    trust_remote_code: bool = False,
) -> Iterator[Result]:
    """Scratch files go beside `near`, where there is room for a model and links are likely to work.

    `for_chat` accepts an unfinished run's newest checkpoint, and gives a model with no chat
    template the one that training would give it.
    """
    parent = next(filter(Path.is_dir, [near, *near.parents])) if near else None
    with tempfile.TemporaryDirectory(prefix=".launch-", dir=parent) as temporary:
        scratch = Path(temporary)
        run, folder = trained_folder(name, unfinished=for_chat)
        folder = folder if run else locate(name).folder
        adapter = folder if adapters.is_adapter(folder) else None
        if run:
            adapters.set_base(run.base, folder)
            base = run.base if adapter else folder
            if base == run.base:
                preflight.verify_unchanged(base)
        else:
            settings = TokenizerSettings() if for_chat else None
            base, folder = _outside_a_run(name, folder, settings, scratch, trust_remote_code)
        result = Result(base, folder, scratch, adapter, run, trust_remote_code)
        if for_chat and result.tokenizer.chat_template is None:
            raise LaunchError(
                f"{adapter or folder}: has no chat template. "
                "Save the one that it was trained with there, as chat_template.jinja."
            )
        yield result


def _outside_a_run(
    name: str, folder: Path, settings: TokenizerSettings | None, scratch: Path, trust: bool
) -> tuple[Path, Path]:
    """The folder with the weights and the folder with the tokenizer, repaired as needed."""
    is_ours = Provenance.read(folder).method is not None
    if not adapters.is_adapter(folder):
        if is_ours:
            preflight.inspect(name, trust_remote_code=trust).raise_if_refused()
            return folder, folder
        base = _repaired(name, settings, scratch / "base", trust)
        return base, base
    if (folder / "config.json").exists():
        raise LaunchError(
            f"{name}: holds both a model and an adapter, so it is unclear whether they "
            f"have been merged. Move config.json or {adapters.CONFIG} out of it."
        )
    model = base_of(folder)
    if not (is_ours and Path(name).expanduser().is_dir()):
        preflight.inspect(name).raise_if_refused()  # this also downloads its weights
    if is_ours:  # repairing the original for this tokenizer gives the run's base again
        settings = TokenizerSettings(path=str(folder))
        return _repaired(model, settings, scratch / "base", trust), folder
    base = _repaired(model, settings, scratch / "base", trust)
    has_tokenizer = any((folder / file).exists() for file in VOCABULARY_FILES)
    return base, _repaired(name, None, scratch / "adapter", trust) if has_tokenizer else base


def trained_folder(name: str, *, unfinished: bool = False) -> tuple[RunFolder | None, Path]:
    """The run that `name` belongs to, if any, and the folder that holds the model."""
    folder = Path(name).expanduser().resolve()
    run = RunFolder.containing(folder)
    if run is None:
        return None, folder
    if folder in (run.path, run.checkpoints):
        folder = run.final if run.has_final else _newest_checkpoint(run, unfinished)
    if folder == run.best and not run.has_best:
        raise LaunchError(
            f"{folder} holds no model. A run keeps its best one only with `data.eval` set."
        )
    if not folder.is_dir():
        steps = ", ".join(map(str, saved_steps(run))) or "none"
        raise LaunchError(f"{folder} does not exist. The run's saved steps are: {steps}.")
    for step in saved_steps(run):
        if folder == checkpoint_path(run, step) and (damage := damage_in(folder, step)):
            raise LaunchError(f"{folder} is damaged: {damage}. Use another checkpoint.")
    return run, folder


def _repaired(model: str, settings: TokenizerSettings | None, out: Path, trust: bool) -> Path:
    diagnosis = preflight.inspect(model, settings, trust_remote_code=trust)
    diagnosis.raise_if_refused()
    findings = preflight.write_repaired(diagnosis, out, link_weights=True).findings
    if codes := dict.fromkeys(found.code for found in findings if found.severity == "repair"):
        console.print(f"Using a repaired copy ({', '.join(codes)}). `launch check` says more.")
    if any(found.code == "chat-template" and found.new == "alpaca" for found in findings):
        console.print("The model has no chat template, so it gets the Alpaca prompt.")
    return out


def _newest_checkpoint(run: RunFolder, allowed: bool) -> Path:
    steps = saved_steps(run)
    if not steps:
        raise LaunchError(f"{run.path} has saved no model yet. Run its recipe to train it.")
    newest = checkpoint_path(run, steps[-1])
    if not allowed:
        raise LaunchError(
            f"{run.path} has not finished. Run its recipe again to finish it, "
            f"or name its newest checkpoint: {newest}"
        )
    console.print(f"The run has not finished, so this is {newest.name}.")
    return newest
