"""Where the tensors lie in a `torch.save` file, found without torch and without running it."""

import io
import math
import mmap
import pickle
import struct
import zipfile
from collections import OrderedDict
from typing import Any, BinaryIO, NamedTuple

from launcher.model.reading import Damaged, is_id

LARGEST_PICKLE = 64 * 2**20
LEGACY_MAGIC = 0x1950A86A20F9469CFC6C
STORAGES = {
    "DoubleStorage": ("F64", 8),
    "FloatStorage": ("F32", 4),
    "HalfStorage": ("F16", 2),
    "BFloat16Storage": ("BF16", 2),
    "LongStorage": ("I64", 8),
    "IntStorage": ("I32", 4),
    "ShortStorage": ("I16", 2),
    "CharStorage": ("I8", 1),
    "ByteStorage": ("U8", 1),
    "BoolStorage": ("BOOL", 1),
}
Place = tuple[str, tuple[int, ...], int, tuple[int, ...] | None]  # dtype, shape, offset, strides


class View(NamedTuple):
    storage: tuple  # ("storage", (dtype, bytes per element), key, device, elements, ...)
    start: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]


# The Python unpickler, because the C one sizes its memo by a number that the file chooses.
class Reader(pickle._Unpickler):
    """Knows the few names that a dict of tensors uses, and resolves none to real code."""

    dispatch = {  # noqa: RUF012
        code: load
        for code, load in pickle._Unpickler.dispatch.items()
        if code != pickle.BYTEARRAY8[0]  # it would allocate whatever the file asks for
    }

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == ("collections", "OrderedDict"):
            return OrderedDict
        if (module, name) == ("torch._utils", "_rebuild_tensor_v2"):
            return lambda *arguments: View(*arguments[:4])
        if (module, name) == ("torch._utils", "_rebuild_parameter"):
            return lambda view, *_: view
        if module == "torch" and name in STORAGES:
            return STORAGES[name]
        raise Damaged(f"Its pickle calls {module}.{name}, and only plain tensors are loaded.")

    def persistent_load(self, pid: Any) -> Any:
        return pid


def list_pickled(file: BinaryIO) -> dict[str, Place]:
    zipped = file.read(2) == b"PK"
    try:
        views, extents = _archive(file) if zipped else _legacy(file)
        return {name: _place(view, *extents[view.storage[2]]) for name, view in views.items()}
    except Damaged:
        raise
    except Exception as error:  # pickle documents that corrupt input may raise anything
        raise Damaged("It is cut short or corrupt.") from error


def _views(state: Any) -> dict[str, View]:
    views = {str(name): view for name, view in state.items() if isinstance(view, View)}
    if not views:
        raise Damaged("It holds no tensors at its top level.")
    return views


def _archive(file: BinaryIO) -> tuple[dict[str, View], dict[str, tuple[int, int]]]:
    """The tensors, and the offset and size of each storage."""
    with zipfile.ZipFile(file) as archive:
        members = {member.filename.partition("/")[2]: member for member in archive.infolist()}
        with archive.open(members["data.pkl"]) as pickled:
            views = _views(Reader(io.BytesIO(pickled.read(LARGEST_PICKLE))).load())
    extents = {}
    for key in {view.storage[2] for view in views.values()}:
        member = members[f"data/{key}"]
        if member.compress_type != zipfile.ZIP_STORED:
            raise Damaged("It has been compressed, which torch.save never does.")
        file.seek(member.header_offset)
        magic, name, extra = struct.unpack("<4s22xHH", file.read(30))
        if magic != b"PK\3\4" or member.file_size != member.compress_size:
            raise Damaged("It is corrupt.")
        extents[key] = (member.header_offset + 30 + name + extra, member.file_size)
    return views, extents


def _legacy(file: BinaryIO) -> tuple[dict[str, View], dict[str, tuple[int, int]]]:
    """The format before torch 1.6: five pickles, then each storage behind its length."""
    with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
        head = io.BytesIO(data[:LARGEST_PICKLE])
        size = len(data)
    if Reader(head).load() != LEGACY_MAGIC:
        raise Damaged("It is not a PyTorch file.")
    _version, _system, state, keys = (Reader(head).load() for _ in range(4))
    views = _views(state)
    lengths = {view.storage[2]: view.storage[4] * view.storage[1][1] for view in views.values()}
    extents, position = {}, head.tell()
    for key in keys:
        extents[key] = (position + 8, lengths[key])
        position += 8 + lengths[key]
    if position > size:
        raise Damaged(f"It has {size:,} bytes, and its header describes {position:,}.")
    return views, extents


def _place(view: View, offset: int, size: int) -> Place:
    dtype, width = view.storage[1]
    shape, strides = tuple(view.shape), tuple(view.strides)
    last = view.start + sum((n - 1) * step for n, step in zip(shape, strides, strict=True))
    sound = (dtype, width) in STORAGES.values() and all(map(is_id, [view.start, *shape, *strides]))
    if not sound or (0 not in shape and (last + 1) * width > size):
        raise Damaged("It is corrupt: a tensor is larger than its storage.")
    contiguous = strides == tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
    return dtype, shape, offset + view.start * width, None if contiguous else strides
