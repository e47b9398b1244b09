import json
import random
import shutil
import unicodedata

import gguf
import pytest
import sentencepiece
import torch
from tokenizers import Regex, Tokenizer, models, normalizers, pre_tokenizers, trainers

from launcher.errors import LaunchError
from launcher.export.formats import export_model
from launcher.export.gguf import writer
from launcher.export.gguf.emulator import llama_cpp_encoder
from launcher.preflight import inspect, write_repaired
from launcher.recipe.schema import TokenizerSettings
from launcher.tokenizer.probes import PROBES
from tests.export.helpers import (
    END,
    TURN_END,
    edit_json,
    family_run,
    lively_model,
    llama_ids,
    llama_logits,
    load,
    logits,
    make_run,
    needs_llama_cpp,
    sentencepiece_folder,
    sentencepiece_model,
    stored_tokenizer,
)
from tests.families import FULL, WINDOW, family_model, family_tokenizer
from tests.tiny import SHARED, SPECIALS, TEMPLATE, sentence, tiny_model

PROMPT = sentence(random.Random(0), 60, 60)
TEXT = "\n".join(PROBES) + PROMPT
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128}
LLAMA3 = YARN | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}


def convert(folder, dtype="f32"):
    return export_model(str(folder), "gguf", folder.parent / "out/model.gguf", dtype=dtype)


def logit_error(path, model, tokenizer):
    expected = logits(model, torch.tensor([tokenizer.encode(PROMPT).ids]))[0, -1]
    return ((llama_logits(path, PROMPT) - expected).abs().max() / expected.abs().max()).item()


def field(path, key):
    return gguf.GGUFReader(path).fields[key].contents()


@needs_llama_cpp
@pytest.mark.parametrize(
    ("model_type", "settings"),
    [
        ("llama", {}),
        ("llama", {"tie_word_embeddings": True, "vocab_size": 384, "rms_norm_eps": 0.01}),
        ("llama", {"attention_bias": True, "mlp_bias": True, "head_dim": 16}),
        ("mistral", {"rope_theta": 1e6}),
        ("qwen2", {}),
        ("qwen3", {"head_dim": 16, "tie_word_embeddings": True}),
        ("llama", {"rope_parameters": {"rope_type": "linear", "factor": 4.0}}),
        ("llama", {"rope_parameters": {"rope_type": "dynamic", "factor": 4.0}}),
        ("llama", {"rope_parameters": LLAMA3}),
        ("llama", {"rope_parameters": YARN | {"attention_factor": 1.5}}),
        ("qwen2", {"rope_parameters": YARN}),
        ("qwen3", {"rope_parameters": YARN}),
    ],
)
def test_llama_cpp_gives_the_logits_of_transformers(tmp_path, model_type, settings):
    folder = lively_model(tmp_path / "model", model_type, **json.loads(json.dumps(settings)))
    path = convert(folder).paths[0]
    assert logit_error(path, load(folder), stored_tokenizer(folder)) < 1e-3


SIX_LAYERS = {"num_hidden_layers": 6, "layer_types": [WINDOW] * 5 + [FULL]}
GEMMA3_ROPE = {
    WINDOW: {"rope_type": "default", "rope_theta": 5e3},
    FULL: {"rope_type": "linear", "rope_theta": 1e6, "factor": 8.0},
}
GEMMA4_MIXTURE = {  # as 26B-A4B
    **{"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 32},
    **{"attention_k_eq_v": True, "num_global_key_value_heads": 1},
    **{"num_kv_shared_layers": 0, "hidden_size_per_layer_input": 0},
}
LONG_ROPE = {
    "original_max_position_embeddings": 512,
    "rope_parameters": {"rope_type": "longrope", "partial_rotary_factor": 0.75}
    | {"short_factor": [1.0, 1.5, 2.0, 2.5, 3.0, 3.5], "long_factor": [9.0] * 6},
}


@needs_llama_cpp
@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("gemma3", {}),
        ("gemma3", SIX_LAYERS | {"query_pre_attn_scalar": 40, "rope_parameters": GEMMA3_ROPE}),
        ("gemma4", {"use_double_wide_mlp": True, "final_logit_softcapping": 3.0}),
        ("gemma4", GEMMA4_MIXTURE),
        ("qwen3_moe", {}),
        ("qwen3_5", {}),
        ("qwen3_5_moe", {}),
        ("mistral3", {}),
        ("ministral3", {}),
        ("phi3", {}),
        ("phi3", LONG_ROPE),
        ("smollm3", {"num_hidden_layers": 5, "no_rope_layer_interval": 4}),
    ],
)
def test_an_adapter_on_each_family_gives_its_logits_in_llama_cpp(tmp_path, family, settings):
    adapted = family_run(tmp_path, family, **json.loads(json.dumps(settings)))
    path = convert(tmp_path / "run").paths[0]
    ids = llama_ids(path, PROMPT)
    assert ids == family_tokenizer().encode(PROMPT, add_special_tokens=False)
    assert len(ids) > 128  # past every window, and the first step of Ministral's temperature
    expected = logits(adapted, torch.tensor([ids]))[0, -1]
    error = (llama_logits(path, PROMPT) - expected).abs().max() / expected.abs().max()
    assert error < (5e-3 if "gemma" in family else 1e-3)  # llama.cpp's GELU is a table in fp16


