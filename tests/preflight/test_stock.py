"""`launch check` does not import transformers, so what it predicts is held to the real library."""

import itertools
import random

import pytest
import tokenizers
from transformers import AutoConfig, GenerationConfig
from transformers.models.auto import configuration_auto, modeling_auto, tokenization_auto

from launcher.preflight import inspect, installed
from launcher.preflight.stock import DEFAULT_NAMES
from launcher.tokenizer.probes import PROBES
from launcher.tokenizer.spec import library_errors
from tests.preflight import folders
from tests.preflight.helpers import (
    codes,
    stock_tokenizer,
    written,
)
from tests.preflight.vocabularies import split_digits, train_byte_level

LAYOUTS = {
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
    *DEFAULT_NAMES,
]


def test_the_tables_are_those_of_the_library():
    assert installed.config_classes() == dict(configuration_auto.CONFIG_MAPPING_NAMES)
    assert installed.causal_classes() == dict(modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)
    assert (
        installed.overruling_types() == tokenization_auto.MODELS_WITH_INCORRECT_HUB_TOKENIZER_CLASS
    )
    for kind, name in tokenization_auto.TOKENIZER_MAPPING_NAMES.items():
        if name not in (None, "TokenizersBackend"):
            assert installed.tokenizer_classes()[kind] == name


@pytest.mark.parametrize("kind", ["llama", "gemma", "gemma3_text", "gpt2", "phi3", "qwen3", "opt"])
def test_config_defaults_are_those_of_the_library(kind):
    config, defaults = AutoConfig.for_model(kind), installed.config_defaults(kind)
    for key in ("vocab_size", "tie_word_embeddings", "eos_token_id", "pad_token_id"):
        assert defaults[key] == getattr(config, key)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("kind", ["llama", "mistral", "gpt2", "qwen2", "phi3"])
def test_drift_is_reported_when_stock_transformers_gives_other_ids(layout, kind, tmp_path):
    folder = LAYOUTS[layout]()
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
            assert name.startswith("LlamaTokenizer") and layout in ("gpt2", "digits")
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
