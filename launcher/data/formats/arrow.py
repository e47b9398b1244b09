"""Parquet and Arrow files."""

from collections.abc import Iterator
from typing import Any, BinaryIO

import numpy as np
import pyarrow as pa
from pyarrow import parquet

from launcher.data.formats.rows import DataFile, Row, distinct_names
from launcher.data.limits import check_expansion
from launcher.errors import LaunchError


def arrow_rows(source: DataFile, signature: bytes) -> Iterator[Row]:
    size, number, expanded = source.path.stat().st_size, 0, 0
    try:
        with source.open() as file:
            for batch in _batches(file, signature, source):
                expanded += batch.nbytes
                check_expansion(source.name, size, expanded)
                names = distinct_names(batch.schema.names)
                for cells in zip(*map(_values, batch.columns), strict=True):
                    number += 1
                    yield Row(f"{source.name}:{number}", dict(zip(names, cells, strict=True)))
    except (pa.ArrowException, KeyError, OverflowError, ValueError) as error:
        kind = "Parquet" if signature == b"PAR1" else "Arrow"
        raise LaunchError(f"{source.name}: damaged {kind}: {error} Copy it again.") from None


def _batches(file: BinaryIO, signature: bytes, source: DataFile) -> Iterator[Any]:
    if signature == b"ARRO":
        reader = pa.ipc.open_file(file)
        yield from map(reader.get_batch, range(reader.num_record_batches))
    elif signature != b"PAR1":
        yield from pa.ipc.open_stream(file)
    else:
        with parquet.ParquetFile(file, buffer_size=2**20, pre_buffer=False) as table:
            metadata = table.metadata
            sizes = [metadata.row_group(n).total_byte_size for n in range(table.num_row_groups)]
            stated = max(sum(sizes), 64 * metadata.num_rows)
            check_expansion(source.name, source.path.stat().st_size, stated)
            # A value stored once may stand in every row, so a row can be as large as its group.
            batch_size = min(max(2**27 // max([1, *sizes]), 4), 1024)
            yield from table.iter_batches(batch_size, use_threads=False)


def _values(column: Any) -> list[Any]:
    if pa.types.is_float16(column.type):  # Arrow's own text for these is not the shortest
        halves = column.to_numpy(zero_copy_only=False)
        return [None if np.isnan(half) else float(str(half)) for half in halves]
    # Through text, a float32 0.1 stays 0.1. Widened directly, it is 0.10000000149011612.
    if (as_text := _with_floats_as(pa.string(), column.type)) != column.type:
        column = column.cast(as_text).cast(_with_floats_as(pa.float64(), column.type))
    return list(map(_without_nulls, column.to_pylist(maps_as_pydicts="strict")))


def _with_floats_as(replacement: Any, kind: Any) -> Any:
    """An Arrow type with each float32 in it, at any depth, replaced."""
    if pa.types.is_float32(kind):
        return replacement
    if pa.types.is_struct(kind):
        return pa.struct([f.with_type(_with_floats_as(replacement, f.type)) for f in kind])
    if isinstance(kind, pa.ListType | pa.LargeListType | pa.FixedSizeListType):
        inner = _with_floats_as(replacement, kind.value_type)
        return kind if inner == kind.value_type else pa.large_list(inner)
    return kind


def _without_nulls(value: Any) -> Any:
    """Arrow gives every record the fields of all the others, such as each tool's arguments."""
    if isinstance(value, dict):
        return {str(key): _without_nulls(item) for key, item in value.items() if item is not None}
    if isinstance(value, list):
        return [_without_nulls(item) for item in value]
    return None if value != value else value  # NaN is how pandas leaves a cell empty
