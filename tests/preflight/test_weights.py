"""Weights are judged by their headers, and only the rows that need it are changed."""

import os
import shutil
from pathlib import Path
from unittest.mock import Mock

import pytest
import torch

from launcher.errors import LaunchError
from launcher.model.headers import list_tensors
from launcher.preflight import inspect, record, rows_to_train, source_changes, verify_unchanged
from launcher.preflight.tables import read_rows
from launcher.recipe.schema import TokenizerSettings
from tests.preflight import cases, folders
from tests.preflight.helpers import (
    codes,
    contents,
    edit_json,
    refusal,
    repaired,
    stock_model,
    stock_tokenizer,
    store,
    written,
)
from tests.preflight.vocabularies import EMBEDDING, HEAD
from tests.tiny import tiny_model

FAMILIES = ["llama", "mistral", "qwen2", "qwen3", "gemma", "gemma2", "phi3", "gpt2", "opt", "bloom"]
FAMILIES += ["mamba", "gpt_neox", "phi", "mixtral"]
CHATML = TokenizerSettings(chat_template="chatml")


@pytest.mark.parametrize("form", ["safe", "safe-sharded", "bin", "bin-sharded", "legacy"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_growing_keeps_every_old_value_in_any_format(form, dtype, tmp_path):
    tensors = store(folders.byte_level_folder(), tmp_path / "source", form, dtype)
    before = contents(tmp_path / "source")
    listed = list_tensors(tmp_path / "source")
    assert (read_rows(listed[HEAD], [3, 400]) == tensors[HEAD][[3, 400]].float().numpy()).all()
    out = repaired(tmp_path / "source", tmp_path / "out", CHATML)
    after = stock_model(out).state_dict()
    for name, tensor in tensors.items():
        assert torch.equal(after[name][: len(tensor)].to(dtype), tensor)
    old = len(tensors[HEAD])
    assert rows_to_train(out) == [old, old + 1]
    assert all(0 < after[name][old:].abs().max() < 0.2 for name in (EMBEDDING, HEAD))
    assert contents(tmp_path / "source") == before


@pytest.mark.parametrize("form", ["bin", "legacy"])
def test_a_cut_pickle_is_refused(form, tmp_path):
    store(folders.byte_level_folder(), tmp_path, form)
    os.truncate(
        tmp_path / "pytorch_model.bin", (tmp_path / "pytorch_model.bin").stat().st_size - 40
    )
    assert refusal(tmp_path).file == "pytorch_model.bin"


@pytest.mark.parametrize("zipped", [True, False])
def test_a_pickle_that_calls_code_is_refused_without_running(zipped, tmp_path):
    class Touch:
        def __reduce__(self):
            return Path.touch, (tmp_path / "ran",)

    tensors = store(folders.byte_level_folder(), tmp_path, "bin")
    path = tmp_path / "pytorch_model.bin"
    torch.save(tensors | {"extra": Touch()}, path, _use_new_zipfile_serialization=zipped)
    assert "only plain tensors" in refusal(tmp_path).message
    assert not (tmp_path / "ran").exists()


def test_the_format_before_torch_1_6_is_converted_to_one_that_loads(tmp_path):
    tensors = store(folders.byte_level_folder(), tmp_path / "source", "legacy")
    assert codes(inspect(tmp_path / "source")) == {"old-weights-format"}
    out = repaired(tmp_path / "source", tmp_path / "out")
    torch.testing.assert_close(dict(stock_model(out).state_dict()), tensors, rtol=0, atol=0)


def test_rows_of_a_transposed_view_are_read_rightly(tmp_path):
    table = torch.arange(40.0).reshape(4, 10)[1:].t()
    torch.save({"table": table}, tmp_path / "pytorch_model.bin")
    assert read_rows(list_tensors(tmp_path)["table"], [2, 9]).tolist() == table[[2, 9]].tolist()


def test_sound_weights_in_the_other_format_are_used(tmp_path):
    store(folders.byte_level_folder(), tmp_path / "source", "bin")
    (tmp_path / "source" / "model.safetensors").write_bytes(folders.lfs_pointer(b"weights"))
    assert stock_model(repaired(tmp_path / "source", tmp_path / "out"))


@pytest.mark.parametrize("lost", ["shard", "index", "outside"])
def test_a_missing_shard_or_index_is_named(lost, tmp_path):
    folder = folders.byte_level_folder()
    name = (
        folder.split_weights()[0]
        if lost == "shard"
        else (folder.split_weights() and "model.safetensors.index.json")
    )
    if lost == "outside":
        folder.files[name]["weight_map"][HEAD] = "../model.safetensors"
    else:
        folder.remove(name)
    assert refusal(written(folder, tmp_path)).file == name


@pytest.mark.parametrize(
    "key", ["hidden_size", "intermediate_size", "num_hidden_layers", "num_key_value_heads"]
)
def test_a_config_of_another_size_is_refused(key, tmp_path):
    folder = folders.byte_level_folder()
    folder.files["config.json"][key] *= 2
    assert refusal(written(folder, tmp_path)).code == "weights-mismatch"


@pytest.mark.parametrize("kind", FAMILIES)
def test_real_architectures_are_healthy_and_can_grow(kind, tmp_path):
    source = tiny_model(tmp_path / "source", kind)
    edit_json(source / "tokenizer_config.json", unk_token=None)  # Qwen2's class would add one
    assert inspect(source).verdict == "healthy"
    out = repaired(source, tmp_path / "out", TokenizerSettings(add_tokens=["<new>"]))
    model, new = stock_model(out), stock_tokenizer(out).convert_tokens_to_ids("<new>")
    assert rows_to_train(out) == [new]
    assert model(torch.tensor([[1, new]])).logits.shape[-1] == new + 1


def test_spare_rows_are_used_before_growing(tmp_path):
    folder = cases.healthy_padded_embedding().folder
    settings = TokenizerSettings(add_tokens=["<a>", "<b>"])
    out = repaired(written(folder, tmp_path / "source"), tmp_path / "out", settings)
    rows, first = stock_model(out).get_input_embeddings().weight, folder.truth.embedding_rows - 43
    assert len(rows) == folder.truth.embedding_rows
    assert rows_to_train(out) == [first, first + 1]
    assert rows[first].any() and not torch.equal(rows[first], rows[first + 1])
    assert not rows[first + 2 :].any()


def test_a_blank_row_is_initialised_once_the_data_uses_it(tmp_path):
    folder = cases.healthy_unused_zero_row().folder
    spare = folder.truth.token_ids["<|reserved_0|>"]
    out = repaired(written(folder, tmp_path / "source"), tmp_path / "out", used_ids=[5, spare])
    assert rows_to_train(out) == [spare]
    assert stock_model(out).get_output_embeddings().weight[spare].any()


def test_markers_that_the_model_has_but_never_used_are_trained(tmp_path):
    folder = folders.chat_folder()
    own = repaired(written(folder, tmp_path / "chat"), tmp_path / "own", CHATML)
    folder.set_tokenizer(chat_template=None)
    new = repaired(written(folder, tmp_path / "base"), tmp_path / "new", CHATML)
    assert rows_to_train(own) == []
    assert rows_to_train(new) == [
        folder.truth.token_ids[f"<|im_{end}|>"] for end in ("start", "end")
    ]


def test_markers_with_copied_rows_are_trained_but_not_changed(tmp_path):
    folder = folders.chat_folder()
    folder.tensors[HEAD][-3:] = folder.tensors[HEAD].mean(0)
    source = written(folder, tmp_path / "source")
    out = repaired(source, tmp_path / "out")
    assert rows_to_train(out) == [folder.truth.embedding_rows - 2, folder.truth.embedding_rows - 1]
    assert contents(out)["model.safetensors"] == contents(source)["model.safetensors"]


@pytest.mark.parametrize(
    "builder",
    [
        cases.untrained_chat_rows,
        cases.template_markers_not_in_vocabulary,
        cases.pad_beyond_embedding,
    ],
)
@pytest.mark.parametrize("template", ["auto", "chatml"])
def test_repairing_first_does_not_change_what_a_run_starts_from(builder, template, tmp_path):
    source = written(builder().folder, tmp_path / "source")
    settings = TokenizerSettings(chat_template=template, add_tokens=["<new>"])
    used = range(inspect(source, settings).config["vocab_size"])
    alone = repaired(source, tmp_path / "alone", settings, used_ids=used)
    after = repaired(
        repaired(source, tmp_path / "first"), tmp_path / "after", settings, used_ids=used
    )
    assert rows_to_train(alone) == rows_to_train(after) != []
    for name in ("model.safetensors", "tokenizer.json", "config.json", "generation_config.json"):
        assert contents(alone)[name] == contents(after)[name]


@pytest.mark.parametrize("always_hashed", [0, 2**30])
def test_a_rewritten_file_is_noticed_and_a_copied_one_is_not(always_hashed, tmp_path, monkeypatch):
    monkeypatch.setattr(record, "LARGE_FILE", always_hashed)
    source = written(folders.chat_folder(), tmp_path / "source")
    base = repaired(source, tmp_path / "base")
    copy = shutil.copytree(base, tmp_path / "copy", copy_function=shutil.copyfile)
    assert source_changes(str(source), base) == []
    for folder in (source, base):
        with (folder / "model.safetensors").open("r+b") as file:
            file.seek(-4, os.SEEK_END)
            file.write(b"\1\2\3\4")
    with pytest.raises(LaunchError, match=r"model\.safetensors has changed"):
        verify_unchanged(base)
    assert source_changes(str(source), base) == [f"{source / 'model.safetensors'} has changed"]
    verify_unchanged(copy)
    shutil.rmtree(source)
    assert source_changes(str(source), copy) == []


def test_rewriting_the_source_in_place_leaves_the_repaired_folder_alone(tmp_path):
    source = written(folders.chat_folder(), tmp_path / "source")
    (source / "model.safetensors").rename(elsewhere := tmp_path / "weights")
    (source / "model.safetensors").symlink_to(elsewhere)
    before = contents(base := repaired(source, tmp_path / "base"))
    for path in source.iterdir():
        path.write_bytes(b"other")
    assert contents(base) == before
    verify_unchanged(base)


@pytest.mark.parametrize("home", ["own-weights", f"models--team--model/blobs/{'a' * 64}"])
def test_weights_are_linked_on_request_or_from_the_hub_cache(home, tmp_path, monkeypatch):
    monkeypatch.setattr("fcntl.ioctl", Mock(side_effect=OSError))  # a disk without reflinks
    source = written(folders.chat_folder(), tmp_path / "source")
    (tmp_path / home).parent.mkdir(parents=True, exist_ok=True)
    (source / "model.safetensors").rename(tmp_path / home)
    (source / "model.safetensors").symlink_to(tmp_path / home)
    base = repaired(source, tmp_path / "base", link_weights="blobs" not in home)
    assert (base / "model.safetensors").samefile(tmp_path / home)
    assert not (base / "model.safetensors").is_symlink()


@pytest.mark.parametrize(("kind", "limit"), [("mamba", None), ("bloom", None), ("gpt2", 512)])
def test_only_a_model_that_has_a_context_limit_is_given_one(kind, limit, tmp_path):
    source = tiny_model(tmp_path, kind)
    edit_json(source / "config.json", seq_length=2048)  # BLOOM's published config has this
    assert inspect(source).context_length == limit


def test_a_repaired_source_counts_as_unchanged(tmp_path):
    first = repaired(written(cases.pad_is_eos().folder, tmp_path / "source"), tmp_path / "first")
    base = repaired(first, tmp_path / "base")
    assert source_changes(str(first), base) == []
    edit_json(first / "config.json", rms_norm_eps=0.1)
    assert source_changes(str(first), base) == [f"{first / 'config.json'} has changed"]


def test_an_existing_folder_is_never_overwritten(tmp_path):
    source = written(folders.chat_folder(), tmp_path)
    with pytest.raises(LaunchError, match="already exists"):
        repaired(source, source)
