"""`launch export` and `launch chat`, as they are typed."""

import io
import shutil

import pytest
import torch
from transformers import AutoTokenizer

from launcher.cli import main
from launcher.files import aside
from launcher.run.checkpoints import checkpoint_path, seal
from launcher.run.folder import RunFolder
from tests.export.helpers import BEGIN, TURN_END, edit_json, lively_model, load, make_run
from tests.tiny import tiny_model


@pytest.fixture
def launch(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(*arguments):
        capsys.readouterr()
        with pytest.raises(SystemExit) as stop:
            main([str(argument) for argument in arguments])
        return stop.value.code, *capsys.readouterr()

    return run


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


def greedy(model, folder, chat, count):
    """A plain loop, on the prompt that stock transformers makes."""
    tokenizer = AutoTokenizer.from_pretrained(folder)
    ids = tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
    for _ in range(count):
        ids.append(int(model(input_ids=torch.tensor([ids])).logits[0, -1].argmax()))
    return ids[-count:], tokenizer


def wordy_model(folder):
    """A model that writes whole ASCII tokens only, so that its answers survive being read again."""
    model = load(lively_model(folder))
    model.lm_head.weight.data[:256] = 0
    model.lm_head.weight.data[BEGIN:] *= 0.01
    model.save_pretrained(folder)
    return folder


@pytest.mark.parametrize("four_bit", [False, True])
def test_chat_answers_with_the_adapter_and_the_recipes_system_prompt(tmp_path, launch, four_bit):
    source = wordy_model(tmp_path / "source")
    edit_json(source / "generation_config.json", do_sample=True, repetition_penalty=5.0)
    adapted = make_run(source, tmp_path / "run", system="quiet", four_bit=four_bit)
    chat = [{"role": "system", "content": "quiet"}, {"role": "user", "content": "river"}]
    ids, tokenizer = greedy(adapted, tmp_path / "run/final", chat, 30)
    status, answer, error = launch("chat", "run", "--prompt", "river", "--max-tokens", 30)
    assert (status, answer) == (0, tokenizer.decode(ids) + "\n")
    assert "did not stop by itself" in error


def test_chat_stops_at_a_stop_token_and_says_so(tmp_path, launch):
    adapted = make_run(wordy_model(tmp_path / "source"), tmp_path / "run")
    final = tmp_path / "run/final"
    ids, tokenizer = greedy(adapted, final, [{"role": "user", "content": "river"}], 4)
    edit_json(final / "generation_config.json", eos_token_id=[TURN_END, ids[-1]])
    _, answer, error = launch("chat", "run", "--prompt", "river")
    assert answer == tokenizer.decode(ids[: ids.index(ids[-1])]) + "\n"
    assert "(stopped by itself" in error


def test_chat_remembers_the_conversation_until_told_to_forget(tmp_path, launch, monkeypatch):
    folder = wordy_model(tmp_path / "model")
    monkeypatch.setattr("sys.stdin", io.StringIO("river\n\nstone\n/new\nriver\n"))
    first, second, third = launch("chat", "model", "--max-tokens", 8)[1].splitlines()
    turns = zip(["user", "assistant", "user"], ["river", first, "stone"], strict=True)
    chat = [{"role": role, "content": content} for role, content in turns]
    ids, tokenizer = greedy(load(folder), folder, chat, 8)
    assert (second, third) == (tokenizer.decode(ids), first)


@pytest.mark.parametrize("model_type", ["gpt2", "bloom", "mamba"])
def test_chat_gives_a_model_without_a_template_the_alpaca_prompt(tmp_path, launch, model_type):
    (tiny_model(tmp_path / "model", model_type) / "chat_template.jinja").unlink()
    options = ("--max-tokens", 3, "--temperature", 0.7)
    status, _, error = launch("chat", "model", "--prompt", "river", *options)
    assert status == 0
    assert "Alpaca prompt" in error


def test_a_prompt_longer_than_the_context_is_refused(tmp_path, launch):
    tiny_model(tmp_path / "model")
    status, _, error = launch("chat", "model", "--prompt", "x" * 600)
    assert status == 2
    assert "context is 512" in error
