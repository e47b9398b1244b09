import os

import pytest


@pytest.fixture(autouse=True)
def without_waiting_for_the_disk(monkeypatch):
    """These tests publish a thousand caches, and none cuts the power."""
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)


@pytest.fixture(autouse=True)
def own_shared_cache(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("LAUNCH_CACHE", str(tmp_path_factory.mktemp("shared")))
