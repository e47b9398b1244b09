"""Optimizer state in pinned host memory, moved on side streams. Run with LAUNCH_TEST_GPU=1."""

import pytest
import torch
from torch import nn

from launcher.plan import memory
from launcher.train.engine import offload
from launcher.train.engine.adamw import ChunkedAdamW
from launcher.train.engine.lean import LeanEngine
from launcher.train.engine.ranks import Ranks
from tests.train.harness import plain_recipe, stop_after, train_here
from tests.train.reference import assert_matches_plain_loop

pytestmark = pytest.mark.skipif(
    not torch.cuda.is_available(), reason="needs a GPU and LAUNCH_TEST_GPU=1"
)
SIZES = [2**24 + 5, 300, 2**23, 2**25, 4096]


def trained(store_class, eight_bit):
    """Weights and state after steps whose gradients come far faster than the bus can take them."""
    device = torch.device("cuda", 0)
    torch.manual_seed(0)
    weights = [nn.Parameter(torch.randn(n, device=device).bfloat16()) for n in SIZES]
    store = store_class(device)
    groups = [{"params": weights, "weight_decay": 0.1, "lr": 1e-3}]
    adam = ChunkedAdamW(groups, Ranks(0, 1, device), store, eight_bit)
    norms = []
    for _ in range(3):
        for micro_batch in range(3):
            adam.in_last_micro_batch = micro_batch == 2
            for weight in weights[: -1 if micro_batch == 2 else None]:
                weight.backward(torch.randn_like(weight))
        norms.append(adam.squared_norm())
        adam.gradient_factor = 0.5
        adam.step()
    state = [adam.gather(weight, kind) for weight in weights for kind in adam.kinds(weight)]
    return [weight.detach() for weight in weights], state, norms


@pytest.mark.parametrize("eight_bit", [False, True])
def test_offload_changes_no_bit(monkeypatch, eight_bit):
    monkeypatch.setattr(offload, "GRADIENT_BYTES_IN_FLIGHT", 2**25)
    ours, expected = (trained(store, eight_bit) for store in (offload.HostStore, offload.Store))
    torch.testing.assert_close(ours, expected, rtol=0, atol=0)


def test_the_state_is_pinned():
    store = offload.HostStore(torch.device("cuda", 0))
    tensors = store.allocate([((3,), torch.int16), ((5, 256), torch.float32)])
    assert all(tensor.is_pinned() for tensor in tensors)


def test_a_resumed_lean_run_matches_the_plain_loop_and_only_waits_for_the_loss(
    tmp_path, monkeypatch
):
    def without_waiting(method):
        def strict(self, *arguments):
            # The first step of a process compiles its kernels, which may wait.
            torch.cuda.set_sync_debug_mode("error" if self.updates == 2 else "default")
            try:
                return method(self, *arguments)
            finally:
                torch.cuda.set_sync_debug_mode("default")

        return strict

    for name in ("accumulate", "squared_norm", "update"):
        monkeypatch.setattr(LeanEngine, name, without_waiting(getattr(LeanEngine, name)))
    monkeypatch.setitem(memory.CHUNK_SIZE, "gpu", 4096)
    train = {"precision": "bf16", "optimizer": "adamw_8bit", "gradient_accumulation": 2}
    recipe = plain_recipe(tmp_path, method="full", train=train, run={"offload": True})
    train_here(recipe, stop_after(1))
    plan = train_here(recipe)
    assert (plan["device"], plan["offload"], plan["optimizer"]) == ("gpu", True, "adamw_8bit")
    assert_matches_plain_loop(recipe, 0.05)
