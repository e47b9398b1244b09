import errno
import json
import os
import random
import shutil

import pytest

from launcher.errors import LaunchError
from launcher.files import aside
from launcher.model.adapter import find_base, set_base
from launcher.run import checkpoints, disk
from launcher.run.checkpoints import checkpoint_path, newest_whole, saved_steps, seal
from launcher.run.folder import RunFolder


@pytest.fixture
def run(tmp_path):
    run = RunFolder(tmp_path / "run")
    run.base.mkdir(parents=True)
    run.recipe.touch()
    return run


def draft_of(run, step):
    draft = aside(checkpoint_path(run, step))
    (draft / "state").mkdir(parents=True)
    (draft / "state" / "moments").write_bytes(random.Random(step).randbytes(3000))
    config = {"base_model_name_or_path": str(run.base), "r": 8}
    (draft / "adapter_config.json").write_text(json.dumps(config))
    return draft


def save(run, *steps):
    for step in steps:
        seal(run, draft_of(run, step), step, keep=2)


def test_the_newest_are_kept_by_number(run):
    save(run, 8, 9, 10)
    draft_of(run, 11)
    assert newest_whole(run) == (10, run.checkpoints / "step-10")
    assert sorted(path.name for path in run.checkpoints.iterdir()) == ["step-10", "step-9"]


def test_nothing_is_pruned_before_its_successor_is_whole(run, monkeypatch):
    save(run, 1)

    def full(_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(os, "fsync", full)
    with (
        pytest.raises(LaunchError, match=r"disk is full.*step 1 is whole"),
        checkpoints.explain_write_errors(run),
    ):
        seal(run, draft_of(run, 2), 2, keep=1)
    assert [path.name for path in run.checkpoints.iterdir()] == ["step-1"]


@pytest.mark.parametrize("seed", range(20))
def test_any_damage_falls_back_on_the_one_before(run, capsys, seed):
    save(run, 1, 2)
    rng = random.Random(seed)
    path = rng.choice(sorted(p for p in checkpoint_path(run, 2).rglob("*") if p.is_file()))
    content = bytearray(path.read_bytes())
    if seed % 3 == 0:
        path.unlink()
    elif seed % 3 == 1:
        path.write_bytes(content[: rng.randrange(len(content) - 1)])
    else:
        content[-2] ^= 1 << rng.randrange(8)
        path.write_bytes(content)
    assert newest_whole(run)[0] == 1
    assert "step-2 is damaged" in capsys.readouterr().err
    assert (run.checkpoints / "damaged-1-step-2").is_dir()
    save(run, 2)
    assert saved_steps(run) == [1, 2]


def test_a_later_format_is_refused_and_left_alone(run):
    save(run, 1)
    (checkpoint_path(run, 1) / "manifest.json").write_text('{"format": 99}')
    with pytest.raises(LaunchError, match="Upgrade"):
        newest_whole(run)
    assert saved_steps(run) == [1]


def test_a_copied_run_uses_its_own_base_and_stays_whole(run, tmp_path):
    save(run, 1)
    copy = RunFolder(shutil.copytree(run.path, tmp_path / "copy"))
    assert find_base(checkpoint_path(copy, 1), copy.base) == copy.base
    set_base(copy.base, checkpoint_path(copy, 1))
    config = json.loads((checkpoint_path(copy, 1) / "adapter_config.json").read_text())
    assert config == {"base_model_name_or_path": str(copy.base), "r": 8}
    assert newest_whole(copy)[0] == 1


def test_an_adapter_away_from_its_run_needs_the_base_that_it_names(run, tmp_path):
    save(run, 1)
    alone = shutil.copytree(checkpoint_path(run, 1), tmp_path / "alone")
    (run.base / "config.json").touch()
    assert find_base(alone) == run.base
    shutil.rmtree(run.path)
    assert find_base(alone) == str(run.base)


def test_room_is_proved_for_the_checkpoints_kept_and_one_more(run):
    free = shutil.disk_usage(run.path).free
    checkpoints.prove_can_save(run, int(free * 0.4), keep=1)
    with pytest.raises(LaunchError, match="MB free"):
        checkpoints.prove_can_save(run, int(free * 0.4), keep=2)
    assert not list(run.checkpoints.iterdir())


def test_a_full_disk_is_recognised_in_safetensors_own_error(run):
    from safetensors import SafetensorError

    with pytest.raises(LaunchError, match="disk is full"), checkpoints.explain_write_errors(run):
        raise SafetensorError("Error while serializing: I/O error: No space left on device")
    with pytest.raises(ZeroDivisionError), checkpoints.explain_write_errors(run):
        _ = 1 / 0


def test_an_error_elsewhere_is_not_blamed_on_the_run(run, tmp_path, monkeypatch):
    cache = tmp_path / "cache"
    errors = [
        PermissionError(errno.EACCES, os.strerror(errno.EACCES), str(cache)),
        OSError(errno.EDQUOT, os.strerror(errno.EDQUOT), str(cache)),
        RuntimeError(f'Permission denied (os error 13) at path "{cache}"'),
        OSError(errno.EDQUOT, os.strerror(errno.EDQUOT)),  # as from write(), with no name
    ]

    def over_quota(folder):
        if folder == cache:
            raise errors[-1]

    monkeypatch.setenv("HF_HOME", str(cache))
    monkeypatch.setattr(disk, "try_writing", over_quota)
    for error in errors:
        with pytest.raises(LaunchError) as caught, checkpoints.explain_write_errors(run):
            raise error
        assert str(caught.value).startswith(f"{cache}: ")
    with pytest.raises(PermissionError), checkpoints.explain_write_errors(run):
        raise PermissionError(errno.EPERM, os.strerror(errno.EPERM))  # such as from setaffinity


def test_pruning_keeps_the_users_files(run):
    save(run, 1, 2)
    (checkpoint_path(run, 1) / "notes.md").write_text("mine")
    save(run, 3)
    assert saved_steps(run) == [2, 3]
    assert os.listdir(run.checkpoints / "kept-1-step-1") == ["notes.md"]  # noqa: PTH208
