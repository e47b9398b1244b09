"""This worker's place among the others, and the few things that they agree on."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import timedelta
from typing import TypeVar

import deepspeed
import torch
import torch.distributed as dist
from deepspeed.accelerator import get_accelerator

Value = TypeVar("Value")
# The others wait while rank 0 writes or verifies a checkpoint, which can be 100 GB.
PATIENCE = timedelta(hours=2)


@dataclass(frozen=True)
class Ranks:
    rank: int
    count: int
    device: torch.device

    @property
    def leads(self) -> bool:
        return self.rank == 0

    def sum(self, values: Sequence[float | torch.Tensor]) -> list[float]:
        """Each value summed over all ranks. It waits for the device."""
        parts = [torch.as_tensor(value).to(self.device, torch.float64) for value in values]
        totals = torch.stack(parts)
        dist.all_reduce(totals)
        return totals.tolist()

    def highest(self, value: int) -> int:
        box = torch.tensor(value, device=self.device)
        dist.all_reduce(box, dist.ReduceOp.MAX)
        return int(box)

    def any(self, flag: bool) -> bool:
        return self.sum([flag])[0] > 0

    def from_leader(self, value: Value) -> Value:
        box = [value]
        dist.broadcast_object_list(box, src=0)
        return box[0]

    def wait(self) -> None:
        self.any(False)


def supports_fp16() -> bool:
    return get_accelerator().is_fp16_supported()


def join_ranks(on_gpu: bool) -> Ranks:
    device = torch.device("cpu")
    if on_gpu:
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
        torch.cuda.set_device(device)
    else:
        # Else DeepSpeed compiles a shared-memory operator at start. It offers no setting for this.
        deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    backend = "nccl" if on_gpu else "gloo"
    if not dist.is_initialized():
        dist.init_process_group(backend, timeout=PATIENCE, device_id=device if on_gpu else None)
    deepspeed.init_distributed(backend, auto_mpi_discovery=False, verbose=False)
    return Ranks(dist.get_rank(), dist.get_world_size(), device)
