import pytest

from launcher.errors import LaunchError
from launcher.run.folder import RunFolder
from launcher.run.lock import is_owned, owning


def test_a_folder_has_one_owner_at_a_time(tmp_path):
    run = RunFolder(tmp_path / "run")
    with owning(run):
        run.recipe.touch()
        assert is_owned(run)
        with pytest.raises(LaunchError, match="already running"), owning(run, patience=0):
            pass
        assert run.state.exists()
    assert not is_owned(run)
    with owning(run, patience=0):
        assert is_owned(run)


def test_a_launch_that_fails_early_leaves_no_trace(tmp_path):
    with pytest.raises(LaunchError), owning(RunFolder(tmp_path / "runs" / "new")):
        raise LaunchError
    with pytest.raises(LaunchError), owning(RunFolder(tmp_path)):
        raise LaunchError
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("name", ["thesis.tex", "run.json", "recipe.yaml"])
def test_a_folder_of_other_files_is_never_taken(tmp_path, name):
    (tmp_path / name).write_text("{}")
    with pytest.raises(LaunchError, match="not a run folder"), owning(RunFolder(tmp_path)):
        pass
    with pytest.raises(LaunchError, match="is a file"), owning(RunFolder(tmp_path / name)):
        pass
    assert [path.name for path in tmp_path.iterdir()] == [name]
