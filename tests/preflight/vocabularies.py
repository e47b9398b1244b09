"""Small tokenizers, trained here, whose ids come straight from sentencepiece or tokenizers."""

import base64
import io
import random
from collections.abc import Sequence
from functools import cache
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray
from sentencepiece import SentencePieceProcessor, SentencePieceTrainer
from tokenizers import Tokenizer, decoders, models, normalizers, processors, trainers
from tokenizers import pre_tokenizers as pre

Json = dict[str, Any]
Tensors = dict[str, NDArray[np.float32]]
Verdict = Literal["healthy", "repair", "usable", "refuse"]

PIECES = 480
HIDDEN = 32
CONTEXT = 256
EMBEDDING = "model.embed_tokens.weight"
HEAD = "lm_head.weight"
WEIGHTS = "model.safetensors"
GENERIC_CLASS = "PreTrainedTokenizerFast"
VOCABULARY_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json", "merges.txt")

TEXT_START, TEXT_END = "<|startoftext|>", "<|endoftext|>"
TURN_START, TURN_END = "<|im_start|>", "<|im_end|>"
SPARE = "<|reserved_0|>"
CHAT_TEMPLATE = (
    "{% for turn in messages %}"
    "<|im_start|>{{ turn['role'] }}\n{{ turn['content'] }}<|im_end|>\n"
    "{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
DIALOGUE = [
    {"role": "user", "content": "where is the river?"},
    {"role": "assistant", "content": "the river is under the bridge."},
]
PROBES = (
    "the river is under the bridge.",
    " one leading space",
    "   three leading spaces",
    "two  spaces and    four",
    "trailing space ",
    "line one\nline two\n\nline four",
    "\nleading newline",
    "def count(items):\n    return\tlen(items)",
    "in 2024 we counted 1234567 stones",
    "it's late, isn't it?",
    "caf\u00e9 and cafe\u0301",
    "你好，世界",
    "good 🙂 morning 👩\u200d🔬",
    " ",
    "",
)


def corpus(seed: int = 0) -> list[str]:
    """Nonsense lines with prose, numbers, indentation and a little Chinese."""
    words = """
        the the the a is is and in it we under over where river bridge stones morning good
        late line one two three four leading trailing space spaces newline counted count
        items return def len user assistant garden window harbour lantern winter market
        yellow quiet carry follow between it's isn't 2024 1234 567 café 你好
    """.split()  # noqa: SIM905
    rng = random.Random(seed)
    lines = []
    for _ in range(600):
        indent = rng.choice(("", "", "", "  ", "    "))
        sentence = " ".join(rng.choices(words, k=rng.randint(4, 12)))
        lines.append(indent + sentence + rng.choice(".,?:"))
    return lines


@cache
def train_sentencepiece(dummy_prefix: bool = True, seed: int = 0) -> bytes:
    """A byte-fallback BPE that keeps whitespace, with unk, bos and eos at 0, 1 and 2."""
    model = io.BytesIO()
    SentencePieceTrainer.train(
        sentence_iterator=iter(corpus(seed)),
        model_writer=model,
        model_type="bpe",
        vocab_size=PIECES,
        byte_fallback=True,
        split_digits=True,
        character_coverage=1.0,
        normalization_rule_name="identity",
        add_dummy_prefix=dummy_prefix,
        remove_extra_whitespaces=False,
        allow_whitespace_only_pieces=True,
        num_threads=1,
        minloglevel=2,
    )
    return model.getvalue()


def convert_sentencepiece(model: bytes, dummy_prefix: bool = True) -> Tokenizer:
    """The tokenizer.json twin of a SentencePiece model, checked against it on the probes."""
    source = SentencePieceProcessor(model_proto=model)
    vocab = {source.id_to_piece(index): index for index in range(source.get_piece_size())}
    merges = [  # the pieces of a freshly trained BPE are already in merge order
        (piece[:cut], piece[cut:])
        for piece in vocab
        for cut in range(1, len(piece))
        if piece[:cut] in vocab and piece[cut:] in vocab
    ]
    twin = Tokenizer(
        models.BPE(vocab, merges, unk_token="<unk>", fuse_unk=True, byte_fallback=True)
    )
    before: list[Any] = [normalizers.Replace(" ", "▁")]
    after: list[Any] = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    if dummy_prefix:
        before.insert(0, normalizers.Prepend("▁"))
        after.append(decoders.Strip(" ", left=1))
    twin.normalizer = normalizers.Sequence(before)
    twin.decoder = decoders.Sequence(after)
    twin.add_special_tokens(["<unk>", "<s>", "</s>"])
    for text in PROBES:
        if twin.encode(text).ids != source.encode(text):
            raise RuntimeError(f"the converted tokenizer differs from its source on {text!r}")
    start_with(twin, "<s>")
    return twin


def train_byte_level(specials: Sequence[str]) -> Tokenizer:
    """A byte-level BPE whose ordinary tokens are followed by ``specials``."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre.ByteLevel(add_prefix_space=False)
    tokenizer.post_processor = processors.ByteLevel(trim_offsets=False)
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=PIECES, initial_alphabet=pre.ByteLevel.alphabet(), show_progress=False
    )
    tokenizer.train_from_iterator(corpus(), trainer)
    tokenizer.add_special_tokens(list(specials))
    return tokenizer


def start_with(tokenizer: Tokenizer, bos: str) -> None:
    tokenizer.post_processor = processors.TemplateProcessing(
        single=[bos, "$A"], special_tokens=[(bos, tokenizer.token_to_id(bos))]
    )


def split_digits(tokenizer: Tokenizer) -> Tokenizer:
    """Give the tokenizer a split rule of its own: one digit at a time, then GPT-2's rule."""
    steps = [pre.Digits(individual_digits=True), pre.ByteLevel(add_prefix_space=False)]
    tokenizer.pre_tokenizer = pre.Sequence(steps)
    return tokenizer


def encode(tokenizer: Tokenizer, text: str) -> list[int]:
    return list(tokenizer.encode(text, add_special_tokens=False).ids)


def tekken_file(tokens: list[bytes], pattern: str, specials: int = 20, unused: int = 0) -> dict:
    """The contents of a tekken.json of version 3. Its last `unused` tokens are past its size."""
    size = specials + len(tokens) - unused
    config = {"default_vocab_size": size, "default_num_special_tokens": specials}
    vocab = [
        {"rank": rank, "token_bytes": base64.b64encode(token).decode()}
        for rank, token in enumerate(tokens)
    ]
    return {"config": config | {"pattern": pattern, "version": "v3"}, "vocab": vocab}