@needs_llama_cpp
def test_a_hybrid_mixture_in_8_bits(tmp_path):
    folder = family_model(tmp_path / "model", "qwen3_5_moe", num_experts_per_tok=4)
    path = convert(folder, "q8_0").paths[0]
    expected = logits(load(folder), torch.tensor([llama_ids(path, PROMPT)]))[0, -1]
    assert (llama_logits(path, PROMPT) - expected).abs().max() < 0.1 * expected.abs().max()


@needs_llama_cpp
@pytest.mark.parametrize(("dtype", "tolerance"), [(None, 0.01), ("bf16", 0.05), ("q8_0", 0.1)])
def test_an_adapter_in_each_type(tmp_path, dtype, tolerance):
    source = lively_model(tmp_path / "source", intermediate_size=80)  # not whole q8_0 blocks
    adapted = make_run(source, tmp_path / "run")
    path = convert(tmp_path / "run", dtype).paths[0]
    assert logit_error(path, adapted, stored_tokenizer(tmp_path / "run/final")) < tolerance
    kinds = {tensor.name: tensor.tensor_type.name for tensor in gguf.GGUFReader(path).tensors}
    assert kinds["blk.0.attn_q.weight"] == (dtype or "f16").upper()
    assert kinds["output_norm.weight"] == "F32"


def split(*patterns):
    steps = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in patterns]
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    return pre_tokenizers.Sequence([*steps, to_bytes])


def retrain_tokenizer(folder, pre_tokenizer, *, normalizer=None, ignore_merges=False):
    """Merges are learned with no splitting at all, so that every rule shows in the ids."""
    old, new = stored_tokenizer(folder), Tokenizer(models.BPE(ignore_merges=ignore_merges))
    new.pre_tokenizer, new.decoder = split(), old.decoder
    trainer = trainers.BpeTrainer(
        vocab_size=900,
        special_tokens=SPECIALS,
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        max_token_length=4,
        show_progress=False,
    )
    new.train_from_iterator([TEXT], trainer)
    new.pre_tokenizer, new.normalizer = pre_tokenizer, normalizer
    new.save(str(folder / "tokenizer.json"))
    return new


def model_for_retraining(folder):
    return tiny_model(folder, vocab_size=900, bos_token_id=0, pad_token_id=1, eos_token_id=3)


