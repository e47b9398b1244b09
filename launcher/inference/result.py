"""What `RUN` stands for on the command line: a run, a checkpoint, an adapter or any model."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import yaml
from pydantic import ValidationError

from launcher import preflight
from launcher.errors import LaunchError
from launcher.hub import HUB_ID, locate
from launcher.model import adapter as adapters
from launcher.model.provenance import Provenance
from launcher.model.reading import Damaged, parse_json, read_bytes
from launcher.recipe import Recipe
from launcher.recipe.schema import TokenizerSettings
from launcher.report.terminal import console
from launcher.run.checkpoints import checkpoint_path, damage_in, saved_steps
from launcher.run.folder import RunFolder
from launcher.tokenizer import Tokenizer

VOCABULARY_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json")


@dataclass(frozen=True)
class Result:
    """A sound model: every folder here has passed the preflight, or was written by a run."""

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

    @property
    def is_qlora(self) -> bool:
        """Whether the adapter was trained against a 4-bit copy of the base."""
        return self.adapter is not None and self.provenance.method == "qlora"

    @cached_property
    def recipe(self) -> Recipe | None:
        if self.run is None or self.folder == self.run.base:
            return None
        try:
            return Recipe.model_validate(yaml.safe_load(self.run.recipe.read_bytes()))
        except (yaml.YAMLError, ValidationError) as error:
            raise LaunchError(f"{self.run.recipe}: is not the run's recipe: {error}") from error

    @property
    def system(self) -> str | None:
        """The system prompt that training gave to examples without one."""
        return self.recipe.data.system if self.recipe else None


@dataclass(frozen=True)
class FoundTokenizer:
    tokenizer: Tokenizer
    rows: int | None  # of the model's embedding
    is_converted: bool  # tokenizer.json was made just now, so another file is the original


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

    A chat takes an unfinished run's newest checkpoint, and a model with no template gets the one
    that training would give it.
    """
    parent = next(filter(Path.is_dir, [near, *near.parents])) if near else None
    with tempfile.TemporaryDirectory(prefix=".launch-", dir=parent) as temporary:
        scratch = Path(temporary)
        run, folder = trained_folder(name, unfinished=for_chat)
        folder = folder if run else locate(name).folder
        adapter = folder if (folder / adapters.CONFIG).is_file() else None
        if run:
            adapters.set_base(run.base, folder)
            base = run.base if adapter else folder
            if base == run.base:
                preflight.verify_unchanged(base)
        else:
            if (folder / "config.json").exists() and adapter:
                raise LaunchError(
                    f"{name}: holds both a model and an adapter, so it is unclear whether they "
                    f"have been merged. Move config.json or {adapters.CONFIG} out of it."
                )
            has_tokenizer = any((folder / file).exists() for file in VOCABULARY_FILES)
            if adapter:
                preflight.inspect(name).raise_if_refused()
            settings = TokenizerSettings() if for_chat else None
            model = _named_base(adapter) if adapter else name
            folder = base = _repaired(model, settings, scratch / "base", trust_remote_code)
            if adapter and has_tokenizer:
                folder = _repaired(name, None, scratch / "adapter", trust_remote_code)
        yield Result(base, folder, scratch, adapter, run, trust_remote_code)


def read_tokenizer(name: str) -> FoundTokenizer:
    """The tokenizer alone, which may also be a folder with no model, or one vocabulary file."""
    run, folder = trained_folder(name)
    if run:
        rows = read_json(run.base / "config.json").get("vocab_size")
        return FoundTokenizer(Tokenizer.load(folder), rows, is_converted=False)
    found = preflight.tokenizer_files(name)
    if not folder.is_file() and ("config.json" in found or adapters.CONFIG in found):
        diagnosis = preflight.inspect(name, download_weights=False)
        tokenizer, rows = diagnosis.tokenizer, diagnosis.config.get("vocab_size")
    else:
        tokenizer, rows = preflight.inspect_tokenizer(name), None
    return FoundTokenizer(tokenizer, rows, is_converted="tokenizer.json" not in found)


def trained_folder(name: str, *, unfinished: bool = False) -> tuple[RunFolder | None, Path]:
    """The run that `name` belongs to, if any, and the folder that holds the model."""
    folder = Path(name).expanduser().resolve()
    run = RunFolder.containing(folder)
    if run is None:
        return None, folder
    if folder in (run.path, run.checkpoints):
        folder = run.final if run.final.is_dir() else _newest_checkpoint(run, unfinished)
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
    findings = preflight.write_repaired(diagnosis, out).findings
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


def _named_base(adapter: Path) -> str:
    """The folder or Hub id that an adapter from elsewhere was trained on."""
    base = adapters.find_base(adapter)
    if isinstance(base, str) and not HUB_ID.fullmatch(base):
        raise LaunchError(
            f"{adapter / adapters.CONFIG}: the adapter's base model, {base}, is not a folder on "
            f"this machine. Set `{adapters.BASE_KEY}` to the model's folder or Hub id."
        )
    return str(base)
