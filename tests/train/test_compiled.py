"""The compiled kernels, which a GPU and a large step on a CPU use."""

from launcher.plan import path
from launcher.train.layers import compiler
from tests.train.harness import plain_recipe, train_without_recompiling
from tests.train.reference import assert_matches_plain_loop


def test_a_compiled_run_matches_the_plain_loop_and_compiles_only_before_its_second_step(
    tmp_path, monkeypatch
):
    monkeypatch.setattr(path, "SMALLEST_COMPILED_STEP", 0)
    monkeypatch.setattr(compiler, "_enabled", False)  # so that it is restored
    recipe = plain_recipe(tmp_path)
    assert train_without_recompiling(recipe)["path"] == "fused"
    assert compiler._enabled  # a failure to compile turns it off
    assert_matches_plain_loop(recipe, 1e-4)
