"""Run folders of format 1 still resume, train on and export.

`released_runs.tar.xz` is a project in which commit 66ad59e ran its `recipe.yaml` with `method=lora`
and `method=full`. Each run was stopped, copied to METHOD-stopped, and finished as METHOD-finished.
The model, tokenizer and rows are those of `tests/tiny.py`, model-written, with random weights.
"""

import shutil
import tarfile
from pathlib import Path

import numpy as np
import pytest

from launcher.errors import LaunchError
from launcher.export.formats import export_model
from launcher.pipeline.status import status_of
from tests.pipeline.driver import metrics, saved_steps
from tests.pipeline.in_process import contents, launch_here, logits, relaunch
from tests.tiny import tiny_data

each_method = pytest.mark.parametrize("method", ["lora", "full"])


@pytest.fixture(autouse=True)
def released(tmp_path, monkeypatch):
    with tarfile.open(Path(__file__).with_name("released_runs.tar.xz")) as archive:
        archive.extractall(tmp_path, filter="data")
    monkeypatch.chdir(tmp_path)


def logits_of(result, method):
    return logits(result, base="model" if method == "lora" else None)


@each_method
def test_a_stopped_run_ends_where_that_version_ended_it(method):
    run, reference = Path(f"{method}-stopped"), Path(f"{method}-finished")
    earlier = metrics(run)
    assert status_of(run).state == "stopped"
    assert launch_here(f"method={method}", f"output={run}") == 0
    assert metrics(run)[: len(earlier)] == earlier  # resumed, not started again
    losses = [[row["loss"] for row in metrics(each)] for each in (run, reference)]
    np.testing.assert_allclose(*losses, atol=1e-4)
    export_model(str(run), "merged", Path("merged"))
    np.testing.assert_allclose(logits("merged"), logits_of(reference / "final", method), atol=1e-3)


@each_method
def test_a_finished_run_exports_and_trains_on(method):
    run = Path(f"{method}-finished")
    earlier = metrics(run)
    assert not relaunch(recipe=run / "recipe.yaml")
    export_model(str(run), "merged", Path("merged"))
    np.testing.assert_allclose(logits("merged"), logits_of(run / "final", method), atol=1e-5)
    (run / "final/notes.md").write_text("mine")
    assert launch_here("train.max_steps=43", recipe=run / "recipe.yaml") == 0
    assert metrics(run)[:40] == earlier
    assert (status_of(run).state, status_of(run).step) == ("finished", 43)
    assert (run / "final/notes.md").read_text() == "mine"
    assert not list(run.glob("kept-*"))


@each_method
def test_a_checkpoint_exports(method):
    checkpoint = next(Path(f"{method}-stopped/checkpoints").iterdir())
    export_model(str(checkpoint), "merged", Path("merged"))
    np.testing.assert_allclose(logits("merged"), logits_of(checkpoint, method), atol=1e-5)


@pytest.mark.parametrize("name", ["data.jsonl", "template.jinja", "model/config.json"])
def test_a_changed_source_is_still_refused(name):
    Path(name).write_text(Path(name).read_text() + "\n")
    with pytest.raises(LaunchError, match="has changed"):
        relaunch("output=lora-stopped")


def test_deleted_data_is_made_again_only_from_the_same_rows():
    shutil.rmtree("lora-stopped/data")
    tiny_data(Path("other.jsonl"), rows=12, seed=1)
    with pytest.raises(LaunchError, match="other tokens"):
        relaunch("output=lora-stopped", "data.path=other.jsonl")
    assert relaunch("output=lora-stopped")
    ids = [Path(run, "data/ids.bin").read_bytes() for run in ("lora-stopped", "lora-finished")]
    assert ids[0] == ids[1]


@each_method
def test_overwrite_tells_its_files_from_the_users(method):
    run = Path(f"{method}-finished")
    theirs = {run / "final/scores.json": b"{}", run / "data/labels.csv": b"a,b"}
    for path, content in theirs.items():
        path.write_bytes(content)
    assert relaunch(f"method={method}", f"output={run}", overwrite=True)
    assert theirs.items() <= contents(run).items()
    assert list(contents(run / "final")) == [run / "final/scores.json"]
    assert not saved_steps(run)
    assert not list(run.rglob("kept-*"))
