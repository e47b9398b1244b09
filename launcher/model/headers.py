"""A folder's tensors, listed from the headers of its weight files. No torch is needed."""

import math
import re
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

from launcher.errors import LaunchError
from launcher.model.pickled import list_pickled
from launcher.model.reading import FETCH_AGAIN, Damaged, check_start, is_id, parse_json, read_bytes

# In the order that transformers prefers them.
ENTRIES = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)
LARGEST_HEADER = 100_000_000  # safetensors' own limit


class DamagedWeights(LaunchError):
    def __init__(self, file: str, reason: str) -> None:
        super().__init__(f"{file}: {reason}")
        self.file, self.reason = file, reason


@dataclass(frozen=True)
class TensorInfo:
    file: Path
    dtype: str  # as safetensors spells it: F32, F16, BF16, I64, ...
    shape: tuple[int, ...]
    offset: int  # of the first element, in bytes from the start of the file
    strides: tuple[int, ...] | None = None  # in elements; None when contiguous

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * bits(self.dtype) // 8


def bits(dtype: str) -> int:
    if dtype == "BOOL":
        return 8
    if match := re.fullmatch(r"(?:BF|[FIUC])(4|6|8|16|32|64)(?:_E\dM\d\w*)?", dtype):
        return int(match[1])
    raise Damaged(f"It names an unknown dtype, {dtype!r}.")


def list_tensors(folder: Path, entry: str | None = None) -> dict[str, TensorInfo]:
    """Every tensor that transformers would load from `folder`. Damaged files are refused."""
    entry = entry or next((name for name in ENTRIES if (folder / name).exists()), ENTRIES[0])
    if entry == ENTRIES[0] and not (folder / entry).exists():
        shards = any(folder.glob("*-of-*.safetensors")), any(folder.glob("*-of-*.bin"))
        name = ENTRIES[1] if shards[0] else ENTRIES[3] if shards[1] else ENTRIES[0]
        message = f"It is missing, so {folder} has no weights that can be loaded. {FETCH_AGAIN}"
        raise DamagedWeights(name, message)
    if not entry.endswith(".json"):
        return tensors_in(folder / entry)
    homes = read_index(folder / entry)
    tensors: dict[str, TensorInfo] = {}
    for shard in sorted(set(homes.values())):
        tensors |= tensors_in(folder / shard)
    for name, shard in homes.items():
        if name not in tensors:
            message = f"It lacks {name}, which {entry} places there. {FETCH_AGAIN}"
            raise DamagedWeights(shard, message)
    return tensors


def read_index(path: Path) -> dict[str, str]:
    """The shard of each tensor."""
    try:
        homes = parse_json(read_bytes(path)).get("weight_map")
        if not homes or not isinstance(homes, dict):
            raise Damaged("It has no weight_map.")
        for shard in homes.values():
            if not re.fullmatch(r"\w[\w .+-]{0,200}\.(safetensors|bin)", str(shard)):
                raise Damaged(f"It names {shard!r}, which is not a weight file in this folder.")
    except Damaged as error:
        raise DamagedWeights(path.name, f"{error} {FETCH_AGAIN}") from error
    return homes


def tensors_in(path: Path) -> dict[str, TensorInfo]:
    """The tensors of one `.safetensors` or `.bin` file."""
    try:
        if not path.is_file():
            raise Damaged("It is missing.")
        with path.open("rb") as file:
            check_start(file.read(64))
            file.seek(0)
            if path.suffix == ".safetensors":
                return _safetensors(path, file)
            return {name: TensorInfo(path, *place) for name, place in list_pickled(path).items()}
    except Damaged as error:
        raise DamagedWeights(path.name, f"{error} {FETCH_AGAIN}") from error
    except OSError as error:
        message = f"It cannot be read: {error.strerror}."
        raise DamagedWeights(path.name, message) from error


def _safetensors(path: Path, file: BinaryIO) -> dict[str, TensorInfo]:
    size = path.stat().st_size
    length = int.from_bytes(file.read(8), "little")
    if length > min(size - 8, LARGEST_HEADER):
        raise Damaged("Its header is cut short, or it is not a safetensors file.")
    header = parse_json(file.read(length))
    header.pop("__metadata__", None)
    start = 8 + length
    tensors = {}
    for name, entry in header.items():
        match entry:
            case {"dtype": str(dtype), "shape": [*shape], "data_offsets": [begin, end]} if all(
                map(is_id, [*shape, begin, end])
            ):
                tensors[name] = TensorInfo(path, dtype, tuple(shape), start + begin)
                if tensors[name].nbytes == end - begin:
                    continue
        raise Damaged(f"Its header is corrupt at {name!r}.")
    for name, tensor in sorted(tensors.items(), key=lambda item: (item[1].offset, item[1].nbytes)):
        if tensor.offset != start:
            raise Damaged(f"Its header is corrupt at {name!r}.")
        start += tensor.nbytes
    if start != size:
        raise Damaged(f"It has {size:,} bytes, and its header describes {start:,}.")
    return tensors
