"""What may differ when a run is launched again. These prepare in this process and train nothing."""

import shutil
from pathlib import Path

import pytest

from launcher.errors import LaunchError
from launcher.pipeline.prepare import prepare
from launcher.pipeline.request import Request
from launcher.recipe import load_recipe
from launcher.run.lock import owning
from tests.tiny import TEMPLATE, tiny_data, tiny_model


def relaunch(*overrides, overwrite=False, check_fit=lambda folder: None):
    request = Request(load_recipe(Path("recipe.yaml"), overrides), (), overwrite)
    with owning(request.run):
        return prepare(request, check_fit)


def contents(folder="run"):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


@pytest.fixture(autouse=True)
def inside(project, monkeypatch):
    monkeypatch.chdir(project)


def progressed(*overrides):
    relaunch(*overrides)
    Path("run/checkpoints/step-2").mkdir()
    Path("run/checkpoints/step-2/weights").write_text("precious")


@pytest.mark.parametrize(
    ("override", "shown"),
    [
        ("train.learning_rate=0.5", "train.learning_rate: 0.001 -> 0.5"),
        ("train.max_steps=61", "train.max_steps: 60 -> 61"),
        ("train.precision=bf16", "train.precision: fp32 -> bf16"),
        ("method=lora", "method: full -> lora"),
        ("data.eval=0.1", "data.eval: 0.0 -> 0.1"),
        ("model=org/other", "model -> org/other"),
        ("data.path=typo.jsonl", "data.jsonl -> typo.jsonl"),
        ("tokenizer.chat_template=chatml", "auto -> chatml"),
    ],
)
def test_a_changed_recipe_is_refused_with_the_difference(override, shown):
    progressed()
    before = contents()
    with pytest.raises(LaunchError) as caught:
        relaunch(override)
    assert shown in str(caught.value)
    assert contents() == before


@pytest.mark.parametrize(
    ("key", "edit"),
    [
        ("data", lambda: tiny_data(Path("data.jsonl"), rows=30, seed=1)),
        ("data", lambda: [tiny_data(Path("other.jsonl")), "data.path=other.jsonl"]),
        (
            "model",
            lambda: shutil.rmtree("model") or tiny_model(Path("model"), initializer_range=1.0),
        ),
        ("tokenizer.chat_template", lambda: Path("t.jinja").write_text(f"{TEMPLATE} ")),
    ],
)
def test_a_changed_source_is_refused(key, edit):
    Path("t.jinja").write_text(TEMPLATE)
    progressed("tokenizer.chat_template=t.jinja")
    result = edit()
    with pytest.raises(LaunchError, match=f"\n  {key}: "):
        relaunch(
            "tokenizer.chat_template=t.jinja", *(result[1:] if isinstance(result, list) else [])
        )


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ("[rows/a.jsonl, rows/b.jsonl]", "[rows/b.jsonl, rows/a.jsonl]"),
        ("rows", "rows/a.jsonl"),
        ("rows/*.jsonl", "rows/a*.jsonl"),
    ],
)
def test_the_same_files_in_another_order_or_fewer_of_them_are_refused(before, after):
    Path("rows").mkdir()
    tiny_data(Path("rows/a.jsonl"))
    tiny_data(Path("rows/b.jsonl"), seed=1)
    progressed(f"data.path={before}")
    assert relaunch(f"data.path={before}")
    with pytest.raises(LaunchError, match=r"data\.path: "):
        relaunch(f"data.path={after}")


def test_what_does_not_alter_training_may_change():
    progressed()
    shutil.copy("data.jsonl", "renamed.jsonl")
    shutil.copytree("model", "copied")
    harmless = [
        "run.zero=3",
        "run.processes=2",
        "checkpoint.keep=5",
        "lora.rank=2",
        "train.epochs=9",
    ]
    assert relaunch(*harmless, "train.gradient_accumulation=2", "train.precision=auto")
    assert relaunch("data.path=renamed.jsonl", "model=./copied/")
    assert Path("run/checkpoints/step-2/weights").exists()


def test_the_saved_recipe_resumes_from_any_directory(project, tmp_path, monkeypatch):
    progressed()
    monkeypatch.chdir(tmp_path)
    shutil.copy(project / "run/recipe.yaml", "recipe.yaml")
    shutil.rmtree(project / "model")
    assert relaunch()
    assert not Path("run").exists()


def test_before_any_checkpoint_a_corrected_recipe_is_taken():
    relaunch("data.limit=5", "train.learning_rate=9")
    short = contents("run/data")
    relaunch("train.learning_rate=9")
    assert contents("run/data") != short
    shutil.rmtree("model")  # the run's base is now the only copy
    relaunch()
    assert load_recipe(Path("run/recipe.yaml")).learning_rate == 1e-3
    with pytest.raises(LaunchError):
        relaunch("data.limit=5")
    assert Path("run/base/config.json").exists()


def test_overwrite_discards_a_run_only_for_one_that_can_start():
    def does_not_fit(_):
        raise LaunchError("does not fit")

    progressed()
    Path("run/notes.txt").write_text("mine")
    before = contents()
    for overrides in (["data.path=typo.jsonl"], ["model=run/base"]):
        with pytest.raises(LaunchError):
            relaunch(*overrides, overwrite=True)
    with pytest.raises(LaunchError):
        relaunch(overwrite=True, check_fit=does_not_fit)
    assert contents() == before
    assert relaunch("method=lora", overwrite=True)
    assert not list(Path("run/checkpoints").iterdir())
    assert Path("run/notes.txt").read_text() == "mine"


@pytest.mark.parametrize("name", ["recipe.yaml", "data"])
def test_checkpoints_outlive_the_loss_of_another_part(name):
    progressed()
    Path("run", name).rename("elsewhere")
    with pytest.raises(LaunchError, match="is missing"):
        relaunch()
    assert Path("run/checkpoints/step-2/weights").exists()
