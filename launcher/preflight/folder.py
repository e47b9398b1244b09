"""Reading the small files of a model folder, any of which may be damaged."""

import json
from dataclasses import dataclass, field
from pathlib import Path

from launcher.files import json_bytes
from launcher.model.reading import FETCH_AGAIN, Damaged, Json, parse_settings, read_bytes
from launcher.preflight.findings import Check, Findings, Refused


@dataclass(frozen=True)
class FolderFiles:
    """Files by their standard names, and the bytes of those that have been read."""

    paths: dict[str, Path]
    contents: dict[str, bytes] = field(default_factory=dict)

    @classmethod
    def of(cls, folder: Path) -> "FolderFiles":
        try:
            paths = [*folder.iterdir(), *folder.glob("additional_chat_templates/*.jinja")]
        except OSError as error:
            message = f"It cannot be listed: {error.strerror}."
            raise Refused(Check.MODEL_UNAVAILABLE, str(folder), message) from error
        return cls({path.relative_to(folder).as_posix(): path for path in sorted(paths)})

    def __contains__(self, name: str) -> bool:
        return name in self.paths

    def read(self, name: str) -> bytes:
        if name not in self.contents:
            self.contents[name] = read_bytes(self.paths[name])
        return self.contents[name]

    def settings(self, name: str, findings: Findings, *, replaceable: bool = False) -> Json:
        """A JSON file, or {} if it is absent, or is damaged but can be rebuilt from the others."""
        if name not in self:
            return {}
        try:
            value = parse_settings(self.read(name))
        except Damaged as error:
            if not replaceable:
                raise Refused(Check.DAMAGED_SETTINGS, name, f"{error} {FETCH_AGAIN}") from error
            self.contents.pop(name, None)
            findings.repair(Check.DAMAGED_SETTINGS, name, str(error), "damaged", "rebuilt")
            return {}
        self.check_encoding(name, findings)
        return value

    def check_encoding(self, name: str, findings: Findings) -> None:
        encoding = json.detect_encoding(self.contents[name])
        if encoding != "utf-8":
            self.contents[name] = self.contents[name].decode(encoding).encode()
            message = "transformers reads JSON only as UTF-8 without a byte-order mark."
            findings.repair(Check.DAMAGED_SETTINGS, name, message, encoding, "utf-8")

    def to_bytes(self, name: str, value: Json) -> bytes:
        """`value` as a file: the original bytes, if they say the same."""
        original = self.contents.get(name)
        return original if original and json.loads(original) == value else json_bytes(value)
