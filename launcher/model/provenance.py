"""`launch.json`: what a checkpoint or a final model needs to say about itself away from its run."""

import json
from dataclasses import asdict, dataclass, fields, replace
from pathlib import Path
from typing import Any

from launcher.errors import LaunchError
from launcher.files import json_bytes, read_object

FILE_NAME = "launch.json"
# The Hub's client leaves this folder out of every upload.
PRIVATE_PROMPTING = ".cache/huggingface/prompting.json"
WITHHELD = "system_withheld"  # a key of `prompting`, if its system prompts are only in that file


@dataclass(frozen=True)
class Provenance:
    method: str | None = None
    precision: str | None = None
    model: str | None = None  # the recipe's `model`: a Hub id or an absolute path
    prompting: dict[str, Any] | None = None  # how rows became prompts: `data.Prompting`, as JSON
    rounds_experts: bool = False  # under QLoRA. Runs begun in format 1 left experts in 16 bits

    @classmethod
    def read(cls, folder: Path) -> "Provenance":
        """Empty for a folder that launch did not write."""
        path = folder / FILE_NAME
        try:
            stored = json.loads(path.read_bytes()) if path.exists() else {}
            if private := read_object(folder / PRIVATE_PROMPTING):
                stored["prompting"] = private
            return cls(**{key.name: stored[key.name] for key in fields(cls) if key.name in stored})
        except (OSError, ValueError, TypeError) as error:
            raise LaunchError(f"{path}: cannot be read ({error}). Copy it again.") from error

    def write(self, folder: Path) -> None:
        (folder / FILE_NAME).write_bytes(json_bytes(asdict(self)))

    def write_for_upload(self, folder: Path) -> None:
        """Uploading the folder then publishes no system prompt."""
        whole = self.prompting or {}
        entries = [entry | {"system": None} for entry in whole["entries"]]
        public = whole | {"system": None, "entries": entries}
        if public != whole:
            private = folder / PRIVATE_PROMPTING
            private.parent.mkdir(parents=True)
            private.write_bytes(json_bytes(whole))
            private.with_name(".gitignore").write_text("*\n")
            public[WITHHELD] = True
        replace(self, prompting=public).write(folder)
