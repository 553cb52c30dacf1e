"""Between Arrow and NumPy by their buffers: `pyarrow.array` and `to_numpy` would import pandas."""

import numpy as np
import pyarrow as pa
from numpy.typing import DTypeLike


def view(buffer: pa.Buffer | bytes | None, dtype: DTypeLike, start: int = 0, count: int = -1) -> np.ndarray:
    """Always read-only, so that a kernel is compiled for one type of array."""
    values = np.frombuffer(b"" if buffer is None else buffer, dtype, count, start * np.dtype(dtype).itemsize)
    values.flags.writeable = False
    return values


def values_of(array: pa.Array, dtype: DTypeLike) -> np.ndarray:
    """The values of a fixed-width array. Those of nulls are arbitrary."""
    return view(array.buffers()[1], dtype, array.offset, len(array))


def flags_of(array: pa.Array) -> np.ndarray:
    """A boolean array that has no nulls."""
    return values_of(array.cast(pa.uint8()), np.bool_)


def to_arrow(values: np.ndarray, present: np.ndarray | None = None) -> pa.Array:
    if values.dtype == np.bool_:
        return to_arrow(values.view(np.uint8), present).cast(pa.bool_())
    validity = None if present is None else pa.py_buffer(np.packbits(present, bitorder="little"))
    buffers = [validity, pa.py_buffer(np.ascontiguousarray(values))]
    return pa.Array.from_buffers(pa.from_numpy_dtype(values.dtype), len(values), buffers)


def repeat_text(text: str, rows: int) -> pa.Array:
    data = text.encode()
    offsets = np.arange(rows + 1, dtype=np.int32) * len(data)
    return pa.Array.from_buffers(pa.string(), rows, [None, pa.py_buffer(offsets), pa.py_buffer(data * rows)])


def columns_of(table: pa.Table) -> dict[str, pa.Array]:
    """Each column in one piece, and the fields of a struct as the columns `parent.field`."""
    while any(map(pa.types.is_struct, table.schema.types)):
        table = table.flatten()
    return {name: whole(column) for name, column in zip(table.column_names, table.columns, strict=True)}


def whole(column: pa.Array | pa.ChunkedArray) -> pa.Array:
    if isinstance(column, pa.Array):
        return column
    return column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()


def offsets_from(lengths: np.ndarray) -> np.ndarray:
    offsets = np.zeros(len(lengths) + 1, np.int64)
    np.cumsum(lengths, out=offsets[1:])
    return offsets
