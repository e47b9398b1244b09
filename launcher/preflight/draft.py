"""A tokenizer under repair, and the files that it finally becomes."""

import json
from dataclasses import dataclass, field

import tokenizers

from launcher.files import json_bytes
from launcher.model.reading import Json
from launcher.preflight.checks.vocabulary import MERGES, MODEL, TOKENIZER_JSON, VOCAB, Vocabulary
from launcher.preflight.findings import Check, Findings, Refused
from launcher.preflight.folder import FolderFiles
from launcher.tokenizer import Tokenizer
from launcher.tokenizer.byte_level import merges_file, merges_of
from launcher.tokenizer.spec import added_token, build, is_byte_level, new_spec, vocabulary
from launcher.tokenizer.value import PROCESSOR_TEMPLATE

SETTINGS = "tokenizer_config.json"
NAMES_MAP = "special_tokens_map.json"
ADDED = "added_tokens.json"
POST_PROCESSOR = "post_processor"
WIDEST_GAP = 2**16


@dataclass
class Draft:
    source: FolderFiles
    vocabulary: Vocabulary
    settings: Json
    findings: Findings
    templates: dict[str, bytes] = field(default_factory=dict)  # the .jinja files
    processor_template: bytes | None = None  # chat_template.json, if it holds another template
    new_ids: set[int] = field(default_factory=set)  # tokens that the source did not have
    needed_ids: set[int] = field(default_factory=set)  # tokens that the model must be able to learn
    marker_ids: set[int] = field(default_factory=set)  # tokens that a chat template prints
    chosen_ids: set[int] = field(default_factory=set)  # tokens that the recipe gives a new use
    turn_end_ids: list[int] = field(default_factory=list)
    overruled: bool = False  # whether AutoTokenizer ignores the class that we declare

    def __post_init__(self) -> None:
        self.spec = self.vocabulary.spec
        self.ids = vocabulary(self.spec)
        self.added = {token["content"]: token for token in self.spec["added_tokens"]}
        self.end = max(self.ids.values()) + 1
        self._stored: Json | None = None
        self._built: tuple[Json, tokenizers.Tokenizer] | None = None
        if self.vocabulary.backend:  # there is a sound tokenizer.json
            self._stored = self._signature()
            self._built = self._stored, self.vocabulary.backend

    def _signature(self) -> Json:
        """The spec with its vocabulary reduced to a length: a cheap way to notice edits."""
        model = self.spec["model"]
        sizes = {key: len(v) if isinstance(v, dict | list) else v for key, v in model.items()}
        return {part: json.dumps(v) for part, v in (self.spec | {"model": sizes}).items()}

    @property
    def backend(self) -> tokenizers.Tokenizer:
        """The spec as a working tokenizer. Building is slow, so it is cached until an edit."""
        now = self._signature()
        before = self._built[0] if self._built else {}
        edited = {part for part in now.keys() | before.keys() if now.get(part) != before.get(part)}
        try:
            if self._built is None or edited - {POST_PROCESSOR}:
                self._built = now, build(self.spec)
            elif edited:  # a post-processor can be replaced without building the vocabulary again
                bare = new_spec({"type": "BPE", "vocab": {}, "merges": []})
                bare[POST_PROCESSOR] = self.spec[POST_PROCESSOR]
                self._built[1].post_processor = build(bare).post_processor
                self._built = now, self._built[1]
        except ValueError as error:
            message = f"It cannot be made into a tokenizer: {error}. Download it again."
            raise Refused(Check.DAMAGED_VOCABULARY, self.vocabulary.origin, message) from error
        return self._built[1]

    def text_of(self, id_: object) -> str | None:
        return next((text for text, known in self.ids.items() if known == id_), None)

    def id_of(self, role: str) -> int | None:
        return self.ids.get(text) if (text := self.settings.get(role)) else None

    def add(self, text: str, id_: int | None = None, *, special: bool = True) -> Json:
        """Make `text` an added token: at its own id if it has one, else at `id_` or the end."""
        if text not in self.ids:
            if id_ is None:
                self.new_ids.add(id_ := self.end)
            self.ids[text], self.end = id_, max(self.end, id_ + 1)
        if text not in self.added:
            self.added[text] = added_token(text, self.ids[text], special)
            self.spec["added_tokens"].append(self.added[text])
        return self.added[text]

    def close_gaps(self, file: str) -> list[int]:
        """Fill unused ids with placeholders, because added tokens are renumbered on load."""
        model = self.spec["model"]["vocab"]
        if self.end - len(self.ids) > WIDEST_GAP:
            message = f"It declares the id {self.end - 1:,}, far past the other tokens. Correct it."
            raise Refused(Check.ADDED_TOKEN_IDS, file, message)
        first = len(model) if isinstance(model, list) else 0  # a unigram model may repeat a piece
        gaps = sorted(set(range(first, self.end)) - set(self.ids.values()))
        for id_ in gaps:
            self.add(f"<|unused_{id_}|>", id_)
        if isinstance(model, dict):
            last = max(model.values())
            model.update({text: self.ids[text] for text in self.added if self.ids[text] < last})
        self.spec["added_tokens"].sort(key=lambda token: token["id"])
        return gaps

    def finish(self) -> Tokenizer:
        source, sound = self.source, self.vocabulary.sound
        files = dict(self.templates)
        if self.processor_template:
            files[PROCESSOR_TEMPLATE] = self.processor_template
        if self._signature() == self._stored:
            files[TOKENIZER_JSON] = source.contents[TOKENIZER_JSON]
        else:
            files[TOKENIZER_JSON] = self.backend.to_str(pretty=True).encode()
        files |= {name: source.contents[name] for name in (MODEL, VOCAB, MERGES) if name in sound}
        if is_byte_level(self.spec):
            if VOCAB not in files:
                files[VOCAB] = json_bytes(self.spec["model"]["vocab"])
            if MERGES not in files:
                files[MERGES] = merges_file(merges_of(self.spec))

        # Tools that read tokenizer.model or vocab.json find the added tokens only here.
        pieces = self.vocabulary.pieces
        own = len(pieces.pieces if pieces else self.spec["model"]["vocab"])
        beyond = {text: token["id"] for text, token in self.added.items() if token["id"] >= own}
        if beyond and (pieces or ADDED in source):
            files[ADDED] = source.to_bytes(ADDED, beyond)
        if ADDED in files or "added_tokens_decoder" in self.settings:
            self.settings["added_tokens_decoder"] = {
                str(token["id"]): {key: value for key, value in token.items() if key != "id"}
                for token in sorted(self.added.values(), key=lambda token: token["id"])
            }
        files[SETTINGS] = source.to_bytes(SETTINGS, self.settings)
        if NAMES_MAP in source:
            names = Tokenizer(files).named_tokens
            if extra := self.settings.get("additional_special_tokens"):
                names |= {"additional_special_tokens": extra}
            files[NAMES_MAP] = source.to_bytes(NAMES_MAP, names)
        return Tokenizer(files)
