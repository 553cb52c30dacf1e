"""What one pass over a log learns of its columns, in bounded memory."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa

from forerec.data.arrays import decoded, is_list, text_bytes
from forerec.data.encoding.hashing import SAMPLE, draw
from forerec.data.readers.cells import Cells
from forerec.data.readers.chunk import Chunk
from forerec.data.readers.compounds import SEPARATORS, held_characters
from forerec.data.readers.parsing import INTEGER, KINDS, MISSING, TEXT
from forerec.data.readers.reader import Parsed
from forerec.data.readers.respelling import as_text

_SAMPLE_ROWS, _SAMPLE_CELLS = 1 << 17, 1 << 23


@dataclass
class ColumnSurvey:
    """The kinds of its cells, over all rows: a held-out row must be encoded too."""

    kinds: np.ndarray = field(default_factory=lambda: np.zeros(KINDS, np.int64))
    first: dict[int, str] = field(default_factory=dict)  # By kind, the start of a message about such a cell.
    is_list: bool = False
    constant: bool = True
    steps: int = 0  # Rows whose integer is one more than in the row above.
    unused_separators: str = SEPARATORS  # Those that no cell holds, if it is a column of lists.
    _last: int | None = None

    def add(self, chunk: Chunk, name: str, cells: Cells) -> None:
        kinds = np.array([np.count_nonzero(cells.kinds == kind) for kind in range(KINDS)])
        self.kinds += kinds
        for kind in np.flatnonzero(kinds).tolist():
            if kind not in self.first:
                self.first[kind] = chunk.quote(name, int(np.argmax(cells.kinds == kind)))
        keys = cells.keys
        self.is_list |= cells.offsets is not None
        if self.is_list:
            self._note_separators(decoded(chunk.columns[name]))
        elif kinds[TEXT]:
            self.unused_separators = ""  # Its cells are not searched, so they may hold any.
        if len(keys):
            self.constant = self.constant and self._last in (None, keys[0]) and bool((keys == keys[0]).all())
            if kinds[INTEGER] and not kinds[TEXT]:
                self.steps += int(np.count_nonzero(np.diff(keys) == 1)) + (self._last == int(keys[0]) - 1)
            self._last = int(keys[-1])

    def _note_separators(self, array: pa.Array) -> None:
        text = as_text(array.flatten() if is_list(array.type) else array)
        if text is not None and len(text):
            held = held_characters(text, self.unused_separators)
            if " " in self.unused_separators and (text_bytes(text) - np.uint8(ord("A")) < 26).any():
                held += " "  # These may be names, and a new name may have a space.
            self.unused_separators = "".join(each for each in self.unused_separators if each not in held)

    @property
    def present(self) -> int:
        return int(self.kinds.sum() - self.kinds[MISSING])


class Survey:
    """Also keeps an even sample of the rows' numbers and labels, which chunking does not affect."""

    def __init__(self, names: Collection[str], widths: Mapping[str, int], seed: int) -> None:
        """`widths` has the length of each column that holds vectors."""
        self._widths = widths
        self.columns = {name: ColumnSurvey() for name in names}
        self.rows = 0
        self._seed = seed
        self._capacity, self._share = (
            min(_SAMPLE_ROWS, _SAMPLE_CELLS // (sum(widths.get(name, 1) for name in names) + 2)),
            1.0,
        )
        self._parts: list[np.ndarray] = []  # [each column's numbers + labels + draws, rows]

    def add(self, parsed: Parsed, labels: np.ndarray) -> None:
        for name, column in self.columns.items():
            column.add(parsed.chunk, name, parsed.cells[name])
        draws = draw(self._seed, SAMPLE, self.rows, len(labels))
        self.rows += len(labels)
        chosen = np.flatnonzero(draws < self._share)
        numbers = [parsed.cells[name].numbers[chosen].T for name in self.columns]
        self._parts.append(np.vstack([*numbers, labels[chosen], draws[chosen]]))
        while sum(part.shape[1] for part in self._parts) > self._capacity:
            self._share /= 2
            self._parts = [np.hstack([part[:, part[-1] < self._share] for part in self._parts])]

    def sample(self) -> tuple[dict[str, np.ndarray], np.ndarray]:
        """Each column's numbers, which for vectors are [width, rows], and the labels."""
        lines, numbers, first = np.ascontiguousarray(np.hstack(self._parts)), {}, 0
        for name in self.columns:
            width = self._widths.get(name)
            numbers[name] = lines[first] if width is None else lines[first : first + width]
            first += width or 1
        return numbers, lines[-2]
