"""The files that travel with a model, besides its config, weights and tokenizer."""

from contextlib import suppress
from pathlib import Path

from launcher.hub import LICENSES
from launcher.model.reading import Damaged, parse_json, read_bytes

COMPANIONS = (*LICENSES, "*processor_config.json")


def read_companions(folder: Path) -> dict[str, bytes]:
    """Licences, processor settings, and the folder's code if any of its settings name some."""
    patterns = (*COMPANIONS, "*.py") if _names_code(folder) else COMPANIONS
    paths = sorted(path for pattern in patterns for path in folder.glob(pattern))
    return {path.name: path.read_bytes() for path in paths if path.is_file()}


def _names_code(folder: Path) -> bool:
    for path in (folder / "config.json", *folder.glob("*processor_config.json")):
        with suppress(Damaged):
            if parse_json(read_bytes(path)).get("auto_map"):
                return True
    return False
