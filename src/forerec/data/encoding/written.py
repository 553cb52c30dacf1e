"""Ids as a log wrote them. A vocabulary holds only their keys."""

import numpy as np
import pyarrow as pa

from forerec.data.arrays import decoded, is_list, to_arrow
from forerec.data.encoding.hashing import KeyCounter
from forerec.data.readers.binary import is_binary, spell_out

TEXT = "string"


def as_written(array: pa.Array) -> tuple[pa.Array, str]:
    """A column of one id a row as text, and the name of its type, which is `TEXT` unless it has integers."""
    array = decoded(array.flatten() if is_list(array.type) else array)
    kind = str(array.type) if pa.types.is_integer(array.type) else TEXT
    return (spell_out(array) if is_binary(array.type) else array).cast(pa.large_string()), kind


def common_type(kinds: set[str]) -> str:
    return (
        next(iter(kinds)) if len(kinds) == 1 else TEXT if kinds & {TEXT, "uint64"} or not kinds else "int64"
    )


class WrittenIds:
    """Counts ids, and keeps the first spelling of each."""

    def __init__(self) -> None:
        self._counter = KeyCounter(1 << 30)
        self._texts: list[pa.Array] = [pa.nulls(0, pa.large_string())]
        self.kinds: set[str] = set()  # Of the columns that they came in.

    def add(self, keys: np.ndarray, column: pa.Array) -> None:
        before = len(self._counter.result()[0])
        self._counter.add(keys)
        fresh = np.flatnonzero(np.isin(keys, self._counter.result()[0][before:]))
        firsts = fresh[np.sort(np.unique(keys[fresh], return_index=True)[1])]
        text, kind = as_written(decoded(column).take(to_arrow(firsts)))
        self._texts.append(text)
        self.kinds.add(kind)

    def result(self) -> tuple[np.ndarray, np.ndarray, pa.Array]:
        """Keys, counts and text, the most frequent first. The order of the rows does not affect theirs."""
        keys, counts = self._counter.result()
        order = np.lexsort((keys, -counts))
        return keys[order], counts[order], pa.concat_arrays(self._texts).take(to_arrow(order))
