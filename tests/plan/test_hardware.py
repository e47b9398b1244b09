"""Finding GPUs and the memory that a job may really take."""

import os
from pathlib import Path

import pytest

from launcher.plan.hardware import available_memory, detect_hardware, worker_environment
from launcher.recipe import Recipe

GIB = 2**30
CARDS = "0, GPU-aaa, 24000, 8.9\n1, GPU-bbb, 16000, 7.5\n2, GPU-ccc, 80000, 9.0"


def recipe(**run):
    return Recipe(model="m", output="o", data={"path": "d"}, run=run)


@pytest.fixture
def three_cards(tmp_path, monkeypatch):
    (tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\necho '{CARDS}'\n")
    (tmp_path / "nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)


@pytest.mark.parametrize(
    ("visible", "gpus", "mebibytes", "bf16"),
    [
        (None, 3, 16000, False),
        ("0,2", 2, 24000, True),
        ("GPU-cc", 1, 80000, True),
        ("5", 1, 24000, True),
    ],
)
def test_the_smallest_visible_card_decides(
    three_cards, monkeypatch, visible, gpus, mebibytes, bf16
):
    if visible is not None:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    found = detect_hardware(recipe())
    assert (found.gpus, found.processes, found.fast_bf16) == (gpus, gpus, bf16)
    assert found.gpu_memory == mebibytes * 2**20


@pytest.mark.parametrize("visible", ["", "-1"])
def test_hidden_cards_leave_one_cpu_worker(three_cards, monkeypatch, visible):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    found = detect_hardware(recipe())
    assert (found.gpus, found.processes) == (0, 1)


def test_a_stated_budget_never_exceeds_the_card(three_cards):
    assert detect_hardware(recipe(gpu_memory="80GB")).gpu_memory == 16000 * 2**20
    assert 7.5 * GIB < detect_hardware(recipe(gpu_memory="8GB")).gpu_memory < 8 * GIB


def test_a_cgroup_limit_counts_less_what_is_taken_but_not_the_page_cache(tmp_path):
    version_2 = "0::" in Path("/proc/self/cgroup").read_text()
    folder = tmp_path if version_2 else tmp_path / "memory"
    folder.mkdir(exist_ok=True)
    (folder / ("memory.max" if version_2 else "memory.limit_in_bytes")).write_text("3000\n")
    (folder / "memory.stat").write_text("anon 1000\nfile 1500\n")
    assert available_memory(tmp_path) == 2000


def test_the_users_own_thread_count_stays(monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "7")
    assert worker_environment(detect_hardware(recipe()))["OMP_NUM_THREADS"] == "7"
