"""Faults of tokenizers and templates beyond those in `cases`."""

import json

import pytest

from launcher.errors import LaunchError
from launcher.preflight import inspect
from launcher.recipe.schema import TokenizerSettings
from launcher.tokenizer import Tokenizer
from tests.preflight import folders
from tests.preflight.helpers import (
    codes,
    refusal,
    repaired,
    stock_model,
    stock_tokenizer,
    written,
)
from tests.preflight.vocabularies import CHAT_TEMPLATE, DIALOGUE, PIECES


def mend(folder, tmp_path, code, settings=None):
    source = written(folder, tmp_path / "source")
    assert code in codes(inspect(source))
    out = repaired(source, tmp_path / "out", settings)
    assert inspect(out).verdict == "healthy"
    return stock_tokenizer(out)


def test_stored_truncation_and_padding_are_removed(tmp_path):
    folder = folders.byte_level_folder()
    layout = folder.files["tokenizer.json"]
    layout["truncation"] = {"max_length": 4, "strategy": "LongestFirst", "stride": 0}
    layout["padding"] = {
        "strategy": {"Fixed": 64},
        "direction": "Right",
        "pad_to_multiple_of": None,
        "pad_id": 0,
        "pad_type_id": 0,
        "pad_token": "!",
    }
    mend(folder, tmp_path, "stored-rules")
    backend = Tokenizer.load(tmp_path / "out").backend
    for text, ids in folder.truth.probes.items():
        assert backend.encode(text, add_special_tokens=False).ids == ids


@pytest.mark.parametrize(
    ("fault", "code"), [("doubled", "bos-count"), ("stale", "bos-count"), ("eos", "eos-appended")]
)
def test_plain_encoding_adds_one_bos_and_nothing_else(fault, code, tmp_path):
    folder = folders.sentencepiece_folder()
    processor = folder.files["tokenizer.json"]["post_processor"]
    if fault == "doubled":
        processor["single"].insert(0, processor["single"][0])
    elif fault == "stale":
        processor["special_tokens"]["<s>"]["ids"] = [0]
    else:
        processor["single"].append({"SpecialToken": {"id": "</s>", "type_id": 0}})
        processor["special_tokens"]["</s>"] = {"id": "</s>", "ids": [2], "tokens": ["</s>"]}
    assert mend(folder, tmp_path, code).encode("") == [1]


@pytest.mark.parametrize(
    "names", [("</s>", "<s>"), ("<unk>", "<unk>"), ("[BOS]", "[EOS]"), ("", None)]
)
def test_wrong_names_are_taken_from_the_vocabulary(names, tmp_path):
    folder = folders.sentencepiece_folder()
    folder.set_tokenizer(bos_token=names[0], eos_token=names[1])
    tokenizer = mend(folder, tmp_path, "special-tokens")
    assert (tokenizer.bos_token_id, tokenizer.eos_token_id, len(tokenizer)) == (1, 2, PIECES)


def test_a_stale_special_tokens_map_loses_to_the_other_files(tmp_path):
    folder = folders.chat_folder()
    folder.files["special_tokens_map.json"] = {"eos_token": "<|reserved_0|>"}
    assert mend(folder, tmp_path, "special-tokens").eos_token_id == folder.truth.eos_id


def test_tokenizer_json_decides_where_the_settings_give_another_id(tmp_path):
    folder = folders.chat_folder()
    folder.set_tokenizer(added_tokens_decoder={"5": {"content": "<|im_end|>", "special": True}})
    tokenizer = mend(folder, tmp_path, "added-token-ids")
    assert tokenizer.convert_tokens_to_ids("<|im_end|>") == folder.truth.token_ids["<|im_end|>"]


def test_a_gap_inside_tokenizer_json_is_kept(tmp_path):
    folder = folders.sentencepiece_folder(extra_rows=8)
    added = folder.files["tokenizer.json"]["added_tokens"]
    added.append(added[-1] | {"id": PIECES + 5, "content": "<tool>"})
    assert mend(folder, tmp_path, "added-token-ids").encode("<tool>") == [1, PIECES + 5]


@pytest.mark.parametrize("name", ["config.json", "tokenizer.json", "tokenizer_config.json"])
@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_json_as_windows_saves_it_is_rewritten(name, encoding, tmp_path):
    folder = folders.chat_folder()
    folder.files[name] = json.dumps(folder.files[name]).encode(encoding)
    tokenizer = mend(folder, tmp_path, "damaged-settings")
    assert tokenizer.apply_chat_template(DIALOGUE, return_dict=False) == folder.truth.chat_ids


