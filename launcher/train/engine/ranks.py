"""This worker's place among the others, and the few things that they agree on."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import timedelta

import deepspeed
import torch
import torch.distributed as dist
from deepspeed.accelerator import get_accelerator

# The others wait while rank 0 writes or verifies a checkpoint, which can be 100 GB.
TIMEOUT = timedelta(hours=2)


@dataclass(frozen=True)
class Ranks:
    rank: int
    count: int
    device: torch.device

    @property
    def leads(self) -> bool:
        return self.rank == 0

    def send(self, tensor: torch.Tensor) -> torch.Tensor:
        """Copy to this rank's device without waiting for it."""
        if tensor.is_cpu and self.device.type == "cuda":
            return tensor.pin_memory().to(self.device, non_blocking=True)
        return tensor

    def gather(self, values: Sequence[float | torch.Tensor]) -> list[list[float]]:
        """For each value, what every rank has. It waits for the device once."""
        own = torch.stack([self.send(torch.as_tensor(x, dtype=torch.float64)) for x in values])
        table = own.new_zeros(len(own), self.count)
        table[:, self.rank] = own
        if self.count > 1:
            dist.all_reduce(table)
        return table.tolist()

    def sum(self, values: Sequence[float | torch.Tensor]) -> list[float]:
        return [sum(column) for column in self.gather(values)]

    def any(self, flag: bool) -> bool:
        return self.sum([flag])[0] > 0

    def from_leader[Value](self, value: Value) -> Value:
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
        # Else DeepSpeed probes all of its operators, for two seconds, and compiles the one for
        # shared memory. It offers no setting for this.
        deepspeed.ops.__compatible_ops__ = {}
    backend = "nccl" if on_gpu else "gloo"
    if not dist.is_initialized():
        dist.init_process_group(backend, timeout=TIMEOUT, device_id=device if on_gpu else None)
    deepspeed.init_distributed(backend, auto_mpi_discovery=False, verbose=False)
    # DeepSpeed would clone the world group with torch's default timeout, whatever it is told.
    deepspeed.utils.groups._WORLD_GROUP = dist.group.WORLD
    return Ranks(dist.get_rank(), dist.get_world_size(), device)
