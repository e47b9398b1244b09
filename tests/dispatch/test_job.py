import shlex
from pathlib import Path

import pytest

from launcher.dispatch import job
from launcher.errors import LaunchError
from launcher.recipe import Recipe
from launcher.run.folder import RunFolder


def recipe_with(nodes=1, **slurm):
    return Recipe(model="m", output="o", data={"path": "d"}, run={"nodes": nodes, "slurm": slurm})


def script(checkpoint_bytes=0, path="/runs/a", **slurm):
    return job.job_script(recipe_with(**slurm), RunFolder(Path(path)), checkpoint_bytes)


@pytest.mark.parametrize(
    ("text", "seconds"),
    {
        "90": 5400,
        "90:30": 5430,
        "12:00:00": 43200,
        "1-2": 93600,
        "1-2:3": 93780,
        "1-0:0:4": 86404,
        "0": None,
    }.items(),
)
def test_each_of_sbatchs_time_formats(text, seconds):
    assert job.time_limit({"time": text}) == seconds


def test_the_warning_suits_the_checkpoint_and_leaves_time_to_train():
    assert "--signal=B:USR1@120\n" in script(time="4:00:00")
    assert "--signal=B:USR1@1060\n" in script(94e9, time="4:00:00")
    assert "--signal=B:USR1@600\n" in script(94e9, time="20")


@pytest.mark.parametrize(
    ("options", "count"),
    [
        ({}, 0),
        ({"gpus_per_node": "a100:4"}, 4),
        ({"gres": "tmpfs:10G,gpu:h100:2"}, 2),
        ({"gres": "gpu"}, 1),
        ({"gpus": 8, "nodes": 2}, 4),
        ({"gpus-per-task": 2}, 2),
    ],
)
def test_gpus_are_counted_however_they_are_asked_for(options, count):
    assert job.gpus_per_node(recipe_with(**options)) == count


def test_a_large_model_is_not_sent_to_cpus_unasked():
    with pytest.raises(LaunchError, match="gpus_per_node"):
        job.refuse_without_gpus(recipe_with(), 7e9)
    job.refuse_without_gpus(recipe_with(), 135e6)
    job.refuse_without_gpus(recipe_with(gres="gpu:1"), 7e9)
    job.refuse_without_gpus(recipe_with(gpus_per_node=0), 7e9)
    assert "gpus" not in script(gpus_per_node=0)


@pytest.mark.parametrize("options", [{"time": "4h"}, {"ntasks_per_node": 8}, {"array": "1-4"}])
def test_an_option_that_cannot_work_is_refused(options):
    with pytest.raises(LaunchError, match=r"run\.slurm\."):
        script(**options)


def test_a_path_stays_one_word_of_the_command():
    path = "/runs/a b; $(x) 'c' {d}"
    words = shlex.split(script(path=path).splitlines()[-1])
    assert words[-2:] == [f"{path}/recipe.yaml", f"output={path}"]
    with pytest.raises(LaunchError, match="line breaks"):
        script(path="/runs/a\necho b")
