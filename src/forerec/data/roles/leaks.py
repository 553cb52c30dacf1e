"""Finding a column that gives the label away, such as the time spent on a page after a click."""

from collections.abc import Mapping

import numpy as np

from forerec.data.readers.cells import Cells
from forerec.data.readers.parsing import MISSING_KEY

_CLASS_ROWS = 1024  # At most so many rows of each class are kept.
_MIN_CLASS_ROWS = 20
_ERRORS = 0.01  # A column that is wrong for at most this share of each class gives the label away.


def _one_key_a_row(cells: Cells, rows: np.ndarray) -> np.ndarray:
    """A list is stood for by its first id."""
    if cells.offsets is None:
        return cells.keys[rows]
    starts, keys = cells.offsets[rows], np.full(len(rows), MISSING_KEY)
    filled = cells.offsets[rows + 1] > starts
    keys[filled] = cells.keys[starts[filled]]
    return keys


class LeakSample:
    """An even sample of each class, however rare it is, with the keys and numbers of every column."""

    def __init__(self, names: list[str]) -> None:
        self._names = names
        self._limits = np.ones(2)  # Of each class, the draw below which a row is kept.
        self._draws, self._labels = np.empty(0), np.empty(0, bool)
        self._keys, self._numbers = np.empty((len(names), 0), np.int64), np.empty((len(names), 0))

    def add(self, cells: Mapping[str, Cells], labels: np.ndarray, draws: np.ndarray) -> None:
        """`draws` has a random number in [0, 1) for each row."""
        positive = labels > 0
        rows = np.flatnonzero((draws < self._limits[positive.astype(int)]) & ~np.isnan(labels))
        all_draws, all_labels = np.append(self._draws, draws[rows]), np.append(self._labels, positive[rows])
        for label in (0, 1):
            if len(own := all_draws[all_labels == label]) > _CLASS_ROWS:
                self._limits[label] = min(self._limits[label], np.partition(own, _CLASS_ROWS)[_CLASS_ROWS])
        kept = all_draws < self._limits[all_labels.astype(int)]
        old, rows = kept[: len(self._draws)], rows[kept[len(self._draws) :]]
        self._draws, self._labels = all_draws[kept], all_labels[kept]
        shape = len(self._names), len(rows)
        keys = np.array([_one_key_a_row(cells[name], rows) for name in self._names], np.int64).reshape(shape)
        numbers = np.array([cells[name].numbers[rows] for name in self._names]).reshape(shape)
        self._keys = np.hstack([self._keys.compress(old, 1), keys])
        self._numbers = np.hstack([self._numbers.compress(old, 1), numbers])

    def leaks(self) -> list[str]:
        """The columns that alone tell nearly every row's label: by their value, or by a threshold."""
        labels = self._labels
        if min(labels.sum(), (~labels).sum()) < _MIN_CLASS_ROWS:
            return []
        return [
            name
            for name, keys, numbers in zip(self._names, self._keys, self._numbers, strict=True)
            if _values_tell(keys, labels) or _threshold_tells(numbers, labels)
        ]


def _values_tell(keys: np.ndarray, labels: np.ndarray) -> bool:
    """Values that occur once count as one value, since each alone would be right by definition."""
    _, groups, counts = np.unique(keys, return_inverse=True, return_counts=True)
    groups = np.where(counts[groups] > 1, groups, len(counts))
    guesses = (2 * np.bincount(groups, labels) > np.bincount(groups))[groups]
    return bool(max(np.mean(~guesses[labels]), np.mean(guesses[~labels])) <= _ERRORS)


def _threshold_tells(numbers: np.ndarray, labels: np.ndarray) -> bool:
    missing = np.isnan(numbers)
    for stand_in in (-np.inf, np.inf) if missing.any() else (0,):
        filled = np.where(missing, stand_in, numbers)
        classes = np.sort(filled[labels]), np.sort(filled[~labels])
        for low, high in (classes, classes[::-1]):
            if low[-1 - int(_ERRORS * len(low))] < high[int(_ERRORS * len(high))]:
                return True
    return False
