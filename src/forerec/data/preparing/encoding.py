"""Encoding a spool's rows, and choosing the piece that each goes to."""

import functools
from dataclasses import dataclass

import numpy as np

from forerec.data.batches.rows import Packed, piece_rows, record_type
from forerec.data.encoding.encoder import Encoder
from forerec.data.encoding.hashing import KEEP, REHEARSE, SCATTER, draw
from forerec.data.options import DataOptions
from forerec.data.preparing.dealing import deal
from forerec.data.preparing.holdout import Holdout
from forerec.data.preparing.past import Past
from forerec.data.preparing.scratch import ArrayWriter, Scratch
from forerec.data.preparing.spool import Page, Spool
from forerec.data.preparing.workers import Workers
from forerec.data.readers.cells import Values


@dataclass
class Encoding:
    """Pieces share one numbering: training pieces, validation pieces, then one piece of kept rows.

    The kept rows are an even sample of all rows of the run's chain, for a later run to rehearse.
    """

    encoder: Encoder
    options: DataOptions
    spool: Spool
    valid: Spool  # The rows of the validation files.
    holdout: Holdout
    past_rows: int  # Of the runs that this one goes on from.

    def __post_init__(self) -> None:
        self._record, self._piece_rows = record_type(self.encoder), piece_rows(self.encoder)
        rows = self.spool.rows - self.holdout.rows, self.holdout.rows + self.valid.rows
        self.train_pieces, self.valid_pieces = (-(-each // self._piece_rows) for each in rows)
        self._pieces = range(self.train_pieces + self.valid_pieces + 1)
        self._kept_share = (
            bool(self.options.rehearsal) * self._piece_rows / (self.past_rows + self.spool.rows)
        )

    def run(self, workers: Workers, scratch: Scratch) -> list[tuple[str, list]]:
        """The file and the extents of each hand, in the log's order."""
        ways = [(self._deal_training, page) for page in self.spool.pages]
        ways += [(self._deal_validation, page) for page in self.valid.pages]

        def task(number: int) -> tuple[str, list]:
            (way, page), name = ways[number], f"hand-{number}"
            extents = scratch.once(name, functools.partial(way, page))
            workers.advance(page.rows)
            return name, extents

        return workers.map("encoding rows", task, range(len(ways)))

    def _encode(self, spool: Spool, page: Page, clock: str | None) -> tuple[Packed, Values | None]:
        """A page's rows, and its column `clock`."""
        values, truth = spool.read(page, [*self.encoder.inputs, *([] if clock is None else [clock])])
        block = self.encoder.transform(values, truth, self._record["ids"].base)
        return Packed.pack(block, self._record), None if clock is None else values[clock]

    def _deal_training(self, page: Page, writer: ArrayWriter) -> list:
        packed, clock = self._encode(self.spool, page, self.holdout.column)
        held, seed, size = self.holdout.mask(page, clock), self.options.seed, page.rows
        draws = draw(seed, SCATTER, page.first, size)
        places = (draws * np.where(held, self.valid_pieces, self.train_pieces)).astype(np.int64)
        stays = draw(seed, KEEP, self.past_rows + page.first, size) < self._kept_share
        return self._deal(writer, packed, np.arange(size), places + held * self.train_pieces, stays)

    def _deal_validation(self, page: Page, writer: ArrayWriter) -> list:
        rows = np.arange(page.rows)
        places = self.train_pieces + (page.first + rows) // self._piece_rows
        return deal(writer, self._encode(self.valid, page, None)[0], rows, places, self._pieces)

    def deal_past(self, past: Past, writer: ArrayWriter) -> tuple[int, list]:
        """Offer the earlier run's kept rows, and add some to the training rows. Also gives how many."""
        assert past.kept is not None
        size = past.kept.rows
        packed = Packed.pack(past.kept.sample(size), self._record)
        stays, comes = draw(self.options.seed + past.rows, REHEARSE, 0, 2 * size).reshape(2, -1)
        rows = np.flatnonzero(comes < self.options.rehearsal * self.spool.rows / past.rows)
        places = np.arange(len(rows)) % self.train_pieces
        return len(rows), self._deal(
            writer, packed, rows, places, stays < self._kept_share * past.rows / size
        )

    def _deal(
        self, writer: ArrayWriter, packed: Packed, rows: np.ndarray, places: np.ndarray, stays: np.ndarray
    ) -> list:
        kept = np.flatnonzero(stays)
        places = np.append(places, np.full(len(kept), self._pieces[-1]))
        return deal(writer, packed, np.append(rows, kept), places, self._pieces)
