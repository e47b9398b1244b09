"""The tokenizer as Megatron-LM wants it: the simplest of its three kinds that keeps every id."""

import json
import math
import shlex
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import tokenizers
from sentencepiece import SentencePieceProcessor

from launcher import preflight
from launcher.errors import LaunchError
from launcher.export.destination import Exported, new_folder
from launcher.export.rules import Rules
from launcher.inference.result import read_json, trained_folder
from launcher.model import adapter as adapters
from launcher.model.config import text_values
from launcher.tokenizer import Tokenizer
from launcher.tokenizer.byte_level import merges_file
from launcher.tokenizer.spm import PROTO

DIVISOR = 128  # Megatron's default for --make-vocab-size-divisible-by
GPT2_END = "<|endoftext|>"  # GPT2BPETokenizer ends documents with this, and has no option for it
Encoder = Callable[[str], list[int]]


@dataclass(frozen=True)
class Kind:
    name: str
    flags: dict[str, str]  # each names a path within the output folder
    files: Callable[[Rules], dict[str, bytes] | None]  # None where it is not this kind at all
    reader: Callable[[Path], tuple[Encoder, int, int | None]]  # also the size and the end id


def export_megatron(name: str, out: Path, tensor_parallel: int) -> Exported:
    tokenizer, config, is_converted = _read_tokenizer(name)
    rows = text_values(config).get("vocab_size")
    rules = Rules(tokenizer)
    expected = _expected(rules, is_converted)
    size, notes = max(rules.tokens) + 1, []
    with new_folder(out) as draft:
        for kind in KINDS:
            if (files := kind.files(rules)) is None:
                continue
            for file, content in files.items():
                (draft / file).write_bytes(content)
            encode, found_size, end_id = kind.reader(draft)
            wrong = [text for text, ids in expected.items() if encode(text) != ids]
            if wrong:
                notes.append(f"{kind.name} would give other ids for {wrong[0]!r}.")
            elif (found_size, end_id) != (size, tokenizer.id_of("eos_token")):
                notes.append(f"{kind.name} would have another vocabulary size or end token.")
            else:
                break
            for file in files:
                (draft / file).unlink()
        else:
            raise LaunchError(f"No Megatron tokenizer keeps these ids. {' '.join(notes)}")

    multiple = DIVISOR * tensor_parallel
    padded = math.ceil(size / multiple) * multiple
    if rows and rows != padded:
        notes.append(f"The model's embedding has {rows} rows; Megatron's will have {padded}.")
    flags = {
        "--tokenizer-type": kind.name,
        **{flag: str(out / name) for flag, name in kind.flags.items()},
        "--make-vocab-size-divisible-by": str(DIVISOR),
        "--tensor-model-parallel-size": str(tensor_parallel),
    }
    usage = shlex.join(word for pair in flags.items() for word in pair)
    usage += f"\npadded vocabulary size: {padded} ({size} tokens)"
    return Exported([out], f"{len(expected)} test texts keep their ids", notes, usage)


def _read_tokenizer(name: str) -> tuple[Tokenizer, dict[str, Any], bool]:
    """The tokenizer, the model's config if there is one, and whether tokenizer.json is new.

    `name` may also be a folder with no model, or one vocabulary file.
    """
    run, folder = trained_folder(name)
    if run:
        return Tokenizer.load(folder), read_json(run.base / "config.json"), False
    found = preflight.tokenizer_files(name)
    is_converted = "tokenizer.json" not in found
    if not folder.is_file() and ("config.json" in found or adapters.CONFIG in found):
        diagnosis = preflight.inspect(name, download_weights=False)
        return diagnosis.tokenizer, diagnosis.config, is_converted
    return preflight.inspect_tokenizer(name), {}, is_converted


