"""What stock transformers makes of a folder. Also runs as a script, with a job on its input."""

import json
import sys
from pathlib import Path
from typing import Any


def report(folder: str, texts: list[str], as_stored: bool) -> dict[str, Any]:
    from transformers import AutoConfig, AutoTokenizer, GenerationConfig, PreTrainedTokenizerFast

    def encode(tokenizer: Any) -> list[list[int]]:
        return [tokenizer.encode(text, add_special_tokens=False, verbose=False) for text in texts]

    file = "config.json"
    found: dict[str, Any] = {}
    try:
        if (path := Path(folder, file)).exists() and "auto_map" not in json.loads(
            path.read_bytes()
        ):
            AutoConfig.from_pretrained(folder, trust_remote_code=False)
        file = "tokenizer_config.json"
        tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
        found = {"ids": encode(tokenizer)}
        if as_stored:
            tokenizer = PreTrainedTokenizerFast.from_pretrained(folder)
            found = {"auto_ids": found["ids"], "ids": encode(tokenizer)}
        found |= {
            key: getattr(tokenizer, key) for key in ("bos_token_id", "eos_token_id", "pad_token_id")
        }
        found |= {"size": len(tokenizer), "wrapping": tokenizer.encode("", verbose=False)}
        if Path(folder, file := "generation_config.json").exists():
            GenerationConfig.from_pretrained(folder).validate(strict=True)
    except Exception as error:  # noqa: BLE001  Whatever the library raises is the finding.
        found |= {"file": file, "error": " ".join(f"{type(error).__name__}: {error}".split())[:400]}
    return found


if __name__ == "__main__":
    sys.modules["torch"] = None  # type: ignore[assignment]
    print("\n" + json.dumps(report(**json.load(sys.stdin))))
