"""Reading a folder back with the real transformers, as the user's next tool would."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from launcher.model.config import quietly
from launcher.preflight.checks.generation import GENERATION
from launcher.preflight.draft import SETTINGS
from launcher.preflight.findings import Check, Findings, Refused, one_line
from launcher.preflight.stock import encode
from launcher.tokenizer import Tokenizer
from launcher.tokenizer.probes import PROBES, differing_share, encode_all


def prove(
    folder: Path, tokenizer: Tokenizer, sample: Sequence[str], overruled: bool, findings: Findings
) -> None:
    """Stock transformers must give the ids of tokenizer.json, on the probes and on `sample`."""
    from transformers import AutoTokenizer, GenerationConfig, PreTrainedTokenizerFast

    added = list(tokenizer.backend.get_added_tokens_decoder().values())
    markers = [f"word{token.content}word {token.content}\n" for token in added[:32] + added[-32:]]
    texts = [*PROBES, *markers, *sample]
    expected = encode_all(tokenizer.backend, texts)
    with _loading(SETTINGS):
        automatic = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
        stock = PreTrainedTokenizerFast.from_pretrained(folder) if overruled else automatic
        ids, wrapping = encode(stock, texts), stock.encode("", verbose=False)
        automatic_ids = encode(automatic, sample) if overruled else []
    if (folder / GENERATION).exists():
        with _loading(GENERATION):
            GenerationConfig.from_pretrained(folder).validate(strict=True)

    facts: dict[str, tuple[object, object]] = {
        f"the ids of {text[:80]!r}": (theirs, ours)
        for text, theirs, ours in zip(texts, ids, expected, strict=True)
    }
    for role in ("bos_token", "eos_token", "pad_token"):
        facts[f"the id of {role}"] = getattr(stock, f"{role}_id"), tokenizer.id_of(role)
    facts["the number of tokens"] = len(stock), tokenizer.backend.get_vocab_size()
    facts["the tokens around a text"] = wrapping, tokenizer.backend.encode("").ids
    for subject, (theirs, ours) in facts.items():
        if theirs != ours:
            message = f"After repair, transformers and tokenizer.json disagree on {subject}."
            raise Refused(Check.PROOF_FAILED, SETTINGS, f"{message} Remove its unusual settings.")
    if automatic_ids and (share := differing_share(automatic_ids, expected[-len(sample) :])):
        message = (
            f"On your data, AutoTokenizer gives {share:.2%} of tokens other ids than training "
            "does. Load the tokenizer with PreTrainedTokenizerFast."
        )
        findings.note(Check.REBUILT_FROM_CLASS, SETTINGS, message)


@contextmanager
def _loading(file: str) -> Iterator[None]:
    try:
        with quietly():
            yield
    except Exception as error:  # whatever the library raises is the finding
        message = f"After repair, transformers cannot load it: {one_line(error)}"
        raise Refused(Check.PROOF_FAILED, file, f"{message} Correct that setting.") from error
