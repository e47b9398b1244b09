"""What a node offers, found without importing torch or holding a GPU."""

import os
from dataclasses import dataclass
from pathlib import Path

import psutil

from launcher.plan.gpus import torch_build, usable_gpus
from launcher.recipe import Recipe

# A card sold as 24 GB shows a little less than 24 GiB to programs.
USABLE_SHARE_OF_A_CARD = 0.98
# Roughly, 16-bit operations a second by compute capability. Only the planner's trade-offs use it.
MATMUL_RATES = {7.0: 9e13, 7.5: 4e13, 8.0: 2.5e14, 8.6: 7e13, 9.0: 6e14, 10.0: 1.2e15}
USUAL_MATMUL_RATE = 1.5e14
# Set where srun shows each rank its own GPU and hides those of the other ranks on the node.
GPU_PER_TASK = "LAUNCH_GPU_PER_TASK"


@dataclass(frozen=True)
class Hardware:
    gpus: int
    gpu_memory: int  # bytes per GPU
    host_memory: int | None  # bytes per node; None where it is not known
    processes: int  # per node
    cores: int
    fast_bf16: bool
    matmul_rate: float = USUAL_MATMUL_RATE
    cuda_build: bool = False  # torch's CUDA libraries take host memory even with no GPU


def detect_hardware(recipe: Recipe) -> Hardware:
    """This machine, within the budgets that the recipe states. Raises if its GPUs are unusable."""
    build = torch_build()
    cards = usable_gpus(build)
    free = min(
        (available_memory() if card.free is None else card.free for card in cards), default=0
    )
    if stated := _stated_gpu_memory(recipe):
        free = min(free, stated)
    host = recipe.run.host_memory
    oldest = min((card.capability for card in cards), default=0)
    processes = _processes(recipe, len(cards))
    return Hardware(
        gpus=processes if cards and GPU_PER_TASK in os.environ else len(cards),
        gpu_memory=free,
        host_memory=available_memory() if host == "auto" else int(host),
        processes=processes,
        cores=_cores(),
        fast_bf16=oldest >= 8 if cards else cpu_has_bf16(),
        matmul_rate=MATMUL_RATES.get(oldest, USUAL_MATMUL_RATE),
        cuda_build=build.cuda is not None,
    )


def stated_hardware(recipe: Recipe, gpus_per_node: int) -> Hardware:
    """The node that the recipe describes. The machine at hand decides nothing."""
    host = recipe.run.host_memory
    return Hardware(
        gpus=gpus_per_node,
        gpu_memory=_stated_gpu_memory(recipe),
        host_memory=None if host == "auto" else int(host),
        processes=_processes(recipe, gpus_per_node),
        cores=1,
        fast_bf16=gpus_per_node > 0,
    )


def worker_environment(hardware: Hardware) -> dict[str, str]:
    """Threads and allocator settings for workers. What the user has set stays."""
    settings = {"OMP_NUM_THREADS": str(max(1, hardware.cores // hardware.processes))}
    settings["DS_ACCELERATOR"] = "cuda" if hardware.gpus else "cpu"
    if hardware.gpus:
        # By default CUDA numbers mixed cards fastest first, unlike nvidia-smi.
        settings["CUDA_DEVICE_ORDER"] = "PCI_BUS_ID"
        # Micro-batches differ in size, which fragments fixed segments.
        if "PYTORCH_ALLOC_CONF" not in os.environ:
            settings["PYTORCH_CUDA_ALLOC_CONF"] = "expandable_segments:True"
    else:
        # By default glibc returns each large tensor to the kernel and faults it in again.
        settings |= {"MALLOC_MMAP_THRESHOLD_": str(2**30), "MALLOC_TRIM_THRESHOLD_": str(2**40)}
        # Use huge pages. glibc's caches of small chunks would keep freed tensors from merging.
        tunables = ("hugetlb=1", "tcache_count=0", "mxfast=0")
        settings["GLIBC_TUNABLES"] = ":".join(f"glibc.malloc.{name}" for name in tunables)
        # oneDNN caches a kernel for each tensor shape, which over many steps fragments the heap.
        settings |= {"ONEDNN_PRIMITIVE_CACHE_CAPACITY": "512", "LRU_CACHE_CAPACITY": "1"}
    return {name: os.environ.get(name, value) for name, value in settings.items()}


def available_memory(cgroups: Path = Path("/sys/fs/cgroup")) -> int:
    """Bytes that a job could still take: free memory, within every enclosing cgroup's limit."""
    room = [psutil.virtual_memory().available]
    for line in Path("/proc/self/cgroup").read_text().splitlines():
        _, controllers, group = line.split(":", 2)
        if controllers not in ("", "memory"):
            continue
        limit_name = "memory.limit_in_bytes" if controllers else "memory.max"
        for ancestor in (Path(group), *Path(group).parents):
            folder = cgroups / controllers / ancestor.relative_to("/")
            if (folder / limit_name).exists():
                room.append(_room_in_cgroup(folder, limit_name) or room[0])
    return min(room)


def peak_host_memory() -> int:
    """This process's own peak. `getrusage` would count its parent's too."""
    status = Path("/proc/self/status").read_text().split()
    return int(status[status.index("VmHWM:") + 1]) * 1024 if "VmHWM:" in status else 0


def _room_in_cgroup(folder: Path, limit_name: str) -> int | None:
    limit = (folder / limit_name).read_text().strip()
    if limit == "max":
        return None
    usage = dict(line.split() for line in (folder / "memory.stat").read_text().splitlines())
    # The page cache gives way under pressure, so only anonymous memory counts as taken.
    return max(1, int(limit) - int(usage.get("anon", usage.get("total_rss", 0))))


def _stated_gpu_memory(recipe: Recipe) -> int:
    stated = recipe.run.gpu_memory
    return 0 if stated == "auto" else int(stated * USABLE_SHARE_OF_A_CARD)


def _processes(recipe: Recipe, gpus: int) -> int:
    if "LOCAL_WORLD_SIZE" in os.environ:
        return int(os.environ["LOCAL_WORLD_SIZE"])
    return max(1, gpus) if recipe.run.processes == "auto" else recipe.run.processes


def _cores() -> int:
    # Matrix products gain nothing from hyper-threads.
    allowed = len(os.sched_getaffinity(0))
    return min(allowed, psutil.cpu_count(logical=False) or allowed)


def cpu_has_bf16() -> bool:
    return bool({"amx_bf16", "avx512_bf16"} & set(Path("/proc/cpuinfo").read_text().split()))
