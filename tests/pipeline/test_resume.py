import json
import os
import resource
import shutil
import signal
from contextlib import chdir

import pytest

from benchmarks.soak import launch_to_the_end, soak
from launcher.errors import BAD_INPUT, LaunchError
from launcher.pipeline.status import status_of
from tests.pipeline.conftest import SECOND_RANKS_BALLAST, STEPS, assert_stops
from tests.pipeline.driver import LAUNCH, Launch, alive, metrics, saved_steps, wait_until
from tests.pipeline.in_process import launch_here

NO_TIMED_SAVES = "checkpoint.every=1000"


def test_a_run_leaves_the_working_directory_alone(unbroken):
    names = {path.name for path in unbroken.parent.iterdir() if path.suffix != ".py"}
    assert names == {"model", "data.jsonl", "recipe.yaml", "run"}
    assert saved_steps(unbroken) == [STEPS - 2, STEPS]
    assert (unbroken / "report.html").exists()


def test_a_finished_run_says_so(unbroken):
    before = {path: path.stat().st_mtime_ns for path in unbroken.rglob("*")}
    assert "already finished" in Launch(unbroken.parent, "recipe.yaml").ends_with(0)
    assert {path: path.stat().st_mtime_ns for path in unbroken.rglob("*")} == before
    status = json.loads(Launch(unbroken.parent, "status", "run", "--json").ends_with(0))
    assert (status["state"], status["step"]) == ("finished", STEPS)
    assert status["loss"] == metrics(unbroken)[-1]["loss"]


def test_peak_memory_is_that_of_the_fullest_rank(stopped):
    assert json.loads((stopped / "run/plan.json").read_text())["ranks"] == 2
    assert metrics(stopped / "run")[0]["peak_memory"] > SECOND_RANKS_BALLAST


def test_two_ranks_resume_on_one_moved_damaged_and_without_sources(
    stopped, assert_as_unbroken, monkeypatch, capsys
):
    run = stopped / "run"
    earlier, newest = saved_steps(run)
    assert newest == len(metrics(run))
    shutil.rmtree(stopped / "model")
    (stopped / "data.jsonl").unlink()
    os.truncate(next(run.glob(f"checkpoints/step-{newest}/state/optimizer*")), 100)
    monkeypatch.chdir(stopped)
    assert launch_here() == 0
    output = capsys.readouterr().err
    assert f"step-{newest} is damaged" in output
    assert f"after step {earlier} " in output
    assert_as_unbroken(run)


def test_a_signal_to_all_processes_saves_and_one_rank_resumes_on_two(project, assert_as_unbroken):
    run = project / "run"
    senders = [
        lambda launch: os.killpg(launch.process.pid, signal.SIGINT),  # Ctrl-C
        lambda launch: [process.terminate() for process in launch.family()],  # as systemd does
    ]
    for send in senders:
        step = len(metrics(run)) + 1
        with Launch(project, "recipe.yaml", NO_TIMED_SAVES) as launch:
            assert_stops(launch.until_step(run, step), run, send)
    Launch(project, "recipe.yaml", "run.processes=2", "run.launcher=accelerate").ends_with(0)
    assert json.loads((run / "plan.json").read_text())["ranks"] == 2
    assert_as_unbroken(run)


def test_ctrl_c_saves_although_it_ends_the_reader_of_the_output(project):
    run, piped = project / "run", ["bash", "-c", '"$@" 2>&1 | cat', "bash", *LAUNCH]
    endless = [NO_TIMED_SAVES, "train.max_steps=999"]
    with Launch(project, "recipe.yaml", *endless, command=piped) as launch:
        family = launch.until_step(run, 2).family()
        os.killpg(launch.process.pid, signal.SIGINT)
        wait_until(lambda: not any(map(alive, family)))
    assert saved_steps(run) == [len(metrics(run))]
    assert status_of(run).state == "stopped"


