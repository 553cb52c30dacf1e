"""Parsed rows kept on disk between reading a log and encoding it, so that its text is parsed once."""

import os
from collections.abc import Collection, Iterator, Mapping
from typing import IO

import numpy as np

from forerec.data.readers.cells import Cells, Values
from forerec.data.readers.parsing import INTEGER, MISSING_KEY, TEXT
from forerec.data.readers.targets import Truth


def _integers(keys: np.ndarray) -> np.ndarray:
    return np.where(keys == MISSING_KEY, np.nan, keys)


class Spool:
    """Arrays of 8-byte items, chunk by chunk and column by column, so that one column reads alone.

    Any number of threads may read.
    """

    def __init__(self, file: IO[bytes], names: Collection[str], numeric: Collection[str]) -> None:
        """Only the numbers of the columns `numeric` are kept."""
        self._file, self.numeric = file, numeric
        self.sizes: list[int] = []  # The rows of each chunk.
        self.rows = 0
        self._columns = {name: index for index, name in enumerate(names)}
        # Per chunk, [column + 1, (position, keys, numbers, offsets)]. The last line has weights and labels.
        self._index: list[np.ndarray] = []

    def write(self, cells: Mapping[str, Cells], truth: Truth) -> None:
        index = np.zeros((len(self._columns) + 1, 4), np.int64)
        for name, column in self._columns.items():
            values = cells[name]
            # A plain integer is its own key, and one NaN stands for a column with no number.
            numbers: np.ndarray | None = values.numbers
            if name not in self.numeric or (values.kinds.max() >= TEXT and np.isnan(values.numbers).all()):
                numbers = np.full(1, np.nan)
            elif values.kinds.max() <= INTEGER and np.array_equal(
                _integers(values.keys), values.numbers, equal_nan=True
            ):
                numbers = None
            index[column] = self._append(values.keys, numbers, values.offsets)
        index[-1] = self._append(truth.weights, truth.labels.ravel(), None)
        self._file.flush()
        self.sizes.append(len(truth.labels))
        self.rows += len(truth.labels)
        self._index.append(index)

    def _append(self, *arrays: np.ndarray | None) -> list[int]:
        return [self._file.tell(), *(0 if a is None else self._file.write(a.data) // 8 for a in arrays)]

    def _read(self, entry: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        position, keys, numbers, offsets = entry
        items = np.empty(keys + numbers + offsets, np.int64)
        os.preadv(self._file.fileno(), [items.data], position)
        return items[:keys], items[keys : keys + numbers].view(np.float64), items[keys + numbers :]

    def truths(self) -> Iterator[Truth]:
        for index, rows in zip(self._index, self.sizes, strict=True):
            weights, labels, _ = self._read(index[-1])
            yield Truth(labels.reshape(rows, -1), weights.view(np.float64) if len(weights) else None)

    def column(self, name: str, numeric: bool = False, width: int | None = None) -> Iterator[Values]:
        """Chunk by chunk. Unless `numeric`, the numbers are only a placeholder of the right length."""
        for index, rows in zip(self._index, self.sizes, strict=True):
            keys, numbers, offsets = self._read(index[self._columns[name]])
            if width is not None:
                numbers = (
                    numbers.reshape(-1, width) if len(numbers) > 1 else np.full((len(keys), width), numbers)
                )
            elif not numeric:
                numbers = np.broadcast_to(np.nan, rows)
            elif not len(numbers):
                numbers = _integers(keys)
            elif len(numbers) == 1:
                numbers = np.full(rows, numbers[0])
            yield Values(keys, numbers, offsets if len(offsets) else None)
