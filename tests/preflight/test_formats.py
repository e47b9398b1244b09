"""Every form of vocabulary gives the ids of the library that defines it."""

import base64
import hashlib
import io
import json
import random
import shutil

import pytest
import tiktoken
from sentencepiece import SentencePieceProcessor, SentencePieceTrainer
from tokenizers import ByteLevelBPETokenizer

from launcher.preflight import inspect, inspect_tokenizer
from launcher.recipe.schema import TokenizerSettings
from launcher.tokenizer import Tokenizer, ranks
from launcher.tokenizer.probes import PROBES
from tests.preflight import folders
from tests.preflight.helpers import (
    codes,
    refusal,
    repaired,
    stock_tokenizer,
    written,
)
from tests.preflight.vocabularies import corpus, split_digits, tekken_file, train_byte_level
from tests.tiny import SHARED

HAN_APART = [
    r"[\p{Han}]+",
    r" ?[\p{Lu}&&[^\p{Han}]]*[\p{Ll}\p{Lo}&&[^\p{Han}]]+",
    r"\p{N}",
    r"[\s\S]",
]
POSSESSIVE = [  # cl100k_base, as tiktoken spells it
    *(r"'(?i:[sdmt]|ll|ve|re)", r"[^\r\n\p{L}\p{N}]?+\p{L}++", r"\p{N}{1,3}+"),
    *(r" ?[^\s\p{L}\p{N}]++[\r\n]*+", r"\s++$", r"\s*[\r\n]", r"\s+(?!\S)", r"\s"),
]
SYMBOLS = [[], ["<sep>", "[a.b]"], ["\n", "\n\n", "<sep>"], ["the", "▁▁", "7", "\uff21"]]


def random_texts(rng):
    parts = [
        *" ".join(corpus()[:20]).split(),
        *" \n\t",
        "  ",
        "\r\n",
        "É",
        "🦩",
        "\uff21",
        "<sep>",
        "[a.b]",
    ]
    return [
        rng.choice(["", " "]).join(rng.choices(parts, k=rng.randint(1, 15))) for _ in range(150)
    ]


@pytest.mark.parametrize("seed", range(32))
def test_any_sentencepiece_model_converts(seed, tmp_path):
    rng, model = random.Random(seed), io.BytesIO()
    kind = ("bpe", "unigram", "bpe", "unigram", "char")[seed % 5]
    SentencePieceTrainer.train(
        sentence_iterator=iter(corpus(seed)[:200]),
        model_writer=model,
        model_type=kind,
        vocab_size=420,
        hard_vocab_limit=False,
        normalization_rule_name=rng.choice(["identity", "nfkc", "nmt_nfkc", "nmt_nfkc_cf"]),
        user_defined_symbols=rng.choice(SYMBOLS),
        byte_fallback=rng.random() < 0.5,
        add_dummy_prefix=rng.random() < 0.6,
        remove_extra_whitespaces=rng.random() < 0.5,
        treat_whitespace_as_suffix=rng.random() < 0.2,
        split_by_whitespace=rng.random() < 0.7,
        split_digits=rng.random() < 0.5,
        num_threads=1,
        minloglevel=2,
    )
    (tmp_path / "any.model").write_bytes(model.getvalue())
    inspect_tokenizer(tmp_path / "any.model").write(tmp_path / "out")
    ours, theirs = (
        stock_tokenizer(tmp_path / "out"),
        SentencePieceProcessor(model_proto=model.getvalue()),
    )

    def score(ids):
        return sum(map(theirs.get_score, ids))

    for text in [*PROBES, *random_texts(rng)]:
        found, expected = ours.encode(text, add_special_tokens=False), theirs.encode(text)
        assert theirs.decode(found) == theirs.decode(expected)
        if kind == "unigram":  # two splits can score the same
            assert score(found) == pytest.approx(score(expected), abs=1e-3), text
        else:
            assert found == expected, text


def ranked_tokens():
    """Pairs that straddle what some split rules separate, so that a wrong rule changes ids."""
    words = {f" {word}"[:cut] for line in corpus() for word in line.split() for cut in range(2, 7)}
    pairs = [b"12", b"34", b"1234", b"\n\n", b" \n", b"  ", b"tH", b" \xe6", b"\x8c\xe6", b"'s"]
    longer = sorted({word.encode() for word in words} - {*pairs}, key=lambda w: (len(w), w))
    return [*(bytes([byte]) for byte in range(256)), *pairs, *longer][:400]


