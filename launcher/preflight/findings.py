"""Every check, once: its stable code, what it looks for, the harm, and what is done about it."""

from dataclasses import dataclass
from enum import Enum
from typing import Any, Literal

from launcher.errors import LaunchError
from launcher.model.reading import Json

Severity = Literal["note", "repair", "refuse"]


class Check(Enum):
    """A member's value is (the fault, what it would have caused, the repair or the remedy)."""

    MODEL_UNAVAILABLE = (
        "The folder does not exist, or the Hub repository is gated, private, missing or offline.",
        "Nothing can be loaded.",
        "Refused, with the remedy for each cause.",
    )
    DAMAGED_SETTINGS = (
        "A JSON settings file is missing, cut short, not UTF-8, or holds a malformed value.",
        "Loading would fail.",
        "Rebuilt if the other files hold all that it said, else refused.",
    )
    ARCHITECTURE = (
        "`model_type` or `architectures` is old or unknown, or the model cannot be trained.",
        "Tools that look the model's class up by name would fail.",
        "Old names are replaced. `launch check` and runs refuse a model that cannot be trained.",
    )
    MISSING_VOCABULARY = (
        "There is no vocabulary file, half of `vocab.json` and `merges.txt`, or no split rule.",
        "transformers would fail, or load a tokenizer of only a few tokens, silently.",
        "Refused. `tokenizer.path` can name the tokenizer.",
    )
    DAMAGED_VOCABULARY = (
        "A vocabulary file is cut short, corrupt, or a Git LFS stub.",
        "Loading would fail, here or in the next tool that prefers this file.",
        "Rebuilt from a sound vocabulary file, or left out. Refused if none is sound.",
    )
    FOREIGN_VOCABULARY = (
        "Two vocabulary files give different ids, or the vocabulary does not fit the embedding.",
        "The model would train on ids that mean other text to it.",
        "Refused, because resizing or guessing would hide the mix-up.",
    )
    UNKNOWN_CLASS = (
        "`tokenizer_class` names no class in transformers, or names the folder's own code.",
        "Loading would fail, or fall back to a class that gives other ids.",
        "`PreTrainedTokenizerFast` is named, which reads `tokenizer.json` as stored.",
    )
    NOT_PORTABLE = (
        "The tokenizer's settings can be read by transformers 5 only.",
        "transformers 4, and servers built on it, could not load the result.",
        "Written in the form that both read.",
    )
    REBUILT_FROM_CLASS = (
        "The tokenizer's class replaces the rules that are stored in `tokenizer.json`.",
        "Text would get other ids than in pretraining, silently.",
        "`PreTrainedTokenizerFast` is named. A note where the model type overrules any class.",
    )
    CONVERTED_VOCABULARY = (
        "There is only a SentencePiece model, a tiktoken file or a `tekken.json`.",
        "Each reader would convert it in its own way, and leading spaces would get other ids.",
        "A `tokenizer.json` that gives the same ids is written beside it.",
    )
    INEXACT_CONVERSION = (
        "No `tokenizer.json` can match the SentencePiece model fully, as with tied scores.",
        "A few tokens differ from SentencePiece's. Training and the saved tokenizer still agree.",
        "A note that says how far they differ.",
    )
    STORED_RULES = (
        "`tokenizer.json` stores truncation, padding or BPE dropout, or lacks its decoder.",
        "Text would be cut, padded, split at random or garbled in every tool that reads the file.",
        "The setting is removed, or the decoder added.",
    )
    ADDED_TOKEN_IDS = (
        "Added tokens' ids have gaps, or the files that declare them disagree.",
        "Tokens would be renumbered or matched differently on load, and use other tokens' rows.",
        "Gaps are filled with placeholders. Where files disagree, the vocabulary file decides.",
    )
    SPECIAL_TOKENS = (
        "A named token, such as `eos_token`, is empty, wrong, or not in the vocabulary.",
        "Loading would fail, or sequences would start and end on the wrong token.",
        "Taken from the vocabulary file, else from the ids in `config.json`.",
    )
    SPECIAL_TOKEN_IDS = (
        "The BOS or EOS id in `config.json` or `generation_config.json` is not the tokenizer's.",
        "Generation would start or stop on the wrong token.",
        "The tokenizer's ids are written.",
    )
    BOS_COUNT = (
        "BOS is missing or doubled, in plain encoding or in the chat template.",
        "Prompts would start differently from the text that the model was trained on.",
        "Exactly one is written where the model uses one.",
    )
    EOS_APPENDED = (
        "Plain encoding appends EOS.",
        "Every prompt would look like a finished text.",
        "It is no longer appended. Training adds the end of each answer itself.",
    )
    PAD_TOKEN = (
        "The pad token ends a turn, or its id is negative, out of range or not the tokenizer's.",
        "Masking or freezing the pad token would hit a real token, often the one that stops.",
        "Another existing token pads, or none does.",
    )
    MARKER_SPLIT = (
        "A special token or turn marker does not encode as one id.",
        "The model would learn fragments, and generation would not stop on them.",
        "It is made to match anywhere, and added to the vocabulary if it is not there.",
    )
    CHAT_TEMPLATE = (
        "The chat template cannot be read or rendered, or the recipe chooses another.",
        "Prompts at inference would differ from those in training.",
        "The template that training uses is saved with the model. A broken one is refused.",
    )
    STOP_TOKEN = (
        "Generation does not stop on EOS, or on the token that ends a turn.",
        "The model would talk on past its answer.",
        "The token is added to `eos_token_id`.",
    )
    GENERATION_CONFIG = (
        "Generation settings are invalid or contradict one another.",
        "The model would load, and the first `save_pretrained` would crash.",
        "Sampling is switched on if its settings are there. Other offending keys are removed.",
    )
    VOCABULARY_SIZE = (
        "A token has no embedding row, or `vocab_size` is not the number of rows.",
        "Loading would fail, or training would crash at the first use of the token.",
        "Spare rows are used, then the embedding grows. It never shrinks.",
    )
    UNTRAINED_ROWS = (
        "A token that the template, the data or `add_tokens` needs has new, blank or copied rows.",
        "Under LoRA the token could never be learned, so the model might never stop.",
        "New and blank rows are initialised. All are recorded, and LoRA trains them.",
    )
    DAMAGED_WEIGHTS = (
        "A weight file is missing, cut short, a Git LFS stub, or a pickle of more than tensors.",
        "Loading would fail, after the wait for a GPU.",
        "Refused, unless the folder holds sound weights in the other format.",
    )
    OLD_WEIGHTS_FORMAT = (
        "A `.bin` file is in the format of PyTorch before 1.6.",
        "torch would refuse to load it.",
        "The weights are written as safetensors. Nothing in the file is run.",
    )
    WEIGHTS_MISMATCH = (
        "A tensor or the output head is missing, or a shape is not what `config.json` says.",
        "Loading would fail, or part of the model would start from random values or be dropped.",
        "Refused. A note names any other tensors that the model does not use.",
    )
    ADAPTER = (
        "The folder is an adapter that lacks its new tokens' rows, or its base model.",
        "The new tokens would crash the model, or mean nothing to it.",
        "Refused if rows are lost. A note if the base is not on this machine.",
    )
    PROOF_FAILED = (
        "Stock transformers does not read the repaired folder back as it should.",
        "The next tool would fail on the result, or see other ids.",
        "Refused, and nothing is written.",
    )

    @property
    def code(self) -> str:
        return self.name.lower().replace("_", "-")


