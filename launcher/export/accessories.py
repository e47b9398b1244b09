"""What an exported folder holds besides its weights and their config."""

from dataclasses import asdict, replace
from pathlib import Path

from launcher.export.destination import differs
from launcher.files import json_bytes
from launcher.inference.result import PRIVATE_PROMPTING, Result
from launcher.model import provenance
from launcher.model.companions import read_companions
from launcher.report.card import model_card
from launcher.tokenizer import Tokenizer


def write_accessories(result: Result, draft: Path, kind: str, model: str | None = None) -> None:
    """The tokenizer, stop ids, processor settings, licences, the model's own code and a card."""
    for name, content in read_companions(result.base).items():
        (draft / name).write_bytes(content)
    if result.generation:
        (draft / "generation_config.json").write_bytes(json_bytes(result.generation))
    result.tokenizer.write(draft)
    if not result.tokenizer.files.items() <= Tokenizer.load(draft).files.items():
        raise differs(draft, "the tokenizer")
    if result.provenance.method:
        _write_provenance(result, draft)
    if result.recipe:
        card = model_card(result.recipe, steps=result.steps, place=kind, model=model)
        (draft / "README.md").write_text(card, "utf-8")


def _write_provenance(result: Result, draft: Path) -> None:
    """launch.json is published with the folder, so it gets no local path and no system prompt."""
    whole = asdict(result.prompting)
    entries = [entry | {"system": None} for entry in whole["entries"]]
    public = whole | {"system": None, "entries": entries}
    if public != whole:
        private = draft / PRIVATE_PROMPTING
        private.parent.mkdir(parents=True)
        private.write_bytes(json_bytes(whole))
        private.with_name(".gitignore").write_text("*\n")
    if public != whole or result.lacks_system_prompt:
        public["system_withheld"] = True
    shown = replace(result.provenance, model=None, prompting=public)
    (draft / provenance.FILE_NAME).write_bytes(shown.to_bytes())
