"""What a run hands on to one that goes on from it, and the rehearsal of old rows among the new.

A small log is best passed over several times, which a chain of daily runs would never do. So a run keeps a
bounded, even sample of all its chain's rows, and the next one mixes a few of them in for each new row.
"""

from dataclasses import dataclass

import numpy as np

from forerec.data.batches.rows import EncodedRows, Packed, RowWriter
from forerec.data.encoding.counts import Counts
from forerec.data.encoding.encoder import Encoder
from forerec.data.encoding.hashing import KEEP, REHEARSE, draw
from forerec.data.options import DataOptions


@dataclass(frozen=True)
class Past:
    encoder: Encoder
    counts: Counts
    rows: int  # Of the whole chain.
    kept: EncodedRows | None


class Keeper:
    """Writes the next sample, which is one piece. Each row of the chain is as likely to be in it."""

    def __init__(self, writer: RowWriter, options: DataOptions, past: Past | None, new_rows: int) -> None:
        self._writer, self._past, self._new_rows = writer, past, new_rows
        self._seed, self._per_row = options.seed, options.rehearsal
        self._first = past.rows if past else 0
        self._share = bool(self._per_row) * writer.piece_rows / (self._first + new_rows)

    def keep(self, block: Packed, first: int) -> None:
        """Offer new rows, from number `first` on."""
        self._write(block, draw(self._seed, KEEP, self._first + first, len(block.records)) < self._share)

    def rehearse(self, train: RowWriter, pieces: int) -> int:
        """Offer the old sample's rows, and add some of them to the training rows. Returns how many."""
        if self._past is None or self._past.kept is None or not self._past.kept.rows:
            return 0
        rows, block = self._past.rows, train.pack(self._past.kept.sample(self._past.kept.rows))
        stays, comes = draw(self._seed + rows, REHEARSE, 0, 2 * len(block.records)).reshape(2, -1)
        self._write(block, stays < self._share * rows / len(block.records))
        chosen = np.flatnonzero(comes < self._per_row * self._new_rows / rows)
        train.write(block, chosen, np.arange(len(chosen)) % pieces)
        return len(chosen)

    def _write(self, block: Packed, chosen: np.ndarray) -> None:
        rows = np.flatnonzero(chosen)
        self._writer.write(block, rows, np.zeros(len(rows), np.int64))
