import shutil
import signal

import numpy as np
import pytest

from launcher.errors import RESUMABLE
from launcher.pipeline.status import status_of
from tests.pipeline.driver import Launch, alive, metrics, weights
from tests.tiny import tiny_data, tiny_model

STEPS = 60
SECOND_RANKS_BALLAST = 2**31  # bytes
RECIPE = f"""
model: model
output: run
method: full
data: {{path: data.jsonl}}
train: {{global_batch_size: 4, max_steps: {STEPS}, learning_rate: 1e-3, precision: fp32}}
checkpoint: {{every: 2}}
"""


@pytest.fixture(scope="session")
def sources(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sources")
    tiny_model(folder / "model")
    tiny_data(folder / "data.jsonl", rows=30)
    (folder / "recipe.yaml").write_text(RECIPE)
    return folder


@pytest.fixture
def project(sources, tmp_path):
    """A model, its data and recipe.yaml, whose output is `run`."""
    return shutil.copytree(sources, tmp_path / "project")


@pytest.fixture(scope="session")
def unbroken(sources, tmp_path_factory):
    folder = shutil.copytree(sources, tmp_path_factory.mktemp("unbroken") / "project")
    for library in ("torch", "tokenizers", "launcher"):
        (folder / f"{library}.py").write_text("raise SystemExit('shadowed')")
    Launch(folder, "recipe.yaml").ends_with(0)
    return folder / "run"


@pytest.fixture(scope="session")
def assert_as_unbroken(unbroken):
    def check(run):
        rows, expected = metrics(run), weights(unbroken)
        assert [row["step"] for row in rows] == list(range(1, STEPS + 1))
        for key in ("loss", "learning_rate", "target_tokens"):
            wanted = [row[key] for row in metrics(unbroken)]
            assert [row[key] for row in rows] == pytest.approx(wanted, abs=1e-4)
        found = weights(run)
        assert found.keys() == expected.keys()
        for name in expected:
            np.testing.assert_allclose(found[name], expected[name], atol=1e-4, rtol=0)

    return check


def assert_stops(launch, run, send):
    """`send` signals the launch, which must then save and leave nothing running."""
    family = launch.family()
    send(launch)
    output = launch.ends_with(RESUMABLE)
    assert output.splitlines()[-1].startswith(f"Stopped with step {len(metrics(run))} saved")
    assert "Traceback" not in output
    assert not any(map(alive, family))
    assert not (run / "final").exists()
    assert status_of(run).state == "stopped"


@pytest.fixture(scope="session")
def stopped_on_two_ranks(sources, tmp_path_factory):
    folder = shutil.copytree(sources, tmp_path_factory.mktemp("stopped") / "project")
    site = folder.parent
    ballast = f"import os\nif os.environ.get('RANK') == '1': b'x' * {SECOND_RANKS_BALLAST}"
    (site / "sitecustomize.py").write_text(ballast)
    with Launch(folder, "recipe.yaml", "run.processes=2", PYTHONPATH=str(site)) as launch:
        launch.until_step(folder / "run", 5)
        assert_stops(launch, folder / "run", lambda it: it.process.send_signal(signal.SIGUSR1))
    return folder


@pytest.fixture
def stopped(stopped_on_two_ranks, tmp_path):
    """A copy of a project whose run was stopped. Its first place still exists."""
    return shutil.copytree(stopped_on_two_ranks, tmp_path / "moved")