def test_a_running_launch_is_alone_local_and_ended_by_a_dead_rank(project):
    run = project / "run"
    with Launch(project, "recipe.yaml", "run.processes=2", "train.max_steps=100000") as launch:
        family = launch.until_step(run, 3).family()
        second = Launch(project, "recipe.yaml", "--overwrite").ends_with(BAD_INPUT)
        assert f"already running there (process {launch.process.pid}" in second
        assert status_of(run).state == "running"
        assert status_of(run).seconds_left > 0
        sockets = [each for process in family for each in process.net_connections()]
        assert {each.laddr.ip for each in sockets if each.status == "LISTEN"} == {"127.0.0.1"}
        survivor, victim = launch.workers()
        torchrun = victim.parent()
        torchrun.suspend()  # so that it finds both ranks dead, and blames the first
        survivor.suspend()  # as a rank hangs in NCCL
        victim.kill()
        wait_until(lambda: not alive(survivor) and survivor.num_threads() == 1)  # ready to reap
        torchrun.resume()
        output = launch.ends_with(1)
    assert "rank 1 was killed by SIGKILL" in output.splitlines()[-1]
    assert "ChildFailedError" not in output
    assert not any(map(alive, family))
    assert status_of(run).state == "failed"


def test_a_full_disk_leaves_the_earlier_checkpoints_whole(stopped):
    from launcher.run.checkpoints import damage_in

    run = stopped / "run"
    step = len(metrics(run)) + 1
    with Launch(stopped, "recipe.yaml") as launch:
        worker = launch.until_step(run, step).workers()[0]
        worker.rlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))  # needs no mount, and so no root
        last = launch.ends_with(BAD_INPUT).splitlines()[-1]
    steps = saved_steps(run)
    assert "the disk is full" in last
    assert f"step {steps[-1]} is whole" in last
    assert len(steps) == len(list((run / "checkpoints").iterdir())) == 2
    assert not any(damage_in(run / f"checkpoints/step-{step}", step) for step in steps)


def test_a_crash_in_a_worker_is_the_last_thing_printed(project):
    (project / "broken").mkdir()
    (project / "broken" / "deepspeed.py").write_text("raise RuntimeError('a broken install')")
    output = Launch(project, "recipe.yaml", PYTHONPATH="broken").ends_with(1)
    assert output.splitlines()[-1] == "RuntimeError: a broken install"
    assert "ChildFailedError" not in output


@pytest.mark.parametrize(
    ("path", "start"), [("none.jsonl", "error: data.path"), ("cut.jsonl", "error: cut.jsonl:1")]
)
def test_a_failed_preparation_prints_only_its_error_and_leaves_nothing(project, path, start):
    """A missing file fails at once, and a bad row only when the workers are importing."""
    (project / "cut.jsonl").write_text('{"text": \n')
    output = Launch(project, "recipe.yaml", f"data.path={path}", "output=a/b").ends_with(2)
    assert output.startswith(start)
    assert len(output.splitlines()) == 1
    assert not (project / "a").exists()


@pytest.mark.parametrize("key", ["data.path", "data.eval"])
def test_a_mistyped_file_is_named_before_the_model_is_read(project, monkeypatch, key):
    monkeypatch.chdir(project)
    (project / "model/config.json").write_text("{")
    with pytest.raises(LaunchError, match=f"{key}: there is no file dta.jsonl. Did you mean data"):
        launch_here(f"{key}=dta.jsonl")


def test_a_missing_extra_is_named_before_anything_is_prepared(project):
    (project / "site").mkdir()
    (project / "site/sitecustomize.py").write_text("import sys; sys.modules['bitsandbytes'] = None")
    output = Launch(project, "recipe.yaml", "method=qlora", PYTHONPATH="site").ends_with(BAD_INPUT)
    assert output.splitlines() == [
        "error: QLoRA needs the bitsandbytes package. Run `pip install bitsandbytes`."
    ]


@pytest.mark.parametrize(
    ("method", "ranks", "kills", "train_on"), [("lora", 1, 2, True), ("full", 2, 1, False)]
)
def test_killed_outright_a_run_ends_bit_for_bit_the_same(tmp_path, method, ranks, kills, train_on):
    def in_this_process(folder, *overrides):
        with chdir(folder):
            assert launch_here(*overrides) == 0

    unbroken = in_this_process if ranks == 1 else launch_to_the_end
    landed, same = soak(tmp_path, method, ranks, kills, 0, train_on, unbroken)
    assert landed.total() == kills
    assert same
