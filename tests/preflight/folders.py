"""Sound model folders in memory, written without transformers or the code under test."""

import hashlib
import json
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy
from sentencepiece import SentencePieceProcessor
from tokenizers import Tokenizer

from tests.preflight.vocabularies import (
    CHAT_TEMPLATE,
    CONTEXT,
    DIALOGUE,
    EMBEDDING,
    GENERIC_CLASS,
    HEAD,
    HIDDEN,
    PROBES,
    SPARE,
    TEXT_END,
    TEXT_START,
    TURN_END,
    TURN_START,
    WEIGHTS,
    Json,
    Tensors,
    convert_sentencepiece,
    encode,
    start_with,
    train_byte_level,
    train_sentencepiece,
)

# Records


@dataclass
class Truth:
    """What the tokenizer, the model and every checkpoint must agree on."""

    source: str  # the library that produced the ids
    probes: dict[str, list[int]]  # text -> ids, with no special tokens added
    bos_id: int | None
    eos_id: int
    adds_bos: bool  # whether plain encoding starts with bos_id
    stop_ids: list[int]  # generation must stop on each of these
    embedding_rows: int
    token_ids: dict[str, int]  # each must encode as this one id, also between words
    chat_ids: list[int] | None = None  # DIALOGUE through the chat template
    pad_must_not_be: list[int] = field(default_factory=list)
    rows_to_initialise: list[int] = field(default_factory=list)  # no other row may change
    vocabulary_files: list[str] = field(default_factory=list)  # a checkpoint keeps these


@dataclass
class Folder:
    """A model folder in memory. Dicts in ``files`` become JSON, bytes stay as they are."""

    files: dict[str, Any]
    tensors: Tensors
    truth: Truth

    def remove(self, *names: str) -> None:
        for name in names:
            del self.files[name]

    def set_tokenizer(self, **settings: Any) -> None:
        self.files["tokenizer_config.json"].update(settings)

    def set_ids(self, **ids: int | list[int]) -> None:
        """Set special token ids in both the model and the generation config."""
        self.files["config.json"].update(ids)
        self.files["generation_config.json"].update(ids)

    def split_weights(self) -> list[str]:
        """Store the weights as two indexed shards and return their file names."""
        shards = [f"model-0000{number}-of-00002.safetensors" for number in (1, 2)]
        homes = {key: shards[place % 2] for place, key in enumerate(self.tensors)}
        for shard in shards:
            self.files[shard] = pack({k: v for k, v in self.tensors.items() if homes[k] == shard})
        size = sum(tensor.nbytes for tensor in self.tensors.values())
        index = {"metadata": {"total_size": size}, "weight_map": homes}
        self.files[f"{WEIGHTS}.index.json"] = index
        self.tensors = {}
        return shards

    def write(self, directory: Path) -> None:
        weights = {WEIGHTS: pack(self.tensors)} if self.tensors else {}
        for name, content in (weights | self.files).items():  # files may replace the weights
            path = directory / name
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(content if isinstance(content, bytes) else to_json(content))


# File contents


def to_json(value: object) -> bytes:
    return (json.dumps(value, indent=2, ensure_ascii=False) + "\n").encode()


def pack(tensors: Tensors) -> bytes:
    return bytes(safetensors.numpy.save(tensors, metadata={"format": "pt"}))


