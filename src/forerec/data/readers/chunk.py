"""What every kind of file gives the reader, and what happens to a bad row."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, Protocol

import numpy as np
import pyarrow as pa

from forerec.data.arrays import to_arrow
from forerec.errors import InputError

# What a column must hold. A time may also be given as a number.
Expected = Literal["any", "dense", "time", "sparse", "list"]
# The bad rows of a chunk, as bool [rows], and a message about the first of them.
Fault = tuple[np.ndarray, str]


@dataclass(frozen=True)
class Chunk:
    """Consecutive rows of one file."""

    origin: str  # Such as "log.csv, line".
    places: np.ndarray  # Each row's line or row number in the file.
    columns: dict[str, pa.Array]

    def where(self, row: int) -> str:
        return f"{self.origin} {self.places[row]}"

    def quote(self, name: str, row: int) -> str:
        """The start of a message about one cell."""
        value = self.columns[name][row]
        shown = "nothing" if not value.is_valid else repr(str(value)[:60])
        return f"{self.where(row)}: column {name!r} holds {shown}"

    def filter(self, keep: np.ndarray) -> "Chunk":
        mask = to_arrow(keep)
        return Chunk(self.origin, self.places[keep], {n: a.filter(mask) for n, a in self.columns.items()})


class BadRows:
    """Refuses the first bad row or, when asked to skip them, counts them all."""

    def __init__(self, skip: bool, remedy: str = " Mend it, or pass --skip-bad-rows.") -> None:
        self.skip, self.remedy, self.count = skip, remedy, 0
        self.first = ""

    def report(self, count: int, first: str) -> None:
        if not self.skip:
            raise InputError(first + self.remedy)
        self.count += count
        self.first = self.first or first


class Source(Protocol):
    """One opened file."""

    path: Path
    names: list[str]
    has_names: bool

    def chunks(self, names: Sequence[str], bad: BadRows, keep_empty: bool) -> Iterator[Chunk]:
        """At least these columns. With `keep_empty`, a line of only separators is a row of missing values."""
