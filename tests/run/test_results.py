import ctypes
import os
import sys
from itertools import count
from types import SimpleNamespace

import pytest

from launcher.files import names_in
from launcher.run.checkpoints import clear_drafts
from launcher.run.folder import RunFolder
from launcher.run.ownership import read_manifest
from launcher.run.results import saving

KILLED = 9
WRITING = (os.mkdir, os.link, os.fsync, os.replace, os.unlink, os.rmdir)


def save_best(run, step):
    with saving(run, run.best, step) as draft:
        for name in ("weights", f"shard-{step}"):
            (draft / name).write_text(str(step))


def dies_at(call_number, work):
    """Run `work` in a child that ends abruptly before that system call. False if it got through."""
    if (child := os.fork()) == 0:
        calls = count()

        def profile(frame, event, function):
            if event == "c_call" and function in WRITING and next(calls) == call_number:
                os._exit(KILLED)

        try:
            sys.setprofile(profile)
            work()
        finally:
            os._exit(0)
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == KILLED


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("can_exchange", [True, False], ids=["local disk", "NFS"])
def test_a_kill_at_any_moment_leaves_a_whole_result(tmp_path, monkeypatch, can_exchange):
    if not can_exchange:
        monkeypatch.setattr(ctypes, "CDLL", lambda _: SimpleNamespace(renameat2=lambda *_: -1))
    seen = set()
    for number in count():
        run = RunFolder(tmp_path / str(number))
        run.path.mkdir()
        save_best(run, 1)
        (run.best / "notes.md").write_text("mine")
        killed = dies_at(number, lambda run=run: save_best(run, 2))
        assert run.has_best or not can_exchange
        clear_drafts(run)
        step = read_manifest(run.best)["step"]
        expected = ["manifest.json", "notes.md", f"shard-{step}", "weights"]
        assert names_in(run.path) == [f"best/{name}" for name in expected]
        assert (run.best / "weights").read_text() == str(step)
        seen.add((killed, step))
        if not killed:
            break
    assert seen == {(True, 1), (True, 2), (False, 2)}


def test_a_folder_of_the_users_own_is_moved_aside_and_not_replaced(tmp_path):
    run = RunFolder(tmp_path)
    run.best.mkdir()
    (run.best / "weights").write_text("mine")
    save_best(run, 1)
    assert (tmp_path / "kept-1-best/weights").read_text() == "mine"
    assert (run.best / "weights").read_text() == "1"


def test_a_failed_save_leaves_the_earlier_result(tmp_path):
    run = RunFolder(tmp_path)
    save_best(run, 1)
    before = names_in(tmp_path)
    with pytest.raises(ZeroDivisionError), saving(run, run.best, 2):
        _ = 1 / 0
    assert names_in(tmp_path) == before
