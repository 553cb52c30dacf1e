"""From a column's values to the rows of a feature's table."""

import numpy as np

from forerec.data.encoding.hashing import count_keys, empty_index, hash_keys, look_up
from forerec.data.encoding.scaling import find_buckets
from forerec.data.readers.cells import Values
from forerec.data.readers.parsing import MISSING_KEY
from forerec.data.schema import FeatureKind

NO_DATA = np.empty(0, np.int64)


def to_seconds(numbers: np.ndarray) -> np.ndarray:
    """Times since 1970 in seconds, milliseconds, microseconds or nanoseconds, told apart by size."""
    size = np.abs(numbers)
    return numbers / np.where(size < 1e11, 1, np.where(size < 1e14, 1e3, np.where(size < 1e17, 1e6, 1e9)))


def single_keys(values: Values) -> np.ndarray:
    """One key a row, of a column whose lists, if it has them, hold at most one id."""
    if values.offsets is None:
        return values.keys
    keys = np.full(len(values.numbers), MISSING_KEY)
    keys[np.diff(values.offsets) > 0] = values.keys
    return keys


class Transform:
    """`data` is a vocabulary's keys, most frequent first, or the edges of buckets.

    Row 0 is for rare and unseen values in a vocabulary, and for missing ones in a bucket, hour or weekday.
    """

    def __init__(self, kind: FeatureKind, data: np.ndarray = NO_DATA, hash_rows: int = 0) -> None:
        self.kind, self.data = kind, data
        sizes = {"vocabulary": len(data) + 1, "bucket": len(data) + 2, "hour": 25, "weekday": 8}
        self.rows = hash_rows if kind == "hashed" else sizes[kind]
        if data.ndim != 1 or data.dtype != (np.float32 if kind == "bucket" else np.int64) or self.rows < 1:
            raise ValueError(f"not the data of a {kind} feature")
        if kind == "vocabulary":
            self._slots = empty_index(len(data))
            self.data = np.empty_like(data)
            count_keys(data, self._slots, self.data, np.empty_like(data), 0)

    @property
    def takes_keys(self) -> bool:
        """Otherwise it takes numbers: for a time, seconds."""
        return self.kind in ("vocabulary", "hashed")

    def apply(self, values: np.ndarray, out: np.ndarray) -> np.ndarray:
        if self.kind == "vocabulary":
            look_up(values, self._slots, self.data, out)
        elif self.kind == "hashed":
            hash_keys(values, self.rows, out)
        elif self.kind == "bucket":
            find_buckets(values, self.data, out)
        else:  # 1970 began on a Thursday.
            cycle = values // 3600 % 24 if self.kind == "hour" else (values // 86_400 + 3) % 7
            out[:] = np.where(np.isnan(cycle), 0, cycle + 1)
        return out
