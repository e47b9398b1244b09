"""Starting real launches, watching them and reading their results with stock tools."""

import json
import os
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil
from safetensors.numpy import load_file

LAUNCH = [str(Path(sys.executable).with_name("launch"))]
PATIENCE = 300  # seconds; only a hang reaches it


def wait_until(condition, pause=0.005):
    deadline = time.monotonic() + PATIENCE
    while not (result := condition()):
        assert time.monotonic() < deadline, "timed out"
        time.sleep(pause)
    return result


def metrics(run):
    with suppress(FileNotFoundError):
        return [json.loads(line) for line in (run / "metrics.jsonl").read_text().split("\n")[:-1]]
    return []


def weights(run):
    files = sorted((run / "final").glob("*.safetensors"))
    assert files
    return {name: tensor for path in files for name, tensor in load_file(path).items()}


def saved_steps(run):
    return sorted(int(path.name.removeprefix("step-")) for path in run.glob("checkpoints/step-*"))


def alive(process):
    with suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


class Launch:
    """A command in a process group of its own, with the environment's bin off PATH."""

    def __init__(self, folder, *arguments, command=LAUNCH, **environment):
        self.log = tempfile.TemporaryFile()  # noqa: SIM115
        self.process = psutil.Popen(
            [*command, *map(str, arguments)],
            cwd=folder,
            env=os.environ | {"PATH": os.defpath, "HF_HUB_OFFLINE": "1"} | environment,
            stdin=subprocess.DEVNULL,
            stdout=self.log,
            stderr=self.log,
            start_new_session=True,
        )

    def __enter__(self):
        return self

    def __exit__(self, *_):
        if self.process.poll() is None:
            for process in self.family():
                with suppress(psutil.NoSuchProcess):
                    process.kill()
            self.process.wait()

    @property
    def output(self):
        return os.pread(self.log.fileno(), 2**24, 0).decode()

    def family(self):
        return [self.process, *self.process.children(recursive=True)]

    def workers(self):
        found = [process for process in self.family() if "LOCAL_RANK" in process.environ()]
        return sorted(found, key=lambda process: process.environ()["RANK"])

    def until(self, condition, pause=0.005):
        wait_until(lambda: condition() or self.process.poll() is not None, pause)
        assert self.process.poll() is None, self.output
        return self

    def until_step(self, run, step):
        return self.until(lambda: len(metrics(run)) >= step)

    def ends_with(self, status):
        """Returns all that it printed."""
        with self:
            wait_until(lambda: self.process.poll() is not None, 0.02)
            assert self.process.returncode == status, f"{self.process.returncode}\n{self.output}"
        return self.output
