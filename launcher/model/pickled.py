"""Where the tensors lie in a `torch.save` file, found without reading them or running code."""

import io
import math
import pickle
import zipfile
from collections import OrderedDict
from pathlib import Path
from typing import Any, NamedTuple

from launcher.model.reading import Damaged, is_id

LARGEST_PICKLE = 64 * 2**20
DTYPES = [  # torch's name, its storage class, safetensors' name, bytes
    ("float64", "Double", "F64", 8),
    ("float32", "Float", "F32", 4),
    ("float16", "Half", "F16", 2),
    ("bfloat16", "BFloat16", "BF16", 2),
    ("int64", "Long", "I64", 8),
    ("int32", "Int", "I32", 4),
    ("int16", "Short", "I16", 2),
    ("int8", "Char", "I8", 1),
    ("uint8", "Byte", "U8", 1),
    ("bool", "Bool", "BOOL", 1),
]
BY_DTYPE = {f"torch.{dtype}": (name, size) for dtype, _, name, size in DTYPES}
BY_STORAGE = {f"torch.{storage}Storage": (name, size) for _, storage, name, size in DTYPES}
NOT_PLAIN = "Its pickle is corrupt or calls code, and only plain tensors are loaded."
Place = tuple[str, tuple[int, ...], int, tuple[int, ...] | None]  # dtype, shape, offset, strides


class View(NamedTuple):
    storage: Any
    start: int  # in elements
    shape: tuple[int, ...]
    strides: tuple[int, ...]


def is_legacy(path: Path) -> bool:
    """Whether this is the format before PyTorch 1.6, which torch no longer loads safely."""
    with path.open("rb") as file:
        return path.suffix == ".bin" and file.read(2) != b"PK"


def list_pickled(path: Path) -> dict[str, Place]:
    try:
        places = _legacy(path) if is_legacy(path) else _archive(path)
    except Damaged:
        raise
    except Exception as error:  # pickle documents that corrupt input may raise anything
        raise Damaged("It is cut short or corrupt.") from error
    if not places:
        raise Damaged("It holds no tensors at its top level.")
    return places


def _archive(path: Path) -> dict[str, Place]:
    import torch

    with zipfile.ZipFile(path) as archive:
        if any(member.compress_type for member in archive.infolist()):
            raise Damaged("It has been compressed, which torch.save never does.")
    try:
        tensors = torch.load(path, map_location="meta", weights_only=True)
    except pickle.UnpicklingError as error:
        raise Damaged(NOT_PLAIN) from error
    places, size = {}, path.stat().st_size
    for name, tensor in tensors.items():
        if isinstance(tensor, torch.Tensor):
            # On the meta device, torch notes where each storage lies under this private name.
            offset: Any = tensor.untyped_storage()._checkpoint_offset
            view = View(None, int(tensor.storage_offset()), tuple(tensor.shape), tensor.stride())
            places[str(name)] = _place(view, BY_DTYPE[str(tensor.dtype)], offset, size)
    return places


# The Python unpickler, because the C one sizes its memo by a number that the file chooses.
class _LegacyReader(pickle._Unpickler):
    """Knows the few names that a dict of tensors uses, and resolves none to real code."""

    dispatch = {  # noqa: RUF012
        code: load
        for code, load in pickle._Unpickler.dispatch.items()
        if code != pickle.BYTEARRAY8[0]  # it would allocate whatever the file asks for
    }

    def find_class(self, module: str, name: str) -> Any:
        known = BY_STORAGE | {
            "collections.OrderedDict": OrderedDict,
            "torch._utils._rebuild_tensor_v2": lambda *arguments: View(*arguments[:4]),
            "torch._utils._rebuild_parameter": lambda view, *_: view,
        }
        if f"{module}.{name}" not in known:
            raise Damaged(NOT_PLAIN)
        return known[f"{module}.{name}"]

    def persistent_load(self, pid: Any) -> Any:
        return pid  # ("storage", (dtype, bytes per element), key, device, elements, ...)


def _legacy(path: Path) -> dict[str, Place]:
    """Five pickles, then each storage behind its length."""
    with path.open("rb") as file:
        head = io.BytesIO(file.read(LARGEST_PICKLE))
    *_, tensors, keys = (_LegacyReader(head).load() for _ in range(5))
    views = {str(name): view for name, view in tensors.items() if isinstance(view, View)}
    sizes = {view.storage[2]: view.storage[4] * view.storage[1][1] for view in views.values()}
    extents, end = {}, head.tell()
    for key in keys:
        extents[key] = (end + 8, end := end + 8 + sizes[key])
    if end > path.stat().st_size or any(
        v.storage[1] not in BY_STORAGE.values() for v in views.values()
    ):
        raise Damaged("It is cut short or corrupt.")
    return {name: _place(v, v.storage[1], *extents[v.storage[2]]) for name, v in views.items()}


def _place(view: View, element: tuple[str, int], begin: int, end: int) -> Place:
    dtype, width = element
    shape, strides = tuple(view.shape), tuple(view.strides)
    last = view.start + sum((n - 1) * step for n, step in zip(shape, strides, strict=True))
    sound = all(map(is_id, [view.start, *shape, *strides]))
    if not sound or (0 not in shape and begin + (last + 1) * width > end):
        raise Damaged("It is corrupt: a tensor is larger than its storage.")
    contiguous = strides == tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
    return dtype, shape, begin + view.start * width, None if contiguous else strides
