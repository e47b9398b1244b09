"""The inputs of a run from before `inputs.json`, which kept them in four places."""

import hashlib
from pathlib import Path
from typing import Any

from launcher.files import read_object
from launcher.recipe import load_recipe
from launcher.run.folder import RunFolder

JOINT = "*"  # the name in a stamp that holds a `joint_digest`
TOKENIZER_FILES = (
    *("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"),
    *("chat_template.jinja", "tokenizer.model", "vocab.json", "merges.txt"),
)


def scattered_inputs(run: RunFolder) -> dict[str, Any]:
    """In the form of `inputs.json`. A key is left out if its files are not known."""
    settings, files = load_recipe(run.recipe).model_dump(mode="json"), {}
    if stamps := read_object(run.base / "repair_record.json").get("source_files"):
        files["model"] = [
            {"name": name, "digest": stamp.pop("xxh3"), **stamp} for name, stamp in stamps.items()
        ]
    for side, digests in read_object(run.data / "summary.json").get("checksums", {}).items():
        key = "data.path" if side == "train" else "data.eval"
        files[key] = [{"name": Path(name).name, "digest": digests[name]} for name in digests]
    for key, joint in read_object(run.state).get("launch", {}).get("digests", {}).items():
        files[key] = [{"name": JOINT, "digest": joint}]
    return {"settings": settings, "files": files}


def joint_digest(paths: list[Path]) -> str:
    """Format 1 kept one checksum for a template, or for all of a tokenizer's files."""
    by_name = {path.name: path for path in paths}
    read = paths if len(paths) == 1 else [by_name[n] for n in TOKENIZER_FILES if n in by_name]
    return hashlib.sha256(b"\0".join(path.read_bytes() for path in read)).hexdigest()
