import json
import random
import shlex
import shutil
from argparse import Namespace
from importlib.util import find_spec

import pytest
import sentencepiece
import tiktoken
from tiktoken.load import data_gym_to_mergeable_bpe_ranks
from tiktoken_ext.openai_public import r50k_pat_str
from tokenizers import Tokenizer, pre_tokenizers

from launcher.export.formats import export_model
from launcher.preflight import inspect, write_repaired
from launcher.recipe.schema import TokenizerSettings
from tests.export.helpers import BEGIN, sentencepiece_folder, stored_tokenizer
from tests.tiny import SHARED, WORDS, tiny_model, tokenizer_json

PARTS = [*WORDS, *" \n\t.,'1230éß中🙂", "  ", " ", " ", "'s", "\n\n"]
TEXTS = ["".join(random.Random(seed).choices(PARTS, k=30)) for seed in range(100)]


def export(source, out, **options):
    exported = export_model(str(source), "megatron", out, **options)
    line, padded = exported.usage.splitlines()
    words = shlex.split(line)
    return dict(zip(words[::2], words[1::2], strict=True)), padded


def gpt2_folder(folder, other_rule=False):
    layout = json.loads(tokenizer_json()) | {"added_tokens": [], "post_processor": None}
    tokenizer = Tokenizer.from_str(json.dumps(layout))
    tokenizer.add_special_tokens(["<|endoftext|>"])
    if other_rule:
        steps = [pre_tokenizers.Split("e", "isolated"), tokenizer.pre_tokenizer]
        tokenizer.pre_tokenizer = pre_tokenizers.Sequence(steps)
    tiny_model(
        folder,
        "gpt2",
        vocab_size=BEGIN + 1,
        bos_token_id=BEGIN,
        eos_token_id=BEGIN,
        pad_token_id=None,
    )
    (folder / "chat_template.jinja").unlink()
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "<|endoftext|>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return folder


def megatron_reader(flags):
    """megatron-core's own, where it is installed."""
    if find_spec("megatron") is None:
        return None
    from megatron.core.tokenizers.text.utils.build_tokenizer import build_tokenizer

    unset = (
        *("vocab_file", "merge_file", "tokenizer_special_tokens", "tokenizer_metadata"),
        *("tokenizer_sentencepiece_legacy", "tokenizer_hf_use_fast", "trust_remote_code"),
        "tokenizer_hf_include_special_tokens",
    )
    given = {flag[2:].replace("-", "_"): value for flag, value in flags.items()}
    return build_tokenizer(Namespace(**dict.fromkeys(unset) | given)).tokenize


def assert_reads_as(flags, expected, texts=TEXTS):
    path = flags["--tokenizer-model"]
    if flags["--tokenizer-type"] == "HuggingFaceTokenizer":
        stored = Tokenizer.from_file(f"{path}/tokenizer.json")
        readers = [lambda text: stored.encode(text, add_special_tokens=False).ids]
    else:
        readers = [sentencepiece.SentencePieceProcessor(path).encode]
    for read in filter(None, [*readers, megatron_reader(flags)]):
        assert list(map(read, texts)) == list(map(expected, texts))


def plain_ids(folder):
    tokenizer = stored_tokenizer(folder)
    return lambda text: tokenizer.encode(text, add_special_tokens=False).ids


def test_a_gpt2_tokenizer_becomes_a_pair_of_files(tmp_path, monkeypatch):
    source = gpt2_folder(tmp_path / "model")
    flags, padded = export(source, tmp_path / "my out", tensor_parallel=2)
    assert flags["--tokenizer-type"] == "GPT2BPETokenizer"
    assert padded == f"padded vocabulary size: 512 ({BEGIN + 1} tokens)"
    monkeypatch.setenv("TIKTOKEN_CACHE_DIR", "")
    ranks = data_gym_to_mergeable_bpe_ranks(flags["--merge-file"], flags["--vocab-file"])
    reader = tiktoken.Encoding("", pat_str=r50k_pat_str, mergeable_ranks=ranks, special_tokens={})
    assert list(map(reader.encode, TEXTS)) == list(map(plain_ids(source), TEXTS))


@pytest.mark.parametrize("make", [tiny_model, lambda folder: gpt2_folder(folder, other_rule=True)])
def test_markers_or_other_rules_need_the_whole_folder(tmp_path, make):
    source = make(tmp_path / "model")
    flags, _ = export(source, tmp_path / "out")
    assert flags["--tokenizer-type"] == "HuggingFaceTokenizer"
    assert_reads_as(flags, plain_ids(source), [*TEXTS, "<|im_start|>user"])


@pytest.mark.parametrize("has", ["a model", "a lone file", "only tokenizer.json"])
def test_sentencepiece_from_whichever_file_there_is(tmp_path, has):
    source = sentencepiece_folder(tmp_path / "model")
    original = sentencepiece.SentencePieceProcessor(str(source / "tokenizer.model"))
    if has == "a lone file":
        source = shutil.copy(source / "tokenizer.model", tmp_path)
    elif has == "only tokenizer.json":
        write_repaired(inspect(str(source)), source := tmp_path / "repaired")
        (source / "tokenizer.model").unlink()
    flags, padded = export(source, tmp_path / "out")
    assert flags["--tokenizer-type"] == "GPTSentencePieceTokenizer"
    assert padded.startswith("padded vocabulary size: 384 ")
    assert_reads_as(flags, original.encode)


def test_tokens_added_to_sentencepiece_need_the_whole_folder(tmp_path):
    settings = TokenizerSettings(add_tokens=["<tool>"])
    source = sentencepiece_folder(tmp_path / "model")
    write_repaired(inspect(str(source), settings), tmp_path / "base")
    flags, _ = export(tmp_path / "base", tmp_path / "out")
    assert flags["--tokenizer-type"] == "HuggingFaceTokenizer"
    assert_reads_as(flags, plain_ids(tmp_path / "base"), [*TEXTS, "a <tool> b"])


@pytest.mark.skipif(not SHARED.exists(), reason="needs the published tokenizers")
@pytest.mark.parametrize(
    ("name", "size"), [("llama-7b-hf", 32000), ("chinese-llama2", 55296), ("deepseek-coder", 32128)]
)
def test_published_tokenizers(tmp_path, name, size):
    source = SHARED / "preflight/real" / name
    flags, padded = export(source, tmp_path / "out")
    rows = json.loads((SHARED / "data/alpaca_zh_demo.json").read_text())[:100]
    model = source / "tokenizer.model"
    original = sentencepiece.SentencePieceProcessor(str(model)).encode if model.exists() else None
    assert_reads_as(flags, original or plain_ids(source), [*TEXTS, *(r["output"] for r in rows)])
    assert padded.startswith(f"padded vocabulary size: {size} ")
