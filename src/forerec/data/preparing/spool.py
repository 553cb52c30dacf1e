"""Parsed rows kept on disk between reading a log and encoding it, so that its text is parsed once.

A column of single values is stored as a page's distinct values and a code for each row. Counting and
encoding then work on the distinct values alone, which in a click log are about a tenth.
"""

from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from forerec.data.arrays import offsets_from
from forerec.data.encoding.hashing import distinct_values
from forerec.data.preparing.scratch import ArrayWriter, Scratch
from forerec.data.readers.cells import Cells, Values
from forerec.data.readers.parsing import TEXT
from forerec.data.readers.targets import Truth

PAGE_BYTES = 48 << 20  # In memory, while its chunks wait to be written.
_NONE = np.empty(0, np.int64)


class Page(NamedTuple):
    """Consecutive rows, stored column by column so that one column reads alone."""

    file: str
    first: int  # The number of its first row in the log.
    rows: int
    extents: np.ndarray  # int64 [columns + 1, 3]. The last has the labels and weights.


def _stored(chunks: Sequence[Values]) -> list[np.ndarray]:
    """Join chunks into keys, numbers, offsets, codes and counts. Empty `numbers` means all NaN."""
    if any(len(chunk.numbers) for chunk in chunks):
        numbers = np.concatenate(
            [c.numbers if len(c.numbers) else np.full(len(c.keys), np.nan) for c in chunks]
        )
    else:
        numbers = np.empty(0)
    if any(chunk.offsets is not None for chunk in chunks):
        bags = [chunk.bags() for chunk in chunks]
        offsets = offsets_from(np.concatenate([np.diff(each.offsets) for each in bags]))
        return [np.concatenate([each.used() for each in bags]), numbers, offsets, _NONE, _NONE]
    keys = np.concatenate([chunk.keys for chunk in chunks])
    if numbers.ndim > 1:
        return [keys, numbers, _NONE, _NONE, _NONE]
    rows, codes, counts = distinct_values(keys, numbers.view(np.int64))
    codes = codes.astype(np.uint16) if len(rows) <= 1 << 16 else codes
    return [keys[rows], numbers[rows] if len(numbers) else numbers, _NONE, codes, counts]


def _values(arrays: Sequence[np.ndarray]) -> Values:
    keys, numbers, offsets, codes, counts = arrays
    if not len(numbers):
        numbers = np.full(len(offsets) - 1 if len(offsets) else len(keys), np.nan)
    if len(codes):
        return Values(keys, numbers, None, codes=codes, counts=counts)
    return Values(keys, numbers, offsets if len(offsets) else None)


def _truth(arrays: Sequence[np.ndarray]) -> Truth:
    return Truth(arrays[0], arrays[1] if len(arrays[1]) else None)


class PageWriter:
    """Writes the pages of one span. `columns` says of each whether its numbers are kept."""

    def __init__(self, writer: ArrayWriter, columns: Mapping[str, bool]) -> None:
        self._writer, self._numeric = writer, columns
        self._chunks: dict[str, list[Values]] = {name: [] for name in columns}
        self._truths: list[Truth] = []
        self._bytes = 0
        self.pages: list[tuple[int, list]] = []  # The rows and extents of each, once flushed.

    def write(self, cells: Mapping[str, Cells], truth: Truth) -> None:
        for name, chunks in self._chunks.items():
            own = cells[name]
            is_text = own.numbers.ndim == 1 and own.kinds.max() >= TEXT and np.isnan(own.numbers).all()
            is_kept = own.offsets is not None or (self._numeric[name] and not is_text)
            chunks.append(Values(own.keys, own.numbers if is_kept else np.empty(0), own.offsets))
            self._bytes += own.keys.nbytes + chunks[-1].numbers.nbytes
        self._truths.append(truth)
        if self._bytes >= PAGE_BYTES:
            self.flush()

    def flush(self) -> None:
        if self._truths:
            extents = [self._writer.put(_stored(chunks)) for chunks in self._chunks.values()]
            labels = np.concatenate([each.labels for each in self._truths])
            weights = np.concatenate([np.empty(0) if w is None else w for _, w in self._truths])
            self.pages.append((len(labels), [*extents, self._writer.put([labels, weights])]))
            self._chunks, self._truths, self._bytes = {name: [] for name in self._chunks}, [], 0


class Spool:
    """The pages of a whole log. Any thread of any rank may read them."""

    def __init__(self, scratch: Scratch, columns: Mapping[str, bool]) -> None:
        self._scratch, self._places = scratch, {name: place for place, name in enumerate(columns)}
        self.numeric = {name for name, numeric in columns.items() if numeric}
        self.pages: list[Page] = []
        self.rows = 0

    def add(self, file: str, pages: Sequence[tuple[int, list]]) -> None:
        """Append the pages that a `PageWriter` wrote to this file."""
        for rows, extents in pages:
            self.pages.append(Page(file, self.rows, rows, np.array(extents, np.int64)))
            self.rows += rows

    def truths(self) -> Iterator[Truth]:
        for page in self.pages:
            yield _truth(*self._scratch.get(page.file, page.extents[-1].tolist()))

    def column(self, name: str) -> Iterator[Values]:
        """Yield one column's values, a page at a time."""
        for page in self.pages:
            yield _values(*self._scratch.get(page.file, page.extents[self._places[name]].tolist()))

    def read(self, page: Page, names: Collection[str]) -> tuple[dict[str, Values], Truth]:
        stored = self._scratch.get(page.file, *page.extents.tolist())
        return {name: _values(stored[self._places[name]]) for name in names}, _truth(stored[-1])
