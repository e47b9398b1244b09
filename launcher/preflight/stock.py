"""What stock AutoTokenizer would make of a folder, predicted without importing it.

transformers 5 rebuilds a tokenizer from its class, keeping only the vocabulary and the merges.
The common classes' rules are restated here, and a test holds them to the real library.
"""

from launcher.preflight import installed
from launcher.preflight.findings import Json
from launcher.preflight.installed import GENERIC
from launcher.tokenizer.byte_level import splitter
from launcher.tokenizer.spec import is_byte_level

END = "<|endoftext|>"
LLAMA_NAMES = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"}
GPT2_NAMES = {"bos_token": END, "eos_token": END, "unk_token": END}
DEFAULT_NAMES: dict[str, dict[str, str]] = {
    "LlamaTokenizer": LLAMA_NAMES,
    "CodeLlamaTokenizer": LLAMA_NAMES,
    "GemmaTokenizer": {f"{role}_token": f"<{role}>" for role in ("bos", "eos", "unk", "pad")},
    "GPT2Tokenizer": GPT2_NAMES,
    "GPTNeoXTokenizer": GPT2_NAMES | {"pad_token": "<|padding|>"},
    "Qwen2Tokenizer": {"eos_token": END, "unk_token": END, "pad_token": END},
}
SENTENCEPIECE_CLASSES = ("LlamaTokenizer", "CodeLlamaTokenizer", "GemmaTokenizer")
AS_STORED = {"PreTrainedTokenizer", "TokenizersBackend", "PythonBackend", "BloomTokenizer"}


def is_known(name: str) -> bool:
    name = name.removesuffix("Fast")
    return name in {*AS_STORED, *DEFAULT_NAMES, *installed.tokenizer_classes().values()}


def class_used(declared: str | None, model_type: str, spec: Json | None = None) -> str:
    """The class that AutoTokenizer picks; GENERIC for any that reads tokenizer.json as stored."""
    registered = installed.tokenizer_classes().get(model_type, GENERIC)
    generic = {*AS_STORED, "MistralCommonBackend"}
    name = (declared or registered).removesuffix("Fast")
    if model_type in installed.overruling_types():
        name = registered.removesuffix("Fast")
    elif (model_type in installed.tokenizer_classes() and registered in generic) or (
        name == "LlamaTokenizer" and declared and spec and is_byte_level(spec)
    ):
        return GENERIC
    return name if is_known(name) and name not in generic else GENERIC


def rebuilt(spec: Json, name: str, settings: Json) -> Json | None:
    """`spec` as the class `name` rebuilds it; None if only the real class can tell."""
    if name not in DEFAULT_NAMES or "merges" not in spec["model"]:
        return None
    prefix = settings.get("add_prefix_space")
    model = {"type": "BPE", **{key: spec["model"][key] for key in ("vocab", "merges")}}
    normalizer: Json | None = None
    split: Json | None = None
    if name in SENTENCEPIECE_CLASSES:
        model |= {"fuse_unk": True, "byte_fallback": True}
    if name == "GemmaTokenizer":
        normalizer = {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}
    elif name in SENTENCEPIECE_CLASSES:
        always = name == "LlamaTokenizer" and settings.get("legacy")
        scheme = "never" if prefix is False else "always" if always else "first"
        split = {"type": "Metaspace", "replacement": "▁", "prepend_scheme": scheme, "split": False}
    else:
        normalizer = None if name == "GPT2Tokenizer" else {"type": "NFC"}
        split = splitter("qwen" if name == "Qwen2Tokenizer" else "gpt2", bool(prefix))
    return spec | {"model": model, "normalizer": normalizer, "pre_tokenizer": split}


def apply_class_rules(spec: Json, name: str, settings: Json) -> bool:
    """Give a bare vocab.json and merges.txt the rules of their class, if they are known."""
    rules = None if name in SENTENCEPIECE_CLASSES else rebuilt(spec, name, settings)
    spec.update(rules or {})
    return rules is not None