# As the published tokenizer.json files spell them.
QWEN2 = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)
CL100K = QWEN2.replace(r"|\p{N}|", r"|\p{N}{1,3}|")
TEKKEN = (
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+"
    r"|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*"
    r"|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
QWEN35 = QWEN2.replace(r"?\p{L}+", r"?[\p{L}\p{M}]+").replace(r"\s\p{L}", r"\s\p{L}\p{M}")
CONTRACTION = "(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
O200K = TEKKEN.replace(r"\p{M}]+|", rf"\p{{M}}]+{CONTRACTION}|").replace(
    r"\p{M}]*|\p{N}|", rf"\p{{M}}]*{CONTRACTION}|\p{{N}}{{1,3}}|"
)
GPT2 = pre_tokenizers.ByteLevel(add_prefix_space=False)


@needs_llama_cpp
@pytest.mark.parametrize(
    ("name", "pre_tokenizer", "ignore_merges"),
    [
        ("gpt-2", GPT2, False),
        ("smollm", pre_tokenizers.Sequence([pre_tokenizers.Digits(True), GPT2]), False),
        ("qwen2", split(QWEN2), False),
        ("qwen35", split(QWEN35), False),
        ("gpt-4o", split(O200K), False),
        ("llama-bpe", split(CL100K), True),
        ("dbrx", split(CL100K), False),
        ("tekken", split(TEKKEN), True),
    ],
)
def test_the_pre_tokenizer_is_told_from_its_rules(tmp_path, name, pre_tokenizer, ignore_merges):
    folder = model_for_retraining(tmp_path / "model")
    tokenizer = retrain_tokenizer(folder, pre_tokenizer, ignore_merges=ignore_merges)
    exported, text = convert(folder), f"<|im_start|>{TEXT}<|im_end|>\n"
    assert field(exported.paths[0], "tokenizer.ggml.pre") == name
    if name in ("tekken", "gpt-4o"):
        assert "combining marks" in exported.notes[0]
        text = "".join(char for char in text if not unicodedata.category(char).startswith("M"))
    ids = tokenizer.encode(text).ids
    assert llama_ids(exported.paths[0], text) in (ids, [0, *ids])  # the template adds BOS


@needs_llama_cpp
@pytest.mark.parametrize("prefix", [True, False])
def test_sentencepiece_ids_and_padding(tmp_path, prefix):
    folder = sentencepiece_folder(tmp_path / "model", spare_rows=2, add_dummy_prefix=prefix)
    exported = convert(folder)
    path = exported.paths[0]
    original = sentencepiece.SentencePieceProcessor(str(folder / "tokenizer.model"))
    assert exported.notes == []
    assert llama_ids(path, TEXT) == original.encode(TEXT, add_bos=True)
    tokens = field(path, "tokenizer.ggml.tokens")
    assert len(set(tokens)) == len(tokens) == original.get_piece_size() + 2
    assert field(path, "tokenizer.ggml.token_type")[-2:] == [gguf.TokenType.UNUSED] * 2
    expected = logits(load(folder), torch.tensor([original.encode(PROMPT, add_bos=True)]))[0, -1]
    torch.testing.assert_close(llama_logits(path, PROMPT), expected, atol=2e-3, rtol=0)


@needs_llama_cpp
@pytest.mark.parametrize("scheme", [None, "first"])
def test_a_sentencepiece_chat_gets_the_ids_of_training(tmp_path, scheme):
    source, folder = sentencepiece_folder(tmp_path / "source"), tmp_path / "model"
    write_repaired(inspect(str(source), TokenizerSettings(chat_template="chatml")), folder)
    if scheme:  # as in Mistral: no space after a special token
        metaspace = {"type": "Metaspace", "replacement": "▁", "prepend_scheme": scheme}
        pre_tokenizer = metaspace | {"split": False}
        edit_json(folder / "tokenizer.json", normalizer=None, pre_tokenizer=pre_tokenizer)
    path = convert(folder).paths[0]
    text = "<|im_start|>user\nriver stone<|im_end|>\n<|im_start|>assistant\n"
    tokenizer = stored_tokenizer(folder)
    assert llama_ids(path, text) == tokenizer.encode(text).ids
    assert field(path, "tokenizer.ggml.eot_token_id") == tokenizer.token_to_id("<|im_end|>")


@needs_llama_cpp
@pytest.mark.parametrize("strips", [True, False])
def test_space_after_a_marker_is_dropped_as_in_training_whatever_the_files_name(tmp_path, strips):
    source, folder = sentencepiece_folder(tmp_path / "source"), tmp_path / "model"
    settings = TokenizerSettings(chat_template="chatml", add_tokens=["<|endoftext|>"])
    write_repaired(inspect(str(source), settings), folder)
    added = json.loads((folder / "tokenizer.json").read_text())["added_tokens"]
    added = [token | {"rstrip": strips and "im_" in token["content"]} for token in added]
    edit_json(folder / "tokenizer.json", added_tokens=added)
    edit_json(folder / "tokenizer_config.json", added_tokens_decoder={})
    path = tmp_path / ("model.gguf" if strips else "my-phi3.gguf")
    assert export_model(str(folder), "gguf", path).notes == []
    text = "<|im_start|>user\nriver<|im_end|>\n<|im_start|>assistant\n"
    assert llama_ids(path, text) == stored_tokenizer(folder).encode(text).ids


@needs_llama_cpp
@pytest.mark.parametrize("make", [tiny_model, sentencepiece_folder])
def test_the_emulator_agrees_with_llama_cpp_on_random_text(tmp_path, make):
    path = convert(make(tmp_path / "model")).paths[0]
    stored = gguf.GGUFReader(path).fields
    fields = {key.removeprefix("tokenizer.ggml."): stored[key].contents() for key in stored}
    parts = [*set(TEXT), *PROMPT.split(), *SPECIALS, "</s>", "<unk>", *[" "] * 30]
    text = "".join(random.Random(0).choices(sorted(parts), k=1500))
    assert llama_cpp_encoder(fields)(text) == llama_ids(path, text)[1:]


@needs_llama_cpp
@pytest.mark.skipif(not SHARED.exists(), reason="needs the published tokenizers")
@pytest.mark.parametrize(("name", "rows"), [("llama-7b-hf", 32000), ("deepseek-coder", 32256)])
def test_published_tokenizers_and_configs(tmp_path, name, rows):
    published, folder = SHARED / "preflight/real" / name, tmp_path / "model"
    config = json.loads((published / "config.json").read_text())
    rope = {key: config[key] for key in ("rope_scaling", "rope_theta") if key in config}
    lively_model(folder, vocab_size=rows, num_key_value_heads=4, **rope)
    reference, tiny = load(folder), json.loads((folder / "config.json").read_text())
    for path in [*folder.glob("*.json"), folder / "chat_template.jinja"]:
        path.unlink()
    for path in published.glob("*token*"):
        shutil.copyfile(path, folder / path.name)
    sizes = {key: tiny[key] for key in config if key.endswith(("_size", "_heads", "_layers"))}
    (folder / "config.json").write_text(json.dumps(config | sizes))
    exported = convert(folder)
    if name == "llama-7b-hf":
        bos, encode = (
            1,
            sentencepiece.SentencePieceProcessor(str(folder / "tokenizer.model")).encode,
        )
    else:
        bos, encode = 32013, lambda text: stored_tokenizer(published).encode(text).ids
    answers = json.loads((SHARED / "data/alpaca_zh_demo.json").read_text())[:30]
    text = "\n".join([TEXT, "für schön", *(row["output"] for row in answers)])
    path = exported.paths[0]
    assert exported.notes == []
    assert llama_ids(path, text) == [bos, *encode(text)]
    expected = logits(reference, torch.tensor([[bos, *encode(PROMPT)]]))[0, -1]
    torch.testing.assert_close(llama_logits(path, PROMPT), expected, atol=5e-3, rtol=0)


def test_the_template_and_the_end_of_a_turn_are_stored(tmp_path):
    folder = tiny_model(tmp_path / "model", eos_token_id=END, pad_token_id=None)
    edit_json(folder / "tokenizer_config.json", eos_token="<|end|>", pad_token=None)
    path = convert(folder).paths[0]
    assert field(path, "tokenizer.chat_template") == TEMPLATE
    assert field(path, "tokenizer.ggml.eos_token_id") == END
    assert field(path, "tokenizer.ggml.eot_token_id") == TURN_END


def test_a_sliding_window_limits_the_context(tmp_path):
    exported = convert(tiny_model(tmp_path / "model", "mistral", sliding_window=128))
    assert field(exported.paths[0], "llama.context_length") == 128
    assert "sliding window" in exported.notes[0]


def assert_refused(folder, reason):
    with pytest.raises(LaunchError, match=f"(?s){reason}.*--format merged"):
        convert(folder)
    assert [path.name for path in folder.parent.iterdir()] == [folder.name]


@pytest.mark.parametrize(
    ("model_type", "settings", "reason"),
    [
        ("gpt2", {}, "architecture is gpt2"),
        ("llama", {"hidden_act": "gelu"}, "activation"),
        ("llama", {"rope_parameters": YARN | {"beta_fast": 8}}, "YaRN"),
        ("qwen2", {"rope_parameters": dict(LLAMA3)}, "rope scaling"),
        ("qwen3", {"attention_bias": True}, "bias"),
    ],
)
def test_models_that_llama_cpp_would_run_wrongly_are_refused(
    tmp_path, model_type, settings, reason
):
    assert_refused(tiny_model(tmp_path / "model", model_type, **settings), reason)


@pytest.mark.parametrize(
    ("rules", "reason"),
    [
        ({"pre_tokenizer": split(r"\w+")}, "pre_tokenizer"),
        ({"pre_tokenizer": GPT2, "normalizer": normalizers.Lowercase()}, "Lowercase"),
    ],
)
def test_unknown_byte_level_rules_are_refused(tmp_path, rules, reason):
    retrain_tokenizer(folder := model_for_retraining(tmp_path / "model"), **rules)
    assert_refused(folder, reason)


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"model_type": "unigram"}, "neither"),
        ({"byte_fallback": False, "vocab_size": 60}, "byte fallback"),
        ({"normalization_rule_name": "nmt_nfkc"}, "other token ids"),
        ({"remove_extra_whitespaces": True}, "other token ids"),
    ],
)
def test_sentencepiece_models_that_llama_cpp_misreads_are_refused(tmp_path, options, reason):
    assert sentencepiece_model(**options) != sentencepiece_model()
    assert_refused(sentencepiece_folder(tmp_path / "model", **options), reason)


def test_a_file_that_does_not_read_back_is_not_kept(tmp_path, monkeypatch):
    write = writer._write

    def write_badly(path, *arguments):
        written = write(path, *arguments)
        path.write_bytes(path.read_bytes()[:-64] + bytes(64))
        return written

    monkeypatch.setattr(writer, "_write", write_badly)
    with pytest.raises(LaunchError, match="did not read back"):
        convert(tiny_model(tmp_path / "model"))
    assert list((tmp_path / "out").iterdir()) == []
