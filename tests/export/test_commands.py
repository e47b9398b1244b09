"""`launch export`, as it is typed."""

import shutil

import pytest

from launcher.files import aside
from launcher.run.checkpoints import checkpoint_path, seal
from launcher.run.folder import RunFolder
from tests.export.helpers import load, make_run
from tests.tiny import tiny_model


def listing(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize(
    ("kind", "out"),
    [
        ("merged", "mine"),
        ("merged", "model"),
        ("merged", "."),
        ("merged", "mine/model.gguf"),
        ("megatron", "mine"),
        ("gguf", "mine"),
        ("gguf", "mine/model.gguf"),
        ("gguf", "model/config.json"),
        ("merged", "mine/model.gguf/below"),
    ],
)
def test_nothing_is_overwritten(tmp_path, launch, kind, out):
    tiny_model(tmp_path / "model")
    (tmp_path / "mine").mkdir()
    (tmp_path / "mine/model.gguf").write_text("mine")
    before = listing(tmp_path)
    status, _, error = launch("export", "model", "--format", kind, "--out", out)
    assert status == 2
    assert "another --out" in error
    assert listing(tmp_path) == before


def test_an_existing_modelfile_is_left_alone(tmp_path, launch):
    tiny_model(tmp_path / "model")
    (tmp_path / "Modelfile").write_text("mine")
    assert launch("export", "model", "--format", "gguf", "--out", "q8.gguf", "--dtype=Q8_0")[0] == 0
    assert (tmp_path / "Modelfile").read_text() == "mine"
    assert (tmp_path / "q8.Modelfile").read_text().startswith("FROM ./q8.gguf\n")


def test_an_empty_folder_is_filled_in_place(tmp_path, launch, monkeypatch):
    tiny_model(tmp_path / "model")
    (tmp_path / "empty").mkdir()
    monkeypatch.chdir(tmp_path / "empty")
    assert launch("export", "../model", "--format", "merged", "--out", ".")[0] == 0
    assert load(".").config.model_type == "llama"
    assert not list((tmp_path / "empty").glob(".*"))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["./absent", "--format", "merged"], "absent"),
        (["model", "--format", "gguf", "--dtype", "q4_k_m"], "llama-quantize"),
        (["model", "--format", "merged", "--dtype", "q8_0"], "f32, bf16, f16"),
        (["model", "--format", "megatron", "--dtype", "f16"], "no weights"),
        (["cut", "--format", "gguf"], "model.safetensors"),
    ],
)
def test_mistakes_are_named(tmp_path, launch, arguments, message):
    cut = shutil.copytree(tiny_model(tmp_path / "model"), tmp_path / "cut") / "model.safetensors"
    cut.write_bytes(cut.read_bytes()[:-10])
    status, _, error = launch("export", *arguments, "--out", "out")
    assert status == 2
    assert message in error
    assert sorted(path.name for path in tmp_path.iterdir()) == ["cut", "model"]


def test_an_unfinished_run_is_exported_only_by_naming_its_checkpoint(tmp_path, launch):
    make_run(tiny_model(tmp_path / "source"), tmp_path / "run")
    run = RunFolder(tmp_path / "run")
    run.checkpoints.mkdir()
    seal(run, run.final.rename(aside(checkpoint := checkpoint_path(run, 7))), 7, keep=1)
    merge = ("--format", "merged", "--out")
    status, _, error = launch("export", "run", *merge, "out")
    assert status == 2
    assert str(checkpoint) in error
    assert "run's own folders" in launch("export", checkpoint, *merge, "run/final")[2]
    assert "step-7" in launch("chat", "run", "--prompt", "Hello", "--max-tokens", 1)[2]
    assert launch("export", checkpoint, *merge, "out")[0] == 0
    assert "for 7 steps" in (tmp_path / "out/README.md").read_text()

    weights = checkpoint / "adapter_model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-4] + bytes(4))
    assert "is damaged" in launch("export", checkpoint, *merge, "other")[2]


def test_a_base_that_was_rewritten_in_place_is_refused(tmp_path, launch):
    make_run(tiny_model(tmp_path / "source"), tmp_path / "run")
    with (tmp_path / "run/base/model.safetensors").open("r+b") as file:
        file.seek(-4096, 2)
        file.write(bytes(4096))
    status, _, error = launch("export", "run", "--format", "merged", "--out", "out")
    assert status == 2
    assert "model.safetensors" in error
