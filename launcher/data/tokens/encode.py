"""Text with spans of characters, to token ids with spans of tokens."""

import re
from array import array
from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate

from tokenizers import Encoding

from launcher.data.tokens.markers import BREAK, LiteralTokenizer, any_of
from launcher.tokenizer import Tokenizer

Span = tuple[int, int]
SLICE = 2**16  # characters


@dataclass(frozen=True, slots=True)
class Passage:
    text: str
    spans: tuple[Span, ...]  # the characters to train on
    answer_apart: bool = False  # the last answer is encoded apart from its prompt, as in inference


@dataclass(frozen=True, slots=True)
class Tokens:
    ids: "array[int]"
    spans: tuple[Span, ...]  # the tokens to train on

    def target_bytes(self) -> bytearray:
        targets = bytearray(len(self.ids))
        for start, end in self.spans:
            targets[start:end] = b"\1" * (end - start)
        return targets


class Encoder:
    """Gives the ids that the tokenizer gives for a whole passage, and BOS where that is missing.

    The tokenizer starts afresh at a special token, so a passage may be cut just before one.
    A system prompt or a history that many passages share is then encoded once.
    """

    def __init__(self, tokenizer: Tokenizer, markers: set[str]):
        self._tokenizer, self._markers = tokenizer, markers
        self._backend = backend = tokenizer.backend
        added = backend.get_added_tokens_decoder()
        cuts = [
            token.content
            for token in added.values()
            if token.content in markers
            and not (token.lstrip or token.single_word or (token.normalized and backend.normalizer))
            and not any(token.content in other.content[1:] for other in added.values())
        ]
        self._cut = re.compile(f"(?={any_of(cuts)})")
        self._swallows_space = {index for index, token in added.items() if token.rstrip}
        self._bos = tokenizer.id_of("bos_token") if tokenizer.adds_bos else None

    @cached_property
    def _literal(self) -> LiteralTokenizer:
        return LiteralTokenizer(self._tokenizer, self._markers)

    @cached_property
    def _anchor(self) -> str:
        """What stands before an answer that is encoded apart, and is then removed from its ids.

        It takes the dummy space that some tokenizers put first, and merges with nothing after it.
        """
        if self._backend.encode("a", add_special_tokens=False).tokens[:1] == ["a"]:
            return ""
        vocabulary = self._backend.get_vocab(with_added_tokens=False)
        merging = {character for token in vocabulary for character in token[:-1]}
        letters = {token for token in vocabulary if len(token) == 1 and token.isalpha()}
        return max(letters - merging, default="\ufdd2")  # or a noncharacter, encoded as bytes

    @cached_property
    def _anchor_tokens(self) -> int:
        return len(self._backend.encode(self._anchor, add_special_tokens=False))

    def encode(self, passages: Sequence[Passage]) -> list[Tokens]:
        distinct: dict[str, str] = {}  # each piece is held once, however many passages have it
        cut = [
            [distinct.setdefault(piece, piece) for piece in self._cut_up(passage)]
            for passage in passages
        ]
        usual = [piece for piece in distinct if BREAK not in piece]
        encodings = self._backend.encode_batch(usual, add_special_tokens=False)
        known = {
            piece: (array("i", encoding.ids), encoding)
            for piece, encoding in zip(usual, encodings, strict=True)
        }
        for piece in distinct:
            if piece not in known:
                encoding = self._literal.backend.encode(piece, add_special_tokens=False)
                known[piece] = array("i", self._literal.true_ids(encoding.ids)), encoding
        return [
            self._join(pieces, [known[piece] for piece in pieces], passage)
            for pieces, passage in zip(cut, passages, strict=True)
        ]

    def _cut_up(self, passage: Passage) -> list[str]:
        if not passage.answer_apart:
            return self._cut.split(passage.text)
        start = passage.spans[-1][0]
        prompt, answer = passage.text[:start], self._anchor + passage.text[start:]
        return self._cut.split(prompt) + self._cut.split(answer)

    def pieces(self, text: Tokens, length: int) -> list[Tokens]:
        """A long text in sequences of at most `length`, in which each token is a target once.

        Each starts with BOS or, for a model without one, with the last token of the one before.
        """
        pieces = []
        for start in range(1, len(text.ids), length - 1):
            ids = text.ids[start - 1 : start - 1 + length]
            if self._bos is not None and start > 1:
                ids[0] = self._bos
            pieces.append(Tokens(ids, ((1, len(ids)),)))
        return pieces

    def far_exceeds(self, text: str, limit: int) -> bool:
        """Whether text is surely over `limit` tokens. It encodes no more than it must."""
        count = 0
        for start in range(0, len(text) if len(text) > limit else 0, SLICE):
            piece = text[start : start + SLICE].replace(BREAK, "")
            # A cut can add tokens: as many as the longest token has characters.
            count += len(self._backend.encode(piece)) - 256
            if count > limit:
                return True
        return False

    def _join(
        self, pieces: list[str], encoded: list[tuple["array[int]", Encoding]], passage: Passage
    ) -> Tokens:
        ids, token_starts = array("i"), []
        for piece_ids, _ in encoded:
            token_starts.append(len(ids))
            ids += piece_ids
        starts = [0, *accumulate(map(len, pieces))]

        def token_at(character: int) -> int:
            index = bisect_right(starts, character) - 1
            return token_starts[index] + _token_at(encoded[index][1], character - starts[index])

        shift = int(self._bos is not None and self._bos not in ids[:2])
        spans, token_spans = list(passage.spans), []
        if passage.answer_apart:
            spans[-1] = spans[-1][0], spans[-1][1] + len(self._anchor)
        for start, end in spans:
            # A token that holds any character of an answer is a target, unless it is a marker
            # that only swallowed the answer's leading space.
            first, last = token_at(start), min(token_at(end - 1), len(ids) - 1)
            if start and first < last and ids[first] in self._swallows_space:
                first += token_at(start - 1) == first
            token_spans.append((max(first + shift, 1), last + 1 + shift))
        if shift and self._bos is not None:
            ids.insert(0, self._bos)
        if passage.answer_apart:
            first, last = token_spans[-1]
            del ids[first : first + self._anchor_tokens]
            token_spans[-1] = first, last - self._anchor_tokens
        return Tokens(ids, tuple(token_spans))


def _token_at(encoding: Encoding, character: int) -> int:
    """The token that holds a character or, if the tokenizer dropped that, the next one."""
    token = encoding.char_to_token(character) if character else 0
    if token is None:
        return bisect_right([end for _, end in encoding.offsets], character)
    return token
