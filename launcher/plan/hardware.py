"""What a node offers, found without importing torch or holding a GPU."""

import os
import shutil
import subprocess
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

import psutil

from launcher.recipe import Recipe

# A card sold as 24 GB shows a little less than 24 GiB to programs.
USABLE_SHARE_OF_A_CARD = 0.98
# Roughly, 16-bit operations a second by compute capability. Only the planner's trade-offs use it.
MATMUL_RATES = {7.0: 9e13, 7.5: 4e13, 8.0: 2.5e14, 8.6: 7e13, 9.0: 6e14, 10.0: 1.2e15}
USUAL_MATMUL_RATE = 1.5e14


@dataclass(frozen=True)
class Hardware:
    gpus: int
    gpu_memory: int  # bytes per GPU
    host_memory: int | None  # bytes per node; None where it is not known
    processes: int  # per node
    cores: int
    fast_bf16: bool
    matmul_rate: float = USUAL_MATMUL_RATE
    cuda_build: bool = False  # of torch, whose libraries take memory even where no GPU is used


def detect_hardware(recipe: Recipe) -> Hardware:
    """This machine, within the budgets that the recipe states."""
    cards = _visible_cards()
    free = min((memory for memory, _ in cards), default=0)
    if stated := _stated_gpu_memory(recipe):
        free = min(free, stated)
    host = recipe.run.host_memory
    oldest = min((capability for _, capability in cards), default=0)
    return Hardware(
        gpus=len(cards),
        gpu_memory=free,
        host_memory=available_memory() if host == "auto" else int(host),
        processes=_processes(recipe, len(cards)),
        cores=_cores(),
        fast_bf16=oldest >= 8 if cards else _cpu_has_bf16(),
        matmul_rate=MATMUL_RATES.get(oldest, USUAL_MATMUL_RATE),
        cuda_build=_has_cuda_build(),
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
        # Micro-batches differ in size, which fragments fixed segments.
        if "PYTORCH_ALLOC_CONF" not in os.environ:
            settings["PYTORCH_CUDA_ALLOC_CONF"] = "expandable_segments:True"
    else:
        # By default glibc returns each large tensor to the kernel and faults it in again.
        settings |= {"MALLOC_MMAP_THRESHOLD_": str(2**30), "MALLOC_TRIM_THRESHOLD_": str(2**40)}
        settings["GLIBC_TUNABLES"] = "glibc.malloc.hugetlb=1"  # transparent huge pages
        # oneDNN keeps code for each shape that it meets, which over many steps splinters the heap.
        settings |= {"ONEDNN_PRIMITIVE_CACHE_CAPACITY": "64", "LRU_CACHE_CAPACITY": "1"}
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


def _cpu_has_bf16() -> bool:
    return bool({"amx_bf16", "avx512_bf16"} & set(Path("/proc/cpuinfo").read_text().split()))


def _has_cuda_build() -> bool:
    spec = find_spec("torch")
    return bool(spec and spec.origin and any(Path(spec.origin).parent.glob("lib/libc10_cuda.*")))


def _visible_cards() -> list[tuple[int, float]]:
    """Free bytes and compute capability of each GPU that CUDA would show."""
    if not shutil.which("nvidia-smi"):
        return []
    query = "--query-gpu=index,uuid,memory.free,compute_cap"
    command = ["nvidia-smi", query, "--format=csv,noheader,nounits"]
    listing = subprocess.run(command, capture_output=True, text=True, check=False)
    if listing.returncode:
        return []
    rows = [line.split(", ") for line in listing.stdout.splitlines()]
    if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        names = [name.strip() for name in visible.split(",") if name.strip()]
        chosen = [row for row in rows if any(_is_named(row, name) for name in names)]
        # Slurm renumbers the GPUs of a job, and MIG slices have names of their own.
        rows = chosen if len(chosen) == len(names) or "-1" in names else rows[: len(names)]
    # Cards that share the host's memory report none of their own.
    return [
        (int(free) * 2**20 if free.isdigit() else available_memory(), float(capability))
        for _, _, free, capability in rows
    ]


def _is_named(row: list[str], name: str) -> bool:
    return name == row[0] or (name.startswith("GPU-") and row[1].startswith(name))
