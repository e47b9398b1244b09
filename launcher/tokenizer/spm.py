"""A SentencePiece model as a tokenizer.json that gives the same ids."""

import base64
import random
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from google.protobuf.message import DecodeError
from sentencepiece import SentencePieceProcessor, sentencepiece_model_pb2
from tokenizers import normalizers

from launcher.model.reading import Json
from launcher.tokenizer.spec import added_token, library_errors, new_spec

PROTO: Any = sentencepiece_model_pb2  # its classes are made at run time
ModelProto, TrainerSpec = PROTO.ModelProto, PROTO.TrainerSpec
Piece = ModelProto.SentencePiece
SPACE = "▁"
PRIVATE_USE = 0x100000  # the start of a plane that no normalizer touches
NEVER = -1e4  # a unigram score for pieces that SentencePiece does not match in text


@dataclass(frozen=True)
class SentencePieceModel:
    processor: SentencePieceProcessor
    proto: Any

    @classmethod
    def parse(cls, content: bytes) -> "SentencePieceModel":
        """Raises ValueError if `content` is not a whole model."""
        try:
            proto = ModelProto.FromString(content)
            # The specs come last, so a file that is cut between two pieces lacks them.
            if not (proto.HasField("trainer_spec") and proto.HasField("normalizer_spec")):
                raise ValueError("it ends early")
            if not all(isinstance(piece.piece, str) for piece in proto.pieces):
                raise ValueError("a piece is not UTF-8")
            if proto.trainer_spec.model_type == TrainerSpec.WORD:
                raise ValueError("word models are not supported")
            return cls(SentencePieceProcessor(model_proto=content), proto)
        except (DecodeError, RuntimeError) as error:
            raise ValueError("it is cut short or corrupt") from error

    @cached_property
    def pieces(self) -> list[tuple[str, float, int]]:
        return [(piece.piece, piece.score, piece.type) for piece in self.proto.pieces]

    def of_type(self, *kinds: int) -> dict[str, int]:
        return {text: id_ for id_, (text, _, kind) in enumerate(self.pieces) if kind in kinds}

    @cached_property
    def ordinary(self) -> dict[str, int]:
        return self.of_type(Piece.NORMAL)

    @cached_property
    def user_defined(self) -> dict[str, int]:
        return self.of_type(Piece.USER_DEFINED)

    @property
    def named_tokens(self) -> dict[str, str]:
        model = self.processor
        ids = {"bos": model.bos_id(), "eos": model.eos_id(), "unk": model.unk_id()}
        return {f"{role}_token": self.pieces[id_][0] for role, id_ in ids.items() if id_ >= 0}

    def spec(self) -> Json:
        unigram = self.proto.trainer_spec.model_type == TrainerSpec.UNIGRAM
        spec = new_spec(self._unigram() if unigram else self._bpe())
        specials = self.of_type(Piece.UNKNOWN, Piece.CONTROL)
        spec["added_tokens"] = [added_token(text, id_) for text, id_ in specials.items()]
        spec["normalizer"] = {"type": "Sequence", "normalizers": self._normalizers()}
        spec["decoder"] = {"type": "Sequence", "decoders": self._decoders()}
        if self.user_defined and not unigram:
            # As added tokens they would each be followed by a dummy prefix. So they are cut out
            # after normalizing instead, and `ignore_merges` looks each one up whole.
            spec["pre_tokenizer"] = {
                "type": "Split",
                "pattern": {"Regex": _any_of(self.user_defined)},
                "behavior": "Isolated",
                "invert": False,
            }
        return spec

    def _bpe(self) -> Json:
        ordinary = self.ordinary
        # SentencePiece takes the best score, and the leftmost of equals. Preferring the longer
        # left half comes nearest to that, and is exact for runs of spaces.
        ranked = sorted(
            (-self.pieces[id_][1], -cut, id_, [text[:cut], text[cut:]])
            for text, id_ in ordinary.items()
            for cut in range(1, len(text))
            if text[:cut] in ordinary and text[cut:] in ordinary
        )
        return {
            "type": "BPE",
            "unk_token": self.named_tokens["unk_token"],
            "fuse_unk": True,
            "byte_fallback": self.proto.trainer_spec.byte_fallback,
            "ignore_merges": bool(self.user_defined),
            "vocab": {text: id_ for id_, (text, _, _) in enumerate(self.pieces)},
            "merges": [merge[-1] for merge in ranked],
        }

    def _unigram(self) -> Json:
        def score(text: str, stored: float, kind: int) -> float:
            if kind == Piece.USER_DEFINED:
                return 0.1 * (len(text.encode()) - 1)  # SentencePiece's bonus
            return stored if kind == Piece.NORMAL else NEVER

        return {
            "type": "Unigram",
            "unk_id": self.processor.unk_id(),
            "byte_fallback": self.proto.trainer_spec.byte_fallback,
            "vocab": [[piece[0], score(*piece)] for piece in self.pieces],
        }

    def _normalizers(self) -> list[Json]:
        spec = self.proto.normalizer_spec
        space = SPACE if spec.escape_whitespaces else " "
        steps = self._character_map() if spec.precompiled_charsmap else []
        if spec.remove_extra_whitespaces:
            steps.append(_replace("Regex", r"\A +|(?<= ) +", ""))
            steps.append(_replace("Regex", rf"(?<![ {space}])[ {space}]+\z", ""))
        if spec.add_dummy_prefix and self.proto.trainer_spec.treat_whitespace_as_suffix:
            steps.append(_replace("Regex", r"(?<=[\s\S])\z", space))
        elif spec.add_dummy_prefix:
            steps.append({"type": "Prepend", "prepend": space})
        return [*steps, _replace("String", " ", space)]

    def _character_map(self) -> list[Json]:
        table = self.proto.normalizer_spec.precompiled_charsmap
        with library_errors():
            normalize = normalizers.Precompiled(table).normalize_str
            # SentencePiece does not normalize user-defined symbols, so swap them out meanwhile.
            exempt = [text for text in self.user_defined if normalize(text) != text]
            carriage_return = normalize("\r")
        stand_ins = {
            text: chr(PRIVATE_USE + place)
            for place, text in enumerate(sorted(exempt, key=len, reverse=True))
        }
        return [
            *(_replace("String", text, stand_in) for text, stand_in in stand_ins.items()),
            # The tokenizers library would map CR LF as one character, and lose the LF.
            _replace("String", "\r", carriage_return),
            {"type": "Precompiled", "precompiled_charsmap": base64.b64encode(table).decode()},
            *(_replace("String", stand_in, text) for text, stand_in in stand_ins.items()),
        ]

    def probes(self) -> list[str]:
        """Random runs of this model's own pieces, which exercise the order of its merges."""
        rng, texts = random.Random(0), list(self.ordinary) or [""]
        return ["".join(rng.choices(texts, k=20)).replace(SPACE, " ") for _ in range(100)]

    def _decoders(self) -> list[Json]:
        steps = [_replace("String", SPACE, " "), {"type": "ByteFallback"}, {"type": "Fuse"}]
        if not self.proto.normalizer_spec.add_dummy_prefix:
            return steps
        if self.proto.trainer_spec.treat_whitespace_as_suffix:
            return [*steps, _replace("Regex", r" \z", "")]
        return [*steps, {"type": "Strip", "content": " ", "start": 1, "stop": 0}]


def _replace(kind: str, pattern: str, content: str) -> Json:
    return {"type": "Replace", "pattern": {kind: pattern}, "content": content}


def _any_of(texts: dict[str, int]) -> str:
    """An Oniguruma pattern that matches the longest of `texts`."""
    return "|".join(
        "".join(char if char.isalnum() else f"\\x{{{ord(char):x}}}" for char in text)
        for text in sorted(texts, key=len, reverse=True)
    )