def test_old_architecture_names_are_replaced(tmp_path):
    folder = folders.byte_level_folder()
    folder.files["config.json"].update(architectures=["LLaMAForCausalLM"], model_type="LLaMA")
    mend(folder, tmp_path, "architecture")
    assert stock_model(tmp_path / "out").config.architectures == ["LlamaForCausalLM"]


def test_a_folders_code_needs_consent_and_never_runs_here(tmp_path):
    folder = folders.byte_level_folder()
    folder.files["config.json"].update(model_type="novel", auto_map={"AutoConfig": "novel.Config"})
    folder.files["novel.py"] = f"open({str(tmp_path / 'ran')!r}, 'w')".encode()
    source = written(folder, tmp_path / "source")
    assert "trust_remote_code" in refusal(source, TokenizerSettings()).message
    assert inspect(source, TokenizerSettings(), trust_remote_code=True).verdict == "healthy"
    assert (repaired(source, tmp_path / "out") / "novel.py").exists()
    assert not (tmp_path / "ran").exists()


def test_a_template_that_doubles_bos_is_mended(tmp_path):
    folder = folders.chat_folder()
    folder.set_tokenizer(chat_template="{{ bos_token }}{{ bos_token }}" + CHAT_TEMPLATE)
    tokenizer = mend(folder, tmp_path, "bos-count")
    assert tokenizer.apply_chat_template(DIALOGUE, return_dict=False) == folder.truth.chat_ids


@pytest.mark.parametrize("choice", ["auto", "chatml", "file"])
def test_a_run_saves_its_template_with_one_bos(choice, tmp_path):
    folder = folders.chat_folder()
    folder.set_tokenizer(chat_template=CHAT_TEMPLATE)
    if choice == "file":
        (choice := tmp_path / "own.jinja").write_text(CHAT_TEMPLATE, encoding="utf-8-sig")
    settings = TokenizerSettings(chat_template=str(choice))
    out = repaired(written(folder, tmp_path / "source"), tmp_path / "out", settings)
    ids = stock_tokenizer(out).apply_chat_template(DIALOGUE, return_dict=False)
    assert ids == folder.truth.chat_ids


def test_a_model_without_bos_or_template_gets_alpaca_without_bos(tmp_path):
    source = written(folders.gpt2_folder(), tmp_path / "source")
    tokenizer = stock_tokenizer(repaired(source, tmp_path / "out", TokenizerSettings()))
    text = tokenizer.apply_chat_template(DIALOGUE, tokenize=False)
    assert text.startswith("Below is an instruction") and text.endswith("bridge.<|endoftext|>")


def test_role_names_that_are_plain_text_by_design_stay_so(tmp_path):
    folder = folders.sentencepiece_folder()
    turn = "<|{{ m.role }}|>\n{{ m.content }}{{ eos_token }}\n"
    folder.set_tokenizer(
        chat_template="{{ bos_token }}{% for m in messages %}" + turn + "{% endfor %}"
    )
    assert inspect(written(folder, tmp_path)).findings == ()


def test_a_broken_template_is_refused_unless_the_recipe_replaces_it(tmp_path):
    folder = folders.chat_folder()
    folder.files["chat_template.jinja"] = b"{% for turn in messages %}"
    source = written(folder, tmp_path)
    assert refusal(source).file == "chat_template.jinja"
    assert inspect(source, TokenizerSettings(chat_template="chatml")).verdict == "healthy"
    assert refusal(source, TokenizerSettings(chat_template="chat_ml")).file == "chat_ml"


def test_named_templates_are_kept(tmp_path):
    folder = folders.chat_folder()
    named = [{"name": "default", "template": CHAT_TEMPLATE}, {"name": "tool_use", "template": "x"}]
    folder.set_tokenizer(chat_template=named)
    out = repaired(written(folder, tmp_path / "source"), tmp_path / "out", TokenizerSettings())
    assert stock_tokenizer(out).chat_template == Tokenizer.load(out).chat_templates
    assert Tokenizer.load(out).chat_templates["tool_use"] == "x"


def test_a_failed_proof_leaves_nothing(tmp_path):
    folder = folders.chat_folder()
    folder.set_tokenizer(padding_side="middle")
    with pytest.raises(LaunchError, match="transformers cannot load it"):
        repaired(written(folder, tmp_path / "source"), tmp_path / "out")
    assert [path.name for path in tmp_path.iterdir()] == ["source"]
