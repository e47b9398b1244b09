"""Reading a folder back with the real transformers, as the user's next tool would."""

import json
import os
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

from launcher.preflight.findings import Check, Findings, Json, Refused
from launcher.preflight.readback import report
from launcher.tokenizer import Tokenizer
from launcher.tokenizer.probes import PROBES, differing_share, encode_all

PATIENCE = 300  # seconds


def read_back(folder: Path, texts: Sequence[str], *, as_stored: bool = False) -> Json:
    """A child process without torch imports transformers in half the time, and frees it after."""
    job = {"folder": str(folder.absolute()), "texts": list(texts), "as_stored": as_stored}
    if "transformers" in sys.modules:
        return report(**job)  # type: ignore[arg-type]
    command = [sys.executable, "-P", str(Path(__file__).with_name("readback.py"))]
    environment = os.environ | {"HF_HUB_OFFLINE": "1"}
    try:
        done = subprocess.run(
            command,
            input=json.dumps(job).encode(),
            capture_output=True,
            env=environment,
            timeout=PATIENCE,
        )
    except subprocess.TimeoutExpired:
        return {"error": f"no answer in {PATIENCE} seconds"}
    if done.returncode:
        return {"error": done.stderr.decode(errors="replace").strip().rpartition("\n")[2]}
    return json.loads(done.stdout.splitlines()[-1])


def prove(
    folder: Path, tokenizer: Tokenizer, sample: Sequence[str], overruled: bool, findings: Findings
) -> None:
    """Stock transformers must give the ids of tokenizer.json, on the probes and on `sample`."""
    added = list(tokenizer.backend.get_added_tokens_decoder().values())
    markers = [f"word{token.content}word {token.content}\n" for token in added[:32] + added[-32:]]
    texts = [*PROBES, *markers, *sample]
    expected = encode_all(tokenizer.backend, texts)
    found = read_back(folder, texts, as_stored=overruled)

    def failure(file: str, message: str) -> Refused:
        return Refused(Check.PROOF_FAILED, file, f"After repair, {message}")

    if "error" in found:
        file = found.get("file", "tokenizer_config.json")
        raise failure(file, f"transformers cannot load it: {found['error']} Correct that setting.")
    for text, ours, theirs in zip(texts, expected, found["ids"], strict=True):
        if ours != theirs:
            message = f"transformers gives {text[:80]!r} other ids than tokenizer.json does."
            raise failure("tokenizer_config.json", f"{message} Remove its unusual settings.")
    facts = {f"{role}_token_id": tokenizer.id_of(f"{role}_token") for role in ("bos", "eos", "pad")}
    wrapping = tokenizer.backend.encode("").ids
    for key, value in (
        facts | {"size": tokenizer.backend.get_vocab_size(), "wrapping": wrapping}
    ).items():
        if found[key] != value:
            message = f"transformers finds the {key} {found[key]}, not {value}."
            raise failure("tokenizer_config.json", f"{message} Remove its unusual settings.")
    if overruled and sample:
        own = slice(-len(sample), None)
        if share := differing_share(found["auto_ids"][own], expected[own]):
            message = (
                f"On your data, AutoTokenizer gives {share:.2%} of tokens other ids than training "
                "does. Load the tokenizer with PreTrainedTokenizerFast."
            )
            findings.note(Check.REBUILT_FROM_CLASS, "tokenizer_config.json", message)
