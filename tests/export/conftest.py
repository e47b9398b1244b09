import pytest

from launcher.cli import main


@pytest.fixture
def launch(capsys, tmp_path, monkeypatch):
    """Run a command in this process, in `tmp_path`. It gives the status, stdout and stderr."""
    monkeypatch.chdir(tmp_path)

    def run(*arguments):
        capsys.readouterr()
        with pytest.raises(SystemExit) as stop:
            main([str(argument) for argument in arguments])
        return stop.value.code, *capsys.readouterr()

    return run
