"""`launch.json`: what a checkpoint or a final model needs to say about itself away from its run."""

import json
from dataclasses import asdict, dataclass, fields
from pathlib import Path
from typing import Any

from launcher.errors import LaunchError
from launcher.files import json_bytes

FILE_NAME = "launch.json"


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
            return cls(**{key.name: stored[key.name] for key in fields(cls) if key.name in stored})
        except (OSError, ValueError, TypeError) as error:
            raise LaunchError(f"{path}: cannot be read ({error}). Copy it again.") from error

    def to_bytes(self) -> bytes:
        return json_bytes(asdict(self))
