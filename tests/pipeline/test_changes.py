"""What may differ when a run is launched again. These prepare in this process and train nothing."""

import fcntl
import json
import shutil
from pathlib import Path
from unittest.mock import Mock

import pytest

from launcher.errors import LaunchError
from launcher.pipeline.dry_run import dry_run
from launcher.pipeline.request import Request
from launcher.recipe import load_recipe
from launcher.run.checkpoints import seal
from launcher.run.folder import RunFolder
from launcher.run.results import saving
from tests.pipeline.in_process import contents, relaunch
from tests.tiny import TEMPLATE, tiny_data, tiny_model

RUN = RunFolder(Path("run"))
PRECIOUS = Path("run/checkpoints/step-2/weights")


@pytest.fixture(autouse=True)
def inside(project, monkeypatch):
    monkeypatch.chdir(project)


def progressed(*overrides, overwrite=False):
    relaunch(*overrides, overwrite=overwrite)
    Path("draft").mkdir()
    Path("draft/weights").write_text("precious")
    seal(RUN, Path("draft"), step=2, keep=2)


def finished(*overrides):
    progressed(*overrides)
    with saving(RUN, RUN.final, step=2) as draft:
        (draft / "weights").write_text("result")


def two_files():
    Path("rows").mkdir()
    tiny_data(Path("rows/a.jsonl"))
    tiny_data(Path("rows/b.jsonl"), seed=1)


def trained_files():
    return [file["name"] for file in json.loads(Path("run/data/summary.json").read_text())["files"]]


