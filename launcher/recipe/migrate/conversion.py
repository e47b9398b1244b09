"""The bookkeeping of a conversion: each setting is carried over, not needed, or named as lost."""

import json
import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NoReturn

from pydantic import ValidationError

from launcher.errors import LaunchError
from launcher.recipe.document import BOOLEANS, dotted
from launcher.recipe.load import assign, recipe_text
from launcher.recipe.migrate.leftovers import why_lost
from launcher.recipe.mistakes import describe
from launcher.recipe.schema import Recipe

PLACEHOLDER = "PUT-YOUR-DATA-HERE.jsonl"


@dataclass
class Conversion:
    path: Path
    out: Path
    tool: str
    unread: dict[str, Any]
    settings: dict[str, tuple[str, Any]] = field(default_factory=dict)
    """Our dotted key -> their key, and the value."""
    lost: dict[str, str] = field(default_factory=dict)
    """Their key -> what happens here instead."""
    unneeded: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    files: dict[Path, bytes] = field(default_factory=dict)
    """What has to be written beside the recipe."""
    recipe: Recipe = field(init=False)

    def take(self, key: str, default: Any = None) -> Any:
        return self.unread.pop(key, default)

    def text_of(self, key: str, default: str = "") -> str:
        return str(self.take(key, default))

    def flag(self, key: str, default: bool = False) -> bool:
        return BOOLEANS.get(str(self.take(key, default)).lower(), False)

    def number(self, key: str, default: float = 0) -> float:
        value = self.take(key, default)
        try:
            if abs(float(value)) < 2**53:
                return float(value)
        except (TypeError, ValueError):
            pass
        raise LaunchError(f"{self.path}: {key}: should be a number, not {value!r:.80}.")

    def find(self, name: str) -> Path:
        """A file that the config names, from here or from any folder above the config."""
        places = (folder / name for folder in [Path(), *self.path.absolute().parents])
        # Before Python 3.14, Path.is_file raises on a name that is too long.
        return next(filter(os.path.isfile, places), Path(name))

    def put(self, ours: str, value: Any, theirs: str) -> None:
        if value not in (None, "", [], {}):
            self.settings[ours] = theirs, value

    def value(self, ours: str) -> Any:
        return self.settings[ours][1] if ours in self.settings else None

    def carry(self, theirs: str, ours: str, default: Any = None) -> None:
        """`default` is the other tool's, where it is not ours."""
        self.put(ours, self.take(theirs, default), theirs)

    def put_file(self, ours: str, suffix: str, content: bytes, theirs: str) -> None:
        path = self.out.parent / f"{self.out.stem}{suffix}"
        self.files[path] = content
        self.put(ours, str(path), theirs)

    def note(self, text: str) -> None:
        if text not in self.notes:
            self.notes.append(text)

    def refuse(self, key: str, kind: str) -> NoReturn:
        raise LaunchError(
            f"{self.path}: {key}: this {self.tool} config is for {kind}, and launch does "
            "supervised fine-tuning only."
        )

    def refuse_any(self, kinds: dict[str, str]) -> None:
        """`kinds` maps each key that marks another job than SFT to the name of that job."""
        for key, kind in kinds.items():
            if str(value := self.take(key, False)).lower() != "false":
                self.refuse(key, kind.format(value))

    def finish(self) -> None:
        for key, value in self.unread.items():
            if reason := why_lost(key, value):
                self.lost[key] = reason
            else:
                self.unneeded.append(key)
        try:
            self.recipe = self._validated()
        except ValidationError as error:
            for wrong, sentence in describe(error, error.error_count()).items():
                for key in list(self.settings):
                    if all(a == b for a, b in zip(key.split("."), wrong, strict=False)):
                        theirs, _ = self.settings.pop(key)
                        self.lost[theirs] = f"{dotted(wrong)} {sentence.rstrip('.')}"
            self.recipe = self._validated()
        if self.recipe.data.path == PLACEHOLDER:
            self.note("No data set could be carried over. Set data.path.")

    def _validated(self) -> Recipe:
        values = {
            "model": "PUT-YOUR-MODEL-HERE",
            "output": "runs/first",
            "data": {"path": PLACEHOLDER},
        }
        for key, (_, value) in self.settings.items():
            assign(values, tuple(key.split(".")), value)
        return Recipe.model_validate(values)

    def report(self) -> list[str]:
        lines = [f"From the {self.tool} config {self.path.name}.", *self.notes]
        if self.lost:
            lines += ["Not carried over:", *(f"  {key}: {why}" for key, why in self.lost.items())]
        if self.unneeded:
            lines += ["Not needed:", *(f"  {key}" for key in self.unneeded)]
        return ["".join(c if c.isprintable() else " " for c in line) for line in lines]

    def text(self) -> str:
        comments = "".join(f"# {line}\n" for line in self.report())
        return comments + recipe_text(self.recipe, defaults=False)


def read_json(path: Path) -> dict[str, Any]:
    try:
        return mapping(json.loads(path.read_bytes()))
    except (OSError, ValueError):
        return {}


def mapping(value: Any) -> dict[str, Any]:
    """A copy without its empty values, or nothing if `value` is not a mapping."""
    items = value.items() if isinstance(value, dict) else ()
    return {key: item for key, item in items if item is not None}


def names(value: Any) -> list[str]:
    """From a list, or from text with commas."""
    parts = value if isinstance(value, list) else str(value or "").split(",")
    return [str(part).strip() for part in parts if str(part).strip()]


def listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value] if value else []
