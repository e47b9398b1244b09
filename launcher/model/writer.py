"""Writing a stream of tensors as safetensors, holding one shard in memory at a time."""

from collections.abc import Iterable
from pathlib import Path

from safetensors.torch import save_file
from torch import Tensor

from launcher.files import json_bytes

SHARD_BYTES = 2**31


def write_shards(tensors: Iterable[tuple[str, Tensor]], folder: Path | None, stem: str) -> None:
    """Lay the files out as transformers does. With no folder, only draw the tensors."""
    written: list[list[str]] = []
    shard: dict[str, Tensor] = {}
    total = 0

    def flush(folder: Path) -> None:
        save_file(shard, folder / f"{stem}-{len(written)}", metadata={"format": "pt"})
        written.append(list(shard))
        shard.clear()

    for name, tensor in tensors:
        if folder:
            if shard and sum(held.nbytes for held in shard.values()) + tensor.nbytes > SHARD_BYTES:
                flush(folder)
            shard[name] = tensor.detach().to("cpu", copy=True).contiguous()
            total += tensor.nbytes
    if not folder:
        return
    flush(folder)
    homes: dict[str, str] = {}
    for number, names in enumerate(written):
        part = f"-{number + 1:05}-of-{len(written):05}" if len(written) > 1 else ""
        (folder / f"{stem}-{number}").rename(folder / f"{stem}{part}.safetensors")
        homes |= dict.fromkeys(names, f"{stem}{part}.safetensors")
    if len(written) > 1:
        index = {"metadata": {"total_size": total}, "weight_map": homes}
        (folder / f"{stem}.safetensors.index.json").write_bytes(json_bytes(index))