def _expected(rules: Rules, is_converted: bool) -> dict[str, list[int]]:
    original = rules.sentencepiece if is_converted else None
    exact = original and len(original.pieces) == len(rules.tokens)
    encode = original.processor.encode if original and exact else rules.encode
    # Megatron adds BOS and EOS by id. Any other added token has to be found in the text.
    named = rules.tokenizer.named_tokens.values()
    added = [rules.tokens[index] for index in rules.whole_tokens]
    texts = [*rules.probes, *(f"{token}a {token} b" for token in added if token not in named)]
    return {text: encode(text) for text in texts}


def _gpt2_files(rules: Rules) -> dict[str, bytes] | None:
    if not rules.is_byte_level:
        return None
    vocabulary = {token: index for index, token in sorted(rules.tokens.items())}
    # ASCII, because Megatron opens this file in the locale's encoding.
    return {"vocab.json": json.dumps(vocabulary).encode(), "merges.txt": merges_file(rules.merges)}


def _gpt2_reader(folder: Path) -> tuple[Encoder, int, int | None]:
    vocabulary = json.loads((folder / "vocab.json").read_bytes())
    lines = (folder / "merges.txt").read_text("utf-8").split("\n")[1:-1]  # as Megatron cuts it
    merges = [(left, right) for left, right in map(str.split, lines)]
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, merges))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    return lambda text: backend.encode(text).ids, len(vocabulary), vocabulary.get(GPT2_END)


def _sentencepiece_files(rules: Rules) -> dict[str, bytes] | None:
    if rules.sentencepiece:
        return {"tokenizer.model": rules.tokenizer.files["tokenizer.model"]}
    unknown = rules.spec["model"].get("unk_token")
    if not rules.is_sentencepiece_bpe or unknown not in rules.scores:
        return None
    model, piece = PROTO.ModelProto(), PROTO.ModelProto.SentencePiece
    for index, token in sorted(rules.tokens.items()):
        kind = piece.BYTE if rules.is_byte_token(token) else piece.NORMAL
        if index in rules.whole_tokens:
            kind = piece.CONTROL if rules.whole_tokens[index] else piece.USER_DEFINED
        kind = piece.UNKNOWN if token == unknown else kind
        model.pieces.add(piece=token, score=rules.scores[token], type=kind)
    model.trainer_spec.model_type = PROTO.TrainerSpec.BPE
    model.trainer_spec.byte_fallback = True
    for role in ("bos", "eos", "unk"):
        if token := rules.tokenizer.named_tokens.get(f"{role}_token", ""):
            setattr(model.trainer_spec, f"{role}_piece", token)
    model.normalizer_spec.name = "identity"
    model.normalizer_spec.remove_extra_whitespaces = False
    model.normalizer_spec.add_dummy_prefix = rules.tokens[rules.encode("a")[0]].startswith("▁")
    return {"tokenizer.model": model.SerializeToString()}


def _sentencepiece_reader(folder: Path) -> tuple[Encoder, int, int | None]:
    model = SentencePieceProcessor(model_proto=(folder / "tokenizer.model").read_bytes())
    return model.encode, model.get_piece_size(), model.eos_id()


def _hugging_face_reader(folder: Path) -> tuple[Encoder, int, int | None]:
    from transformers import AutoTokenizer

    loaded = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    return (
        lambda text: loaded.encode(text, add_special_tokens=False),
        len(loaded),
        loaded.eos_token_id,
    )


KINDS = (
    Kind(
        "GPT2BPETokenizer",
        {"--vocab-file": "vocab.json", "--merge-file": "merges.txt"},
        _gpt2_files,
        _gpt2_reader,
    ),
    Kind(
        "GPTSentencePieceTokenizer",
        {"--tokenizer-model": "tokenizer.model"},
        _sentencepiece_files,
        _sentencepiece_reader,
    ),
    Kind(
        "HuggingFaceTokenizer",
        {"--tokenizer-model": ""},
        lambda rules: {
            name: data for name, data in rules.tokenizer.files.items() if "/" not in name
        },
        _hugging_face_reader,
    ),
)
