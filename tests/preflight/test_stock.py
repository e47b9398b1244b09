"""The preflight reports what AutoTokenizer and GenerationConfig really do with a folder."""

import itertools
import random

import pytest
import tokenizers
from transformers import GenerationConfig

from launcher.preflight import inspect
from launcher.tokenizer.probes import PROBES
from launcher.tokenizer.spec import library_errors
from tests.preflight import folders
from tests.preflight.helpers import (
    codes,
    stock_tokenizer,
    written,
)
from tests.preflight.vocabularies import split_digits, train_byte_level

FOLDERS = {
    "sentencepiece": folders.sentencepiece_folder,
    "no-prefix": lambda: folders.sentencepiece_folder(dummy_prefix=False),
    "gpt2": folders.gpt2_folder,
    "digits": lambda: folders.byte_level_folder(
        split_digits(train_byte_level(["<|startoftext|>", "<|endoftext|>"]))
    ),
}
CLASSES = [
    None,
    "PreTrainedTokenizerFast",
    "RobertaTokenizer",
    "LlamaTokenizerFast",
    *(f"{name}Tokenizer" for name in ("Llama", "CodeLlama", "Gemma", "GPT2", "GPTNeoX", "Qwen2")),
]


@pytest.mark.parametrize("vocabulary", FOLDERS)
@pytest.mark.parametrize("kind", ["llama", "mistral", "gpt2", "qwen2", "phi3"])
def test_drift_is_reported_when_stock_transformers_gives_other_ids(vocabulary, kind, tmp_path):
    folder = FOLDERS[vocabulary]()
    folder.tensors = {}
    folder.files["config.json"]["model_type"] = kind
    for name, prefix in itertools.product(CLASSES, [{}, {"add_prefix_space": False}]):
        folder.files["tokenizer_config.json"].pop("add_prefix_space", None)
        folder.set_tokenizer(tokenizer_class=name, **prefix)
        source = written(folder, tmp_path)
        stored, stock = (
            tokenizers.Tokenizer.from_file(str(source / "tokenizer.json")),
            stock_tokenizer(source),
        )
        try:
            with library_errors():
                ids = stock(list(PROBES), add_special_tokens=False)["input_ids"]
        except ValueError:
            ids = None
        drifts = ids != [stored.encode(text, add_special_tokens=False).ids for text in PROBES]
        found = inspect(source, download_weights=False).findings
        reported = [f.message for f in found if f.code == "rebuilt-from-class"]
        if any("byte-level" in message for message in reported):
            # Always repaired, since whether it drifts depends on the release of transformers.
            assert name.startswith("LlamaTokenizer") and vocabulary in ("gpt2", "digits")
        else:
            assert bool(reported) == drifts, (name, prefix)


def test_generation_settings_are_mended_when_transformers_rejects_them(tmp_path):
    choices = {
        "do_sample": [True, False],
        "temperature": [1.0, 0.7],
        "top_k": [50, 20],
        "min_p": [0.1],
        "num_beams": [1, 3],
        "length_penalty": [1.0, 2.0],
        "early_stopping": [True, "never", "soon"],
        "num_return_sequences": [1, 2, 4],
        "max_new_tokens": [0, 10],
        "use_cache": [True, False],
        "cache_implementation": ["static", "hybrid", "other"],
        "output_scores": [True],
    }
    rng, folder = random.Random(0), folders.byte_level_folder()
    ids, rejected = dict(folder.files["generation_config.json"]), 0
    for _ in range(80):
        values = ids | {key: rng.choice(choices[key]) for key in rng.sample(sorted(choices), 3)}
        folder.files["generation_config.json"] = values
        diagnosis = inspect(written(folder, tmp_path))
        try:
            GenerationConfig(**values).validate(strict=True)
        except ValueError:
            rejected += 1
            assert codes(diagnosis) == {"generation-config"}, values
        else:
            assert diagnosis.verdict == "healthy", values
        GenerationConfig(**diagnosis.repair.settings_files["generation_config.json"]).validate(
            strict=True
        )
    assert 0 < rejected < 80
