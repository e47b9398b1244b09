"""The compiled kernels, which a GPU and a large step on a CPU use."""

import torch

from launcher.plan import path
from launcher.train.layers import compiler
from tests.train.harness import plain_recipe, train_here
from tests.train.reference import assert_matches_plain_loop


def test_a_compiled_run_matches_the_plain_loop_and_compiles_only_before_its_second_step(
    tmp_path, monkeypatch
):
    def forbid_compiling():
        torch.compiler.set_stance("fail_on_recompile")
        return False

    monkeypatch.setattr(path, "SMALLEST_COMPILED_STEP", 0)
    monkeypatch.setattr(compiler, "_enabled", False)  # so that it is restored
    recipe = plain_recipe(tmp_path)
    try:
        assert train_here(recipe, forbid_compiling)["path"] == "fused"
    finally:
        torch.compiler.set_stance("default")
    assert compiler._enabled  # a failure to compile turns it off
    assert_matches_plain_loop(recipe, 1e-4)