def first_half(content: bytes) -> bytes:
    return content[: len(content) // 2]


def lfs_pointer(content: bytes) -> bytes:
    """The stub that a clone without git-lfs leaves in place of ``content``."""
    lines = (
        "version https://git-lfs.github.com/spec/v1",
        f"oid sha256:{hashlib.sha256(content).hexdigest()}",
        f"size {len(content)}",
    )
    return "".join(f"{line}\n" for line in lines).encode()


# Models


def random_tensors(shapes: dict[str, tuple[int, ...]]) -> Tensors:
    """Small random weights, except that normalisation scales are one."""
    rng = np.random.default_rng(0)
    tensors = {key: rng.normal(0, 0.02, shape).astype(np.float32) for key, shape in shapes.items()}
    for key, tensor in tensors.items():
        if tensor.ndim == 1 and key.endswith(".weight"):
            tensor.fill(1)
    return tensors


def llama_model(rows: int) -> tuple[Json, Tensors]:
    config = {
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        "vocab_size": rows,
        "hidden_size": HIDDEN,
        "intermediate_size": 2 * HIDDEN,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
        "num_key_value_heads": 2,
        "max_position_embeddings": CONTEXT,
        "rms_norm_eps": 1e-6,
        "tie_word_embeddings": False,
    }
    layer = "model.layers.0"
    shapes: dict[str, tuple[int, ...]] = {
        EMBEDDING: (rows, HIDDEN),
        HEAD: (rows, HIDDEN),
        "model.norm.weight": (HIDDEN,),
        f"{layer}.input_layernorm.weight": (HIDDEN,),
        f"{layer}.post_attention_layernorm.weight": (HIDDEN,),
        f"{layer}.mlp.gate_proj.weight": (2 * HIDDEN, HIDDEN),
        f"{layer}.mlp.up_proj.weight": (2 * HIDDEN, HIDDEN),
        f"{layer}.mlp.down_proj.weight": (HIDDEN, 2 * HIDDEN),
        **{f"{layer}.self_attn.{part}_proj.weight": (HIDDEN, HIDDEN) for part in "qkvo"},
    }
    return config, random_tensors(shapes)


def qwen2_model(rows: int) -> tuple[Json, Tensors]:
    config, tensors = llama_model(rows)
    config.update(architectures=["Qwen2ForCausalLM"], model_type="qwen2")
    for part in "qkv":
        tensors[f"model.layers.0.self_attn.{part}_proj.bias"] = np.zeros(HIDDEN, np.float32)
    return config, tensors


def gpt2_model(rows: int) -> tuple[Json, Tensors]:
    config = {
        "architectures": ["GPT2LMHeadModel"],
        "model_type": "gpt2",
        "vocab_size": rows,
        "n_embd": HIDDEN,
        "n_layer": 1,
        "n_head": 2,
        "n_positions": CONTEXT,
    }
    shapes: dict[str, tuple[int, ...]] = {
        "transformer.wte.weight": (rows, HIDDEN),
        "transformer.wpe.weight": (CONTEXT, HIDDEN),
    }
    biased: dict[str, tuple[int, ...]] = {
        "ln_f": (HIDDEN,),
        "h.0.ln_1": (HIDDEN,),
        "h.0.ln_2": (HIDDEN,),
        "h.0.attn.c_attn": (HIDDEN, 3 * HIDDEN),
        "h.0.attn.c_proj": (HIDDEN, HIDDEN),
        "h.0.mlp.c_fc": (HIDDEN, 4 * HIDDEN),
        "h.0.mlp.c_proj": (4 * HIDDEN, HIDDEN),
    }
    for name, shape in biased.items():
        shapes[f"transformer.{name}.weight"] = shape
        shapes[f"transformer.{name}.bias"] = shape[-1:]
    return config, random_tensors(shapes)


# Sound folders, which the cases then damage


def assemble(
    tokenizer: Tokenizer,
    architecture: Callable[[int], tuple[Json, Tensors]] = llama_model,
    extra_rows: int = 0,
    **roles: str | None,
) -> Folder:
    """A consistent folder. ``roles`` gives bos_token, eos_token and any other named token."""
    rows = tokenizer.get_vocab_size() + extra_rows
    config, tensors = architecture(rows)
    ids = {
        f"{role}_id": tokenizer.token_to_id(token) if token else None
        for role, token in roles.items()
        if role != "unk_token"
    }
    layout = json.loads(tokenizer.to_str())
    settings = {"tokenizer_class": GENERIC_CLASS, "model_max_length": CONTEXT, **roles}
    files = {
        "config.json": config | ids,
        "generation_config.json": dict(ids),
        "tokenizer.json": layout,
        "tokenizer_config.json": settings,
    }
    token_ids = {token["content"]: token["id"] for token in layout["added_tokens"]}
    eos_id = token_ids[roles["eos_token"]]
    truth = Truth(
        source="tokenizers",
        probes={text: encode(tokenizer, text) for text in PROBES},
        bos_id=ids["bos_token_id"],
        eos_id=eos_id,
        adds_bos=bool(tokenizer.encode("").ids),
        stop_ids=[eos_id],
        embedding_rows=rows,
        token_ids=token_ids,
    )
    return Folder(files, tensors, truth)


def sentencepiece_folder(dummy_prefix: bool = True, extra_rows: int = 0) -> Folder:
    """Llama 2 style: tokenizer.model and a matching tokenizer.json."""
    model = train_sentencepiece(dummy_prefix)
    twin = convert_sentencepiece(model, dummy_prefix)
    folder = assemble(
        twin, extra_rows=extra_rows, bos_token="<s>", eos_token="</s>", unk_token="<unk>"
    )
    folder.files["tokenizer.model"] = model
    source = SentencePieceProcessor(model_proto=model)
    folder.truth.source = "sentencepiece"
    folder.truth.probes = {text: source.encode(text) for text in PROBES}
    return folder


def sentencepiece_only_folder(dummy_prefix: bool = True, extra_rows: int = 0) -> Folder:
    """Llama 1 style: tokenizer.model and no tokenizer.json."""
    folder = sentencepiece_folder(dummy_prefix, extra_rows)
    folder.remove("tokenizer.json")
    folder.set_tokenizer(tokenizer_class="LlamaTokenizer", add_bos_token=True)
    return folder


def byte_level_folder(tokenizer: Tokenizer | None = None) -> Folder:
    """Llama 3 base style: a byte-level tokenizer.json that adds BOS."""
    tokenizer = tokenizer or train_byte_level([TEXT_START, TEXT_END, SPARE])
    start_with(tokenizer, TEXT_START)
    return assemble(tokenizer, bos_token=TEXT_START, eos_token=TEXT_END)


def chat_folder() -> Folder:
    """Llama 3 instruct style: the template writes BOS, and a turn ends on its own token."""
    tokenizer = train_byte_level([TEXT_START, TEXT_END, SPARE, TURN_START, TURN_END])
    folder = byte_level_folder(tokenizer)
    folder.set_tokenizer(chat_template="{{ bos_token }}" + CHAT_TEMPLATE)
    turns = [f"{TURN_START}{turn['role']}\n{turn['content']}{TURN_END}\n" for turn in DIALOGUE]
    folder.truth.chat_ids = encode(tokenizer, TEXT_START + "".join(turns))
    stop_ids = [folder.truth.token_ids[token] for token in (TEXT_END, TURN_END)]
    folder.set_ids(eos_token_id=stop_ids)
    folder.truth.stop_ids = stop_ids
    return folder


def gpt2_folder() -> Folder:
    """GPT-2 style: one special token, and vocab.json and merges.txt beside tokenizer.json."""
    tokenizer = train_byte_level([TEXT_END])
    folder = assemble(
        tokenizer, gpt2_model, bos_token=TEXT_END, eos_token=TEXT_END, unk_token=TEXT_END
    )
    folder.set_tokenizer(tokenizer_class="GPT2Tokenizer")
    bpe = folder.files["tokenizer.json"]["model"]
    bpe["vocab"].update(folder.truth.token_ids)
    merges = "".join(f"{left} {right}\n" for left, right in bpe["merges"])
    folder.files["vocab.json"] = bpe["vocab"]
    folder.files["merges.txt"] = f"#version: 0.2\n{merges}".encode()
    return folder


def zero_rows(folder: Folder, *tokens: str) -> list[int]:
    """Blank the input and output rows of ``tokens`` and return their ids."""
    rows = [folder.truth.token_ids[token] for token in tokens]
    folder.tensors[EMBEDDING][rows] = 0
    folder.tensors[HEAD][rows] = 0
    return rows
