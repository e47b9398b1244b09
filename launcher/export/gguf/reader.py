"""Reading a GGUF file back.

The gguf package's reader makes an array of every token, which takes seconds and hundreds of
megabytes for a large vocabulary. This one also shares no code with the writer that it checks.
"""

import math
import struct
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

import xxhash
from gguf import GGML_QUANT_SIZES

SCALARS = {4: "I", 5: "i", 6: "f", 7: "?"}  # the value types that we write
STRING, ARRAY = 8, 9
ALIGNMENT = 32


@dataclass(frozen=True)
class StoredTensor:
    shape: tuple[int, ...]
    kind: int
    digest: str


def read_gguf(path: Path) -> tuple[dict[str, Any], dict[str, StoredTensor]]:
    with path.open("rb") as file:
        _magic, _version, tensor_count, field_count = _unpack(file, "4sIQQ")
        fields = {_string(file): _value(file, *_unpack(file, "I")) for _ in range(field_count)}
        table: list[tuple[Any, ...]] = [
            (_string(file), _unpack(file, f"{_unpack(file, 'I')[0]}Q"), *_unpack(file, "IQ"))
            for _ in range(tensor_count)
        ]
        start = math.ceil(file.tell() / ALIGNMENT) * ALIGNMENT
        tensors = {}
        for name, dimensions, kind, offset in table:
            block, block_bytes = GGML_QUANT_SIZES[kind]
            file.seek(start + offset)
            content = file.read(math.prod(dimensions) // block * block_bytes)
            tensors[name] = StoredTensor(dimensions[::-1], kind, xxhash.xxh3_64_hexdigest(content))
    return fields, tensors


def _unpack(file: BinaryIO, layout: str) -> tuple[Any, ...]:
    return struct.unpack(f"<{layout}", file.read(struct.calcsize(f"<{layout}")))


def _string(file: BinaryIO) -> str:
    return file.read(*_unpack(file, "Q")).decode()


def _value(file: BinaryIO, kind: int) -> Any:
    if kind == STRING:
        return _string(file)
    if kind != ARRAY:
        return _unpack(file, SCALARS[kind])[0]
    inner, count = _unpack(file, "IQ")
    return [_value(file, inner) for _ in range(count)]