@pytest.mark.parametrize(
    ("override", "shown"),
    [
        ("train.learning_rate=0.5", "train.learning_rate: 0.001 -> 0.5"),
        ("train.max_steps=59", "train.max_steps: 60 -> 59"),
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
        ("data.path", lambda: tiny_data(Path("data.jsonl"), rows=30, seed=1)),
        ("data.path", lambda: [tiny_data(Path("other.jsonl")), "data.path=other.jsonl"]),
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
    two_files()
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
    for overrides in (["data.path=typo.jsonl"], ["model=run/base", "method=lora"], ["model=run"]):
        with pytest.raises(LaunchError):
            relaunch(*overrides, overwrite=True)
    with pytest.raises(LaunchError):
        relaunch("method=lora", overwrite=True, planner=does_not_fit)
    assert contents() == before
    assert relaunch("method=lora", overwrite=True)
    assert not list(Path("run/checkpoints").iterdir())
    assert Path("run/notes.txt").read_text() == "mine"


@pytest.mark.parametrize("names", [["recipe.yaml", "inputs.json"], ["base"]])
def test_checkpoints_outlive_the_loss_of_another_part(names):
    progressed()
    for name in names:
        Path("run", name).rename(f"elsewhere-{name}")
    with pytest.raises(LaunchError, match="is missing"):
        relaunch()
    assert PRECIOUS.exists()


@pytest.mark.parametrize("name", ["recipe.yaml", "inputs.json", "run.json"])
def test_any_one_of_the_small_files_may_be_lost(name):
    progressed()
    Path("run", name).unlink()
    assert relaunch()
    assert PRECIOUS.exists()
    assert Path("run", name).exists()


def test_overwrite_resumes_an_unfinished_run_of_the_same_recipe():
    progressed(overwrite=True)
    assert relaunch("run.zero=1", overwrite=True)
    assert PRECIOUS.exists()


@pytest.mark.parametrize(
    "change", ["train.max_steps=61", "train.optimizer=adamw_8bit", "rows", "finished", "base"]
)
def test_overwrite_starts_again_where_resuming_would_end_elsewhere(change):
    finished() if change == "finished" else progressed()
    if change == "rows":
        tiny_data(Path("data.jsonl"), seed=3)
    if change == "base":
        Path("run/base/model.safetensors").write_text("damaged")
    assert relaunch(*[change] * ("=" in change), overwrite=True)
    assert not PRECIOUS.exists()
    assert not RUN.final.exists()


@pytest.mark.parametrize("move", [shutil.copytree, shutil.move])
def test_a_runs_own_recipe_means_the_folder_that_it_lies_in(move):
    progressed()
    before = contents()
    move("run", "other")
    assert relaunch("train.max_steps=2", recipe="other/recipe.yaml", overwrite=True)
    assert contents() == (before if move is shutil.copytree else {})
    assert load_recipe(Path("other/recipe.yaml")).train.max_steps == 2


def test_an_output_that_the_user_names_is_taken_also_with_a_runs_own_recipe():
    progressed()
    assert Request.load(RUN.recipe, ["output=new"]).run.path == Path("new").resolve()
    RUN.recipe.write_text(RUN.recipe.read_text().replace("/run\n", "/edited\n"))
    assert Request.load(RUN.recipe).run.path == Path("edited").resolve()


def test_an_edit_to_a_runs_own_recipe_is_a_change():
    progressed()
    RUN.recipe.write_text(RUN.recipe.read_text().replace("seed: 42", "seed: 43"))
    with pytest.raises(LaunchError, match=r"train\.seed: 42 -> 43"):
        relaunch(recipe=RUN.recipe)


def test_overwrite_deletes_only_what_launch_wrote():
    finished()
    names = ["checkpoints/best/model.safetensors", "final/notes.md", "final/merged/config.json"]
    names += ["data/labels.csv", "data/mine.bin", "base/LICENSE.mine", "best/model.safetensors"]
    theirs = [Path("run", name) for name in [*names, "tensorboard/notes.txt"]]
    for path in theirs:
        path.parent.mkdir(exist_ok=True)
        path.write_text(str(path))
    tiny_data(Path("run/data/more.jsonl"))
    assert relaunch("data.path=run/data/more.jsonl", overwrite=True)
    assert [path.read_text() for path in theirs] == list(map(str, theirs))
    assert not PRECIOUS.exists()
    assert not (RUN.final / "weights").exists()
    assert not Request.load(RUN.recipe).looks_finished


SOURCES_OF_TWO_FILES = ["rows", "rows/*.jsonl", "[rows/a.jsonl, {path: rows/b.jsonl, weight: 2}]"]


@pytest.mark.parametrize("source", SOURCES_OF_TWO_FILES[:2])
def test_before_a_checkpoint_a_removed_file_is_no_longer_trained_on(source):
    two_files()
    relaunch(f"data.path={source}")
    Path("rows/b.jsonl").unlink()
    relaunch(f"data.path={source}")
    assert trained_files() == ["rows/a.jsonl"]


@pytest.mark.parametrize("source", SOURCES_OF_TWO_FILES)
def test_after_a_checkpoint_a_removed_file_is_refused_unless_all_are_gone(source):
    two_files()
    progressed(f"data.path={source}")
    shutil.copytree("rows", "copy", ignore=shutil.ignore_patterns("b.*"))
    with pytest.raises(LaunchError, match=r"data\.path: "):
        relaunch(f"data.path={source.replace('rows', 'copy')}")
    Path("rows/b.jsonl").unlink()
    with pytest.raises(LaunchError, match=r"data\.path: b\.jsonl is missing"):
        relaunch(f"data.path={source}")
    shutil.rmtree("rows")
    assert relaunch(f"data.path={source}")
    assert trained_files() == ["rows/a.jsonl", "rows/b.jsonl"]


def test_an_empty_folder_elsewhere_is_not_the_same_source():
    progressed()
    Path("empty").mkdir()
    for key in ("data.path", "model"):
        with pytest.raises(LaunchError, match=f"{key}: .* is missing"):
            relaunch(f"{key}=empty")


def test_the_advice_for_rewritten_sources_resumes_with_what_the_run_read():
    progressed()
    before = contents("run/data") | contents("run/base")
    tiny_data(Path("data.jsonl"), seed=5)
    Path("model/generation_config.json").write_text("{}")
    with pytest.raises(LaunchError) as caught:
        relaunch()
    assert relaunch(*str(caught.value).split("`")[-2].split())
    assert contents("run/data") | contents("run/base") == before
    assert load_recipe(RUN.recipe).data.path == str(Path("data.jsonl").absolute())


def flip_a_bit():
    path = Path("run/data/ids.bin")
    path.write_bytes(bytes([path.read_bytes()[0] ^ 1]) + path.read_bytes()[1:])


@pytest.mark.parametrize(
    "damage", [lambda: shutil.rmtree("run/data"), Path("run/data/train.bin").unlink, flip_a_bit]
)
def test_damaged_data_is_made_again_if_its_source_is_unchanged(damage):
    settings = ["tokenizer.add_tokens=[<new>]", "tokenizer.chat_template=alpaca", "data.eval=0.2"]
    progressed(*settings)
    before = {path: content for path, content in contents().items() if path.suffix == ".bin"}
    damage()
    shutil.rmtree("model")
    Path("data.jsonl").rename("away.jsonl")
    with pytest.raises(LaunchError, match="cannot be made again"):
        relaunch(*settings)
    Path("away.jsonl").rename("data.jsonl")
    assert relaunch(*settings)
    assert {path: contents()[path] for path in before if "origin" not in path.name}.items() <= (
        before.items()
    )
    assert PRECIOUS.exists()


@pytest.mark.parametrize("source", ["rows", "rows/**/*.json*"])
def test_a_run_inside_its_data_folder_is_not_data(source):
    two_files()
    settings = [f"data.path={source}", "output=rows/run"]
    relaunch(*settings)
    before = contents("rows/run/data")
    Path("rows/run/metrics.jsonl").write_text('{"step": 1}\n')
    relaunch(*settings)
    assert contents("rows/run/data") == before
    assert len(json.loads(before[Path("rows/run/data/summary.json")])["files"]) == 2


def test_the_disk_check_counts_the_precision_that_is_planned(monkeypatch):
    plan = dry_run(Request.load(Path("recipe.yaml"))).plan  # fp32
    usage = shutil.disk_usage(".")._replace(free=3 * plan.checkpoint_bytes - 1)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    with pytest.raises(LaunchError, match="MB free"):
        relaunch(planner=lambda _: plan)
    usage = usage._replace(free=usage.free + 1)
    assert relaunch(planner=lambda _: plan)


def test_overwrite_keeps_the_old_run_if_the_new_one_could_not_save(monkeypatch):
    finished()
    before = contents("run/final")
    usage = shutil.disk_usage(".")._replace(free=0)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    with pytest.raises(LaunchError, match="MB free"):
        relaunch("method=full", overwrite=True)
    assert before and contents("run/final") == before


@pytest.mark.parametrize("linked", [False, True])
def test_the_users_weights_are_shared_with_the_run_only_on_request(linked, monkeypatch):
    monkeypatch.setattr(fcntl, "ioctl", Mock(side_effect=OSError))  # no reflinks
    relaunch(f"run.link_weights={linked}")
    original = Path("model/model.safetensors").read_bytes()
    Path("model/model.safetensors").write_bytes(b"rewritten in place")
    assert (Path("run/base/model.safetensors").read_bytes() == original) != linked


def test_overwrite_starts_again_on_the_runs_own_copy_of_sources_that_are_gone():
    finished()
    before = contents("run/base") | contents("run/data")
    shutil.rmtree("model")
    Path("data.jsonl").unlink()
    with pytest.raises(LaunchError):
        relaunch("data.limit=5", overwrite=True)
    assert PRECIOUS.exists()
    assert relaunch("train.learning_rate=1e-5", overwrite=True)
    assert not PRECIOUS.exists()
    assert not RUN.has_final
    assert contents("run/base") | contents("run/data") == before
    assert load_recipe(RUN.recipe).learning_rate == 1e-5
