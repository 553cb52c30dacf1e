"""A label column in any of its usual spellings, as zeros and ones."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from forerec.data.arrays import flags_of
from forerec.data.readers.cells import Cells
from forerec.data.readers.chunk import Chunk
from forerec.data.readers.parsing import FRACTION, INTEGER, TEXT
from forerec.errors import InputError

_WORDS = {1.0: r"(?i)^\s*(yes|y|t)\s*$", 0.0: r"(?i)^\s*(no|n|f)\s*$"}


class Labels:
    """Reads one stream's labels, in which the negative class is 0 or -1 but not both."""

    def __init__(self, name: str, positive_from: float | None) -> None:
        self.name, self.positive_from = name, positive_from
        self._negatives: set[int] = set()

    def read(self, chunk: Chunk, cells: Cells) -> np.ndarray:
        """float32 [rows], NaN where a row has no label that can be read."""
        numbers = cells.numbers
        if self.positive_from is not None:
            # In float32, so that a 3.3 stored as such is not below 3.3.
            with np.errstate(over="ignore"):
                positive = numbers.astype(np.float32) >= np.float32(self.positive_from)
            positive = np.where(cells.kinds == FRACTION, positive, numbers >= self.positive_from)
            return np.where(np.isnan(numbers), np.nan, positive).astype(np.float32)
        for negative in (0, -1):
            if negative not in self._negatives and (rows := np.flatnonzero(numbers == negative)).size:
                self._negatives.add(negative)
                if len(self._negatives) > 1:
                    raise InputError(
                        f"{chunk.quote(self.name, rows[0])}, and other rows hold {-1 - negative}, so the "
                        "label is not binary. Pass --positive-from X to make it (value >= X)."
                    )
        labels = np.where((cells.kinds == INTEGER) & (np.abs(numbers) <= 1), numbers > 0, np.nan)
        if (text := cells.kinds == TEXT).any():
            array = chunk.columns[self.name].cast(pa.binary())
            for value, pattern in _WORDS.items():
                labels[text & flags_of(pc.match_substring_regex(array, pattern))] = value
        return labels.astype(np.float32)

    def explain(self, chunk: Chunk, cells: Cells, row: int) -> str:
        cell = chunk.quote(self.name, row)
        if self.positive_from is not None:
            return f"{cell}, but --positive-from needs a number in every row."
        hint = "" if np.isnan(cells.numbers[row]) else " --positive-from X makes it (value >= X)."
        return f"{cell}, but a label is binary: 0/1, -1/1, true/false or yes/no.{hint}"
