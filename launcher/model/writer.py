"""The writer of weight files. safetensors' own holds a whole file in memory; this holds a tensor.

Tensors that are copied from another file need no torch, so that a repair does not import it.
"""

import json
from collections.abc import Buffer, Iterable, Iterator, Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from math import prod
from pathlib import Path
from typing import TYPE_CHECKING, Any

from launcher.errors import LaunchError
from launcher.files import json_bytes
from launcher.model.headers import TensorInfo, bits

if TYPE_CHECKING:
    from torch import Tensor

    from launcher.model.weights import LazyTensor

SHARD_BYTES = 4 * 10**9
CHUNK_BYTES = 16 * 2**20
HEADER_BYTES = 2**16  # reserved in a shard, whose tensors are not known in advance
ALIGNMENT = 8


@dataclass(frozen=True)
class RawTensor:
    dtype: str  # as safetensors spells it
    shape: tuple[int, ...]
    chunks: Iterable[Buffer]  # its bytes in row-major order; read once

    @property
    def nbytes(self) -> int:
        return prod(self.shape) * bits(self.dtype) // 8


type Writable = Tensor | LazyTensor | TensorInfo | RawTensor


def write_file(path: Path, tensors: Mapping[str, Writable]) -> None:
    """Write one safetensors file, whatever its size."""
    with _File(path, 64 + sum(map(_entry_bytes, tensors))) as file:
        for name, tensor in tensors.items():
            file.add(name, _raw(tensor))


def write_shards(
    tensors: Iterable[tuple[str, Writable]], folder: Path | None, stem: str = "model"
) -> None:
    """Write STEM.safetensors, or shards and their index, as transformers names them.

    A tensor's memory may be reused once the next is drawn. With no folder the tensors are only
    drawn, as a rank must do that takes part in gathering them.
    """
    files: list[_File] = []
    with ExitStack() as open_file:
        for name, tensor in tensors:
            if folder:
                raw = _raw(tensor)
                if not files or not files[-1].has_room(name, raw):
                    open_file.close()
                    file = _File(folder / f"{stem}-{len(files)}", HEADER_BYTES)
                    files.append(open_file.enter_context(file))
                files[-1].add(name, raw)
                del raw
            del tensor  # before the next is made
    weight_map: dict[str, str] = {}
    for number, file in enumerate(files, 1):
        part = f"-{number:05}-of-{len(files):05}" if len(files) > 1 else ""
        path = file.path.rename(file.path.with_name(f"{stem}{part}.safetensors"))
        weight_map |= dict.fromkeys(file.entries, path.name)
    if folder and len(files) > 1:
        index = {"metadata": {"total_size": sum(f.nbytes for f in files)}, "weight_map": weight_map}
        (folder / f"{stem}.safetensors.index.json").write_bytes(json_bytes(index))


def with_rows(tensor: TensorInfo, new_rows: Mapping[int, bytes]) -> RawTensor:
    """A stored tensor with some rows replaced or appended. `new_rows` are in the stored dtype."""
    width = tensor.nbytes // tensor.shape[0]
    count = max(tensor.shape[0], max(new_rows, default=0) + 1)

    def chunks() -> Iterator[Buffer]:
        step = max(1, CHUNK_BYTES // width)
        stored = _stored_chunks(tensor, step * width)
        for start in range(0, count, step):
            end = min(start + step, count)
            chunk = bytearray(next(stored, b"")).ljust((end - start) * width, b"\0")
            for row in new_rows.keys() & range(start, end):
                chunk[(row - start) * width : (row - start + 1) * width] = new_rows[row]
            yield chunk

    return RawTensor(tensor.dtype, (count, *tensor.shape[1:]), chunks())


class _File:
    """The header is written last, into space reserved for it and padded with blanks."""

    def __init__(self, path: Path, header_bytes: int) -> None:
        self.path, self.nbytes = path, 0
        self.entries: dict[str, Any] = {}
        self._header_bytes = header_bytes + -header_bytes % ALIGNMENT
        self._header_left = header_bytes - 64
        self._unaligned: list[tuple[str, RawTensor]] = []

    def __enter__(self) -> "_File":
        self._file = self.path.open("wb")
        self._file.seek(8 + self._header_bytes)
        return self

    def has_room(self, name: str, tensor: RawTensor) -> bool:
        fits = self.nbytes + tensor.nbytes <= SHARD_BYTES
        return fits and _entry_bytes(name) <= self._header_left

    def add(self, name: str, tensor: RawTensor) -> None:
        self._header_left -= _entry_bytes(name)
        self.nbytes += tensor.nbytes
        if tensor.nbytes % ALIGNMENT:  # the format allows no gaps, so these go at the end
            content = b"".join(map(bytes, tensor.chunks))
            self._unaligned.append((name, RawTensor(tensor.dtype, tensor.shape, [content])))
        else:
            self._write(name, tensor)

    def _write(self, name: str, tensor: RawTensor) -> None:
        start = self._file.tell() - 8 - self._header_bytes
        if sum(map(self._file.write, tensor.chunks)) != tensor.nbytes:
            raise LaunchError(f"{name}: its file changed while it was being read. Run this again.")
        offsets = [start, start + tensor.nbytes]
        self.entries[name] = {"dtype": tensor.dtype, "shape": tensor.shape, "data_offsets": offsets}

    def __exit__(self, error_type: type | None, *_: object) -> None:
        with self._file:
            if error_type:
                return
            for name, tensor in sorted(self._unaligned, key=lambda item: -bits(item[1].dtype)):
                self._write(name, tensor)
            self._unaligned.clear()
            entries = {"__metadata__": {"format": "pt"}, **self.entries}
            header = json.dumps(entries, separators=(",", ":")).encode().ljust(self._header_bytes)
            self._file.seek(0)
            self._file.write(len(header).to_bytes(8, "little") + header)


def _entry_bytes(name: str) -> int:
    """An upper bound on a tensor's entry in the header."""
    return len(json.dumps(name)) + 128


def _raw(tensor: Writable) -> RawTensor:
    if isinstance(tensor, RawTensor):
        return tensor
    if isinstance(tensor, TensorInfo):
        return RawTensor(tensor.dtype, tensor.shape, _stored_chunks(tensor, CHUNK_BYTES))
    from launcher.model.weights import STORED, LazyTensor

    values = tensor.load().to(tensor.dtype) if isinstance(tensor, LazyTensor) else tensor
    dtype = next(name for name, known in STORED.items() if known == values.dtype)
    return RawTensor(dtype, tuple(values.shape), _tensor_chunks(values, CHUNK_BYTES))


def _tensor_chunks(tensor: "Tensor", size: int) -> Iterator[Buffer]:
    """A tensor on a GPU reaches the host a chunk at a time."""
    import torch

    for chunk in tensor.detach().contiguous().view(-1).view(torch.uint8).split(size):
        yield chunk.cpu().numpy().data


def _stored_chunks(tensor: TensorInfo, size: int) -> Iterator[Buffer]:
    if tensor.strides:  # a view in a .bin file
        from launcher.model.weights import read_tensor

        yield from _tensor_chunks(read_tensor(tensor), size)
        return
    with tensor.file.open("rb") as file:
        file.seek(tensor.offset)
        for done in range(0, tensor.nbytes, size):
            yield file.read(min(size, tensor.nbytes - done))