def rank_folder(**files):
    folder = folders.byte_level_folder()
    lines = (b"%s %d\n" % (base64.b64encode(t), rank) for rank, t in enumerate(ranked_tokens()))
    folder.files |= {"tiktoken.model": b"".join(lines), **files}
    folder.remove("tokenizer.json", "tokenizer_config.json")
    folder.set_ids(bos_token_id=400, eos_token_id=402)
    return folder


def tiktoken_ids(pattern, tokens):
    ids = {token: rank for rank, token in enumerate(tokens)}
    encoding = tiktoken.Encoding("test", pat_str=pattern, mergeable_ranks=ids, special_tokens={})
    texts = [*PROBES, "a \n b  \n", *random_texts(random.Random(0))]
    return {text: encoding.encode(text) for text in texts}


@pytest.mark.parametrize("parts", [HAN_APART, POSSESSIVE])
@pytest.mark.parametrize(
    "code", ["class Own:\n    pat_str = '|'.join({parts})", "PAT_STR = {pattern!r}"]
)
def test_a_rank_file_is_split_by_the_rule_in_its_folders_code(parts, code, tmp_path):
    pattern = "|".join(parts)
    code = "raise SystemExit\n" + code.format(parts=parts, pattern=pattern)
    folder = rank_folder(**{"tokenization_own.py": code.encode()})
    out = repaired(written(folder, tmp_path / "source"), tmp_path / "out")
    ours = stock_tokenizer(out)
    for text, ids in tiktoken_ids(pattern, ranked_tokens()).items():
        assert ours.encode(text, add_special_tokens=False) == ids, text
    assert (ours.bos_token_id, ours.eos_token_id) == (400, 402)
    named = TokenizerSettings(path=str(tmp_path / "source" / "tiktoken.model"))
    assert inspect(out, named).verdict != "refuse"
    assert inspect(out).verdict == "healthy"


def test_a_published_rank_file_is_known_by_its_checksum(tmp_path, monkeypatch):
    folder = rank_folder()
    checksum = hashlib.sha256(folder.files["tiktoken.model"]).hexdigest()
    monkeypatch.setitem(ranks.PUBLISHED, checksum[:16], "cl100k")
    backend = inspect(written(folder, tmp_path)).tokenizer.backend
    pattern = "|".join(POSSESSIVE).replace(r"\s++$|", "")
    for text, ids in tiktoken_ids(pattern, ranked_tokens()).items():
        assert backend.encode(text, add_special_tokens=False).ids == ids


@pytest.mark.parametrize("code", [b"pat_str = make()", b"pat_str = 'a'\nOLD_PAT_STR = 'b'", b"("])
def test_a_rank_file_with_no_clear_rule_is_refused(code, tmp_path):
    finding = refusal(written(rank_folder(**{"tokenization_own.py": code}), tmp_path))
    assert (finding.code, finding.file) == ("missing-vocabulary", "tiktoken.model")


def test_a_pair_with_no_known_rule_is_refused(tmp_path):
    folder = folders.gpt2_folder()
    folder.remove("tokenizer.json")
    folder.set_tokenizer(tokenizer_class="Own", auto_map={"AutoTokenizer": ["own.Own", None]})
    assert "how text is split" in refusal(written(folder, tmp_path)).message


@pytest.mark.parametrize("listed", [None, ["<unk>", "<s>", "</s>", "[THINK]"]])
def test_tekken_json_gives_tiktokens_ids_after_its_special_tokens(listed, tmp_path):
    folder, pattern = folders.byte_level_folder(), "|".join(HAN_APART)
    folder.remove("tokenizer.json", "tokenizer_config.json")
    folder.set_ids(bos_token_id=1, eos_token_id=2)
    folder.files["tekken.json"] = tekken_file(ranked_tokens(), pattern, specials=30, unused=30)
    if listed:
        specials = [{"rank": rank, "token_str": text} for rank, text in enumerate(listed)]
        folder.files["tekken.json"]["special_tokens"] = specials
    source = written(folder, tmp_path / "source")
    ours = stock_tokenizer(out := repaired(source, tmp_path / "out"))
    for text, ids in tiktoken_ids(pattern, ranked_tokens()[:-30]).items():
        assert ours.encode(text) == [1, *(id_ + 30 for id_ in ids)], text
    assert ours.convert_ids_to_tokens([3, 29]) == [(listed or ["[INST]"])[-1], "<SPECIAL_29>"]
    assert (ours.eos_token_id, len(ours), inspect(out).verdict) == (2, 400, "healthy")
    alone = inspect_tokenizer(source / "tekken.json")
    assert alone.files["tokenizer.json"] == (out / "tokenizer.json").read_bytes()


