"""What an exported folder holds besides its weights and their config."""

from dataclasses import asdict, replace
from pathlib import Path

from launcher.export.destination import differs
from launcher.files import json_bytes
from launcher.inference.result import Result
from launcher.model.companions import read_companions
from launcher.model.provenance import WITHHELD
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
        withheld = {WITHHELD: True} if result.lacks_system_prompt else {}
        prompting = asdict(result.prompting) | withheld
        replace(result.provenance, model=None, prompting=prompting).write_for_upload(draft)
    if result.recipe:
        card = model_card(result.recipe, steps=result.steps, place=kind, model=model)
        (draft / "README.md").write_text(card, "utf-8")
