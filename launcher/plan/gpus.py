"""The GPUs that CUDA will show, and whether the installed torch can use them.

All of it comes from nvidia-smi and from torch's files, since importing torch takes seconds.
"""

import ctypes
import os
import re
import shutil
import subprocess
from dataclasses import dataclass, replace
from importlib.util import find_spec
from pathlib import Path

from launcher.errors import LaunchError

OLDEST_DRIVER = {11: 450, 12: 525, 13: 580}  # by the major version of CUDA
TO_USE_THE_CPU = 'To train on the CPU, set CUDA_VISIBLE_DEVICES="".'
OTHER_BUILDS = "https://pytorch.org/get-started/"
MIG_SLICE = re.compile(r"MIG \S*?(?P<size>\d+)gb\S* .*\(UUID: (?P<uuid>MIG-[^)]+)\)")


@dataclass(frozen=True)
class Gpu:
    index: str
    uuid: str
    free: int | None  # bytes; None if it shares the host's memory
    capability: float
    is_mig_slice: bool = False


@dataclass(frozen=True)
class TorchBuild:
    cuda: str | None  # such as "13.2"; None for a build without CUDA
    binaries: frozenset[int]  # the architectures that it has machine code for, such as 86
    ptx: frozenset[int]  # those that it has PTX for, which the driver compiles for any later card

    def runs_on(self, capability: float) -> bool:
        card = round(capability * 10)
        if not self.binaries | self.ptx:  # a build that does not list them
            return True
        same_generation = {code for code in self.binaries if code // 10 == card // 10}
        return any(code <= card for code in same_generation | self.ptx)


def torch_build() -> TorchBuild:
    spec = find_spec("torch")
    assert spec and spec.origin
    folder = Path(spec.origin).parent
    cuda = re.search(r"^cuda\b.*= *['\"]([\d.]+)", (folder / "version.py").read_text(), re.M)
    header = folder / "include/ATen/cuda/CUDAConfig.h"
    flags = header.read_text() if header.is_file() else ""
    binaries, ptx = (
        frozenset(map(int, re.findall(rf"code=\[?(?:\w+,)?{kind}_(\d+)", flags)))
        for kind in ("sm", "compute")
    )
    return TorchBuild(cuda[1] if cuda else None, binaries, ptx)


def usable_gpus(build: TorchBuild) -> list[Gpu]:
    """The visible GPUs. Raises if there are some and `build` cannot train on them."""
    names = _visible_names()
    if names == [] or not shutil.which("nvidia-smi") or not (driver := _driver()):
        return []
    _check_driver(driver, build)
    gpus = _select(_installed_gpus(), names)
    for gpu in gpus:
        if not build.runs_on(gpu.capability):
            offered = ", ".join(f"sm_{code}" for code in sorted(build.binaries))
            raise LaunchError(
                f"GPU {gpu.index} is sm_{round(gpu.capability * 10)}, and the installed torch has "
                f"code only for {offered}. Install a build of torch for this card "
                f"({OTHER_BUILDS}), or choose other cards with CUDA_VISIBLE_DEVICES. "
                f"{TO_USE_THE_CPU}"
            )
    return gpus


def _nvidia_smi(*arguments: str) -> subprocess.CompletedProcess[str]:
    return subprocess.run(["nvidia-smi", *arguments], capture_output=True, text=True, check=False)


def _query(fields: str) -> subprocess.CompletedProcess[str]:
    return _nvidia_smi(f"--query-gpu={fields}", "--format=csv,noheader,nounits")


def _driver() -> str | None:
    """Its version. None where nvidia-smi is installed and there is no GPU, as on a login node."""
    answer = _query("driver_version")
    if "version mismatch" in answer.stdout + answer.stderr:
        raise LaunchError(
            "nvidia-smi reports a driver/library version mismatch: the NVIDIA driver was updated "
            f"and the old one is still loaded. Restart the machine. {TO_USE_THE_CPU}"
        )
    return None if answer.returncode else answer.stdout.partition("\n")[0].strip()


def _check_driver(driver: str, build: TorchBuild) -> None:
    if not build.cuda:
        raise LaunchError(
            "This machine has an NVIDIA GPU, and the installed torch was built without CUDA. "
            f"Install a CUDA build ({OTHER_BUILDS}). {TO_USE_THE_CPU}"
        )
    cuda = int(build.cuda.split(".")[0])
    oldest = OLDEST_DRIVER.get(cuda, 0)
    if int(driver.split(".")[0]) < oldest and _cuda_of_driver_library() < cuda:
        raise LaunchError(
            f"The NVIDIA driver is version {driver}, and the installed torch, built for CUDA "
            f"{build.cuda}, needs {oldest} or later. Update the driver, or install a build of "
            f"torch for an older CUDA ({OTHER_BUILDS}). {TO_USE_THE_CPU}"
        )


def _cuda_of_driver_library() -> int:
    """NVIDIA's cuda-compat package lets an old driver run a newer CUDA, through this library."""
    version = ctypes.c_int()
    try:
        ctypes.CDLL("libcuda.so.1").cuDriverGetVersion(ctypes.byref(version))
    except OSError:
        return 0
    return version.value // 1000


def _visible_names() -> list[str] | None:
    """CUDA_VISIBLE_DEVICES, up to the first entry that names no GPU, which is how CUDA reads it."""
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    if visible is None:
        return None
    names = []
    for name in visible.replace(" ", "").split(","):
        if not re.fullmatch(r"\d+|(GPU|MIG)-.+", name):
            break
        names.append(name)
    return names


def _installed_gpus() -> list[Gpu]:
    """In PCI order, with a card that is split by MIG replaced by its slices."""
    answer = _query("index,uuid,memory.free,compute_cap")
    if answer.returncode:
        reason = (answer.stdout + answer.stderr).strip()
        raise LaunchError(f"nvidia-smi cannot list the GPUs: {reason} {TO_USE_THE_CPU}")
    listings = re.split(r"^(?=GPU )", _nvidia_smi("-L").stdout, flags=re.M)
    gpus = []
    for line in answer.stdout.splitlines():
        index, uuid, free, capability = line.split(", ")
        card = Gpu(index, uuid, int(free) * 2**20 if free.isdigit() else None, float(capability))
        listing = "".join(text for text in listings if text.startswith(f"GPU {index}:"))
        slices = [
            replace(card, uuid=found["uuid"], free=_mig_memory(found["size"]), is_mig_slice=True)
            for found in MIG_SLICE.finditer(listing)
        ]
        # Such a card is in MIG mode, and no slice of it is ours.
        gpus += slices if slices or "Permissions" in free else [card]
    return gpus


def _mig_memory(nominal: str) -> int:
    """A profile's name, such as 1g.10gb, rounds its memory up: by at most 12%, and 2.5 GiB."""
    return int(max(0.88 * int(nominal), int(nominal) - 2.5) * 2**30)


def _select(gpus: list[Gpu], names: list[str] | None) -> list[Gpu]:
    if not gpus:
        raise LaunchError(
            "The GPU is in MIG mode, and `nvidia-smi -L` lists no slice of it for this process. "
            f"Ask for a slice, or for a whole GPU. {TO_USE_THE_CPU}"
        )
    if names is not None:
        numbers = list(dict.fromkeys(gpu.index for gpu in gpus))
        if os.environ.get("CUDA_DEVICE_ORDER") == "FASTEST_FIRST":  # CUDA then numbers them anew
            capability = {gpu.index: gpu.capability for gpu in gpus}
            order = sorted(numbers, key=capability.__getitem__, reverse=True)
            names = [dict(zip(numbers, order, strict=True)).get(name, name) for name in names]
        named = [next((gpu for gpu in gpus if _is_named(gpu, name)), None) for name in names]
        # A scheduler may have hidden the other cards, and numbered those left in its own way.
        gpus = [gpu for gpu in named if gpu] if all(named) else gpus[: len(names)]
    # CUDA shows a process a single slice and no whole card beside it, and NCCL cannot join slices.
    return [gpu for gpu in gpus if gpu.is_mig_slice][:1] or gpus


def _is_named(gpu: Gpu, name: str) -> bool:
    return name == gpu.index or gpu.uuid.startswith(name)