def test_the_pair_is_derived_from_tokenizer_json_and_the_reverse(tmp_path):
    folder = folders.gpt2_folder()
    folder.remove("vocab.json", "merges.txt")
    out = repaired(written(folder, tmp_path / "source"), tmp_path / "out")
    pair = ByteLevelBPETokenizer(str(out / "vocab.json"), str(out / "merges.txt"))
    (out / "tokenizer.json").unlink()
    derived = inspect(out).tokenizer.backend
    for text, ids in folder.truth.probes.items():
        assert pair.encode(text).ids == derived.encode(text).ids == ids


def test_a_cut_tokenizer_json_still_gives_the_pair_its_split_rule(tmp_path):
    folder = folders.byte_level_folder(
        split_digits(train_byte_level(["<|startoftext|>", "<|endoftext|>"]))
    )
    out = repaired(written(folder, tmp_path / "source"), tmp_path / "out")
    (out / "tokenizer.json").write_bytes(folders.first_half((out / "tokenizer.json").read_bytes()))
    tokenizer = inspect(out).tokenizer
    assert tokenizer.adds_bos
    for text, ids in folder.truth.probes.items():
        assert tokenizer.backend.encode(text, add_special_tokens=False).ids == ids


def test_merges_that_are_cut_between_lines_are_refused(tmp_path):
    folder = folders.gpt2_folder()
    folder.remove("tokenizer.json")
    folder.files["merges.txt"] = b"".join(folder.files["merges.txt"].splitlines(True)[:-3])
    assert refusal(written(folder, tmp_path)).file == "merges.txt"


@pytest.mark.parametrize(
    "name", ["", "tokenizer.json", "vocab.json", "merges.txt", "tokenizer.model"]
)
def test_tokenizer_path_supplies_a_lost_vocabulary(name, tmp_path):
    folder = folders.sentencepiece_folder() if name == "tokenizer.model" else folders.gpt2_folder()
    elsewhere = written(folder, tmp_path / "elsewhere")
    folder.remove(
        *{"tokenizer.json", "tokenizer.model", "vocab.json", "merges.txt"} & folder.files.keys()
    )
    source = written(folder, tmp_path / "source")
    assert refusal(source).code == "missing-vocabulary"
    out = repaired(source, tmp_path / "out", TokenizerSettings(path=str(elsewhere / name)))
    tokenizer = stock_tokenizer(out)
    for text, ids in folder.truth.probes.items():
        assert tokenizer.encode(text, add_special_tokens=False) == ids


def test_the_save_hook_needs_no_source(tmp_path):
    source = written(folders.sentencepiece_only_folder(), tmp_path / "source")
    original = (source / "tokenizer.model").read_bytes()
    tokenizer = inspect(source).tokenizer
    shutil.rmtree(source)
    tokenizer.write(tmp_path / "checkpoint")
    assert (tmp_path / "checkpoint" / "tokenizer.model").read_bytes() == original
    assert Tokenizer.load(tmp_path / "checkpoint") == tokenizer


@pytest.mark.skipif(not SHARED.exists(), reason="needs the published tokenizers")
@pytest.mark.parametrize(("name", "exact"), [("llama-7b-hf", True), ("chinese-llama2", False)])
def test_published_models_match_or_say_how_far_they_differ(name, exact, tmp_path):
    shutil.copytree(
        SHARED / "preflight/real" / name,
        tmp_path,
        dirs_exist_ok=True,
        copy_function=shutil.copyfile,
    )
    tmp_path.chmod(0o755)
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "llama", "vocab_size": 55296}))
    diagnosis = inspect(tmp_path, download_weights=False)
    assert ("inexact-conversion" not in codes(diagnosis, "note")) == exact
    theirs = SentencePieceProcessor(model_file=str(tmp_path / "tokenizer.model"))
    for text in (*PROBES[:4], *(" " * count + "x" for count in range(70))):
        assert diagnosis.tokenizer.backend.encode(text).ids == [1, *theirs.encode(text)]
