"""Where the lean optimizer keeps its state: on the training device, or in pinned host memory."""

import mmap
import weakref
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from itertools import accumulate
from math import prod

import torch
from torch import Tensor

from launcher.errors import LaunchError
from launcher.plan.memory import GRADIENT_BYTES_IN_FLIGHT, OFFLOAD_STREAMS
from launcher.report.terminal import size

Spec = tuple[tuple[int, ...], torch.dtype]
ALIGNMENT = 256  # bytes


class Store:
    """State on the training device itself. `HostStore` explains the methods that do nothing."""

    def __init__(self, device: torch.device) -> None:
        self.device = device

    def allocate(self, specs: Sequence[Spec]) -> list[Tensor]:
        if self.device.type == "cpu":
            return _in_one_mapping(specs)[1]
        return [torch.zeros(shape, dtype=dtype, device=self.device) for shape, dtype in specs]

    def fetch(self, held: Tensor) -> Tensor:
        """`held` on the device. Changes to the result are kept only after `put`."""
        return held.to(self.device, non_blocking=True)

    def blank(self, held: Tensor) -> Tensor:
        """As `fetch`, for a tensor that is about to be overwritten."""
        return held

    def put(self, held: Tensor, value: Tensor) -> None:
        held.copy_(value, non_blocking=True)  # free if they are one tensor

    def stream(self, chunk: int, reads: Tensor | None = None) -> AbstractContextManager[None]:
        return nullcontext()

    def join(self) -> None:
        pass

    def wait(self) -> None:
        pass


class HostStore(Store):
    """State in host memory, brought to the GPU a chunk at a time.

    A chunk's upload, arithmetic and download all run on one side stream, always the same, so they
    stay in order without events. Chunks on other streams keep both directions of the bus busy,
    while the backward pass goes on in the main stream.
    """

    def __init__(self, device: torch.device) -> None:
        super().__init__(device)
        self._streams = [torch.cuda.Stream(device, priority=-1) for _ in range(OFFLOAD_STREAMS)]
        self._in_flight: deque[tuple[Tensor, torch.cuda.Event]] = deque()

    def allocate(self, specs: Sequence[Spec]) -> list[Tensor]:
        # torch's own pinned allocator would round each tensor up to a power of two.
        memory, tensors = _in_one_mapping(specs)
        if code := int(torch.cuda.cudart().cudaHostRegister(memory.data_ptr(), memory.nbytes, 0)):
            raise LaunchError(
                f"run.offload: the driver would not pin {size(memory.nbytes)} of host memory (CUDA "
                f"error {code}). Under WSL, raise `memory` in .wslconfig; or train an adapter."
            )
        weakref.finalize(self, _unpin, memory, self.device).atexit = False
        return tensors

    def blank(self, held: Tensor) -> Tensor:
        return torch.empty_like(held, device=self.device)

    @contextmanager
    def stream(self, chunk: int, reads: Tensor | None = None) -> Iterator[None]:
        """Run the block on the chunk's stream, after all that the main stream has been given.

        `reads` is a tensor of the main stream. Its memory is not reused until the block has run.
        """
        main, side = torch.cuda.current_stream(self.device), self._streams[chunk % OFFLOAD_STREAMS]
        side.wait_stream(main)
        with torch.cuda.stream(side):
            yield
        if reads is not None:
            self._in_flight.append((reads, side.record_event()))
            # If the bus is the slower, the backward pass waits, so that gradients cannot pile up.
            while sum(tensor.nbytes for tensor, _ in self._in_flight) > GRADIENT_BYTES_IN_FLIGHT:
                main.wait_event(self._in_flight.popleft()[1])

    def join(self) -> None:
        """What the main stream is given next runs after the side streams' work."""
        for side in self._streams:
            torch.cuda.current_stream(self.device).wait_stream(side)
        self._in_flight.clear()

    def wait(self) -> None:
        """Block until the host may read or write the state."""
        torch.cuda.synchronize(self.device)


def _in_one_mapping(specs: Sequence[Spec]) -> tuple[Tensor, list[Tensor]]:
    """One block of zeroed host memory, and its parts. It lies outside the heap, on whole pages."""
    sizes = [prod(shape) * dtype.itemsize for shape, dtype in specs]
    starts = list(accumulate((count + -count % ALIGNMENT for count in sizes), initial=0))
    mapping = mmap.mmap(-1, max(starts[-1], ALIGNMENT), flags=mmap.MAP_PRIVATE)
    # Touching every page now makes a lack of memory show before step 1.
    memory = torch.frombuffer(mapping, dtype=torch.uint8).zero_()
    parts = zip(specs, starts, sizes, strict=False)
    return memory, [memory[at : at + n].view(dtype).view(shape) for (shape, dtype), at, n in parts]


def _unpin(memory: Tensor, device: torch.device) -> None:
    torch.cuda.synchronize(device)
    torch.cuda.cudart().cudaHostUnregister(memory.data_ptr())
