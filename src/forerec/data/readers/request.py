"""Columns held in memory, such as those of a request, as a chunk."""

from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
import pyarrow as pa
import torch

from forerec.data.arrays import columns_of, whole
from forerec.data.names import find_columns
from forerec.data.readers.chunk import Chunk
from forerec.errors import InputError


def read_request(rows: object, names: Collection[str]) -> Chunk:
    if isinstance(rows, Mapping):
        given = {str(name): values for name, values in rows.items()}
    elif hasattr(rows, "reset_index") and hasattr(rows, "columns"):
        given = _columns_of_pandas(rows, names)
    elif hasattr(rows, "__arrow_c_stream__"):
        given = columns_of(pa.table(rows))
    else:
        raise InputError(
            f"the input must be an Arrow table, a frame or a dict of columns, not {type(rows).__name__}."
        )
    found = find_columns(names, list(given), "the input")
    columns = {name: _as_array(name, given[own]) for name, own in zip(names, found, strict=True)}
    if len(sizes := {len(array) for array in columns.values()}) > 1:
        lengths = ", ".join(f"{name!r} {len(array)}" for name, array in columns.items())
        raise InputError(f"the input's columns differ in length: {lengths}.")
    return Chunk("input row", np.arange(sizes.pop()), columns)


def _columns_of_pandas(frame: Any, names: Collection[str]) -> dict[str, Any]:
    """Arrow would refuse the whole frame for one column of mixed types, even an unused one."""
    levels = {name: frame.index.get_level_values(name) for name in frame.index.names if name is not None}
    given = {str(name): values for name, values in (*levels.items(), *frame.items())}
    for parent in [own for own in given if any(name.startswith(f"{own}.") for name in names)]:
        given = columns_of(pa.table({parent: _as_array(parent, given[parent])})) | given
    return given


def _as_bytes(value: object) -> bytes:
    if isinstance(value, list | tuple | np.ndarray):
        return b"|".join(map(_as_bytes, value))
    if value is None or (isinstance(value, float | np.floating) and not np.isfinite(value)):
        return b""
    return value if isinstance(value, bytes) else str(value).encode(errors="replace")


def _as_array(name: str, values: Any) -> pa.Array:
    if isinstance(values, pa.Array | pa.ChunkedArray):
        return whole(values)
    if isinstance(values, torch.Tensor):
        values = (values.float() if values.dtype == torch.bfloat16 else values).numpy(force=True)
    if isinstance(values, np.ndarray) and values.ndim == 2 and values.shape[1]:  # A vector or a list a row.
        return pa.FixedSizeListArray.from_arrays(_as_array(name, values.ravel()), values.shape[1])
    sized = hasattr(values, "__len__") and getattr(values, "ndim", 1) > 0
    if not sized or isinstance(values, str | bytes | Mapping | set):
        raise InputError(f"column {name!r} must be a list or array with one value a row, not {values!r:.60}.")
    try:
        return whole(pa.array(values))
    except (pa.ArrowException, OverflowError, UnicodeError):  # Mixed types, or integers past 64 bits.
        if hasattr(values, "isna"):  # Pandas has several objects for a missing value.
            values = values.to_numpy(object, na_value=None)
        return pa.array([_as_bytes(value) for value in values], pa.binary())