@dataclass(frozen=True)
class Finding:
    check: Check
    severity: Severity
    file: str
    message: str
    old: Any = None
    new: Any = None

    @property
    def code(self) -> str:
        return self.check.code

    @property
    def consequence(self) -> str:
        return self.check.value[1]

    def to_json(self) -> Json:
        keys = ("code", "severity", "file", "message", "consequence", "old", "new")
        return {key: getattr(self, key) for key in keys}


class Findings(list[Finding]):
    """What the checks have found so far."""

    def repair(self, check: Check, file: str, message: str, old: Any, new: Any) -> None:
        self.append(Finding(check, "repair", file, message, old, new))

    def note(self, check: Check, file: str, message: str, old: Any = None, new: Any = None) -> None:
        self.append(Finding(check, "note", file, message, old, new))


class Refused(LaunchError):
    """Something that training needs is lost, so the checks stop here."""

    def __init__(self, check: Check, file: str, message: str) -> None:
        super().__init__(f"{file}: {message}")
        self.finding = Finding(check, "refuse", file, message)


def one_line(error: BaseException) -> str:
    """A library's complaint, short enough to quote in a finding."""
    return " ".join(f"{type(error).__name__}: {error}".split())[:400].rstrip(".") + "."


def reference() -> str:
    """The text of docs/checks.md."""
    rows = [f"| `{check.code}` | {' | '.join(check.value)} |" for check in Check]
    head = [
        "# Preflight checks",
        "",
        "Each finding of [the preflight](preflight.md) carries one of these codes. This page is",
        "generated: `python -m launcher.preflight > docs/checks.md`.",
        "",
        "| Code | Fault | What it would cause | What is done |",
        "|---|---|---|---|",
    ]
    return "\n".join([*head, *rows]) + "\n"
