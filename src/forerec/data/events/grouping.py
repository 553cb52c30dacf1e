"""Reading events in any order, and giving them back by user and time. Arrow sorts them on disk."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from forerec.data.arrays import to_arrow, values_of, whole
from forerec.data.encoding.hashing import hash_keys
from forerec.data.encoding.records import CatalogueRecord
from forerec.data.encoding.transforms import single_keys, to_seconds
from forerec.data.encoding.written import as_written
from forerec.data.readers.cells import IdLists
from forerec.data.readers.chunk import Expected
from forerec.data.readers.compounds import Compounds
from forerec.data.readers.files import File
from forerec.data.readers.parsing import INTEGER
from forerec.data.readers.reader import Parsed, Parser, Reader
from forerec.data.readers.spellings import Spellings
from forerec.data.readers.tally import Tally
from forerec.errors import writing

PIECE_EVENTS = 1 << 22  # About so many are sorted at a time.
_ORDER = ("user", "time", "tick", "number")  # `tick` tells apart integers that are one time in float64.
_SCHEMA = pa.schema(
    {"user": pa.int64(), "time": pa.float64(), "tick": pa.int64(), "number": pa.int64(), "item": pa.int64()}
).append(pa.field("written", pa.large_string()))


def event_reader(
    files: Sequence[File],
    log: CatalogueRecord,
    spellings: Spellings,
    tally: Tally,
    encoding: str | None,
    timed: bool = True,
) -> Reader:
    """A row that lacks its user, its item or, if `timed`, its time is a bad one."""
    expected: dict[str, Expected] = {log.user: "sparse", log.item: "sparse"}
    if timed:
        expected[log.time] = "time"
    parser = Parser(expected, None, spellings, Compounds(), tally, required=True)
    return Reader(files, parser, log.columns, (), encoding)


class Users(NamedTuple):
    """Some users, with all their events."""

    items: IdLists  # The keys of each one's items, oldest first.
    timed: np.ndarray  # int64 [users]: how many of those had a time. The others come last.
    keys: np.ndarray  # int64 [users]
    written: pa.Array  # Each one's id, if these were kept.


class Events:
    """Context manager. Events of one time keep the order in which they were added."""

    def __init__(self, folder: Path, log: CatalogueRecord, keep_users: bool = False) -> None:
        """`folder` is an empty one for temporary files."""
        self._folder, self._log, self._keep_users = folder, log, keep_users
        self.rows = 0
        self.user_kinds: set[str] = set()

    def __enter__(self) -> "Events":
        self._sink = pa.OSFile(str(self._folder / "events"), "w")
        self._writer = pa.ipc.new_stream(self._sink, _SCHEMA)
        return self

    def __exit__(self, *details: object) -> None:
        self._sink.close()

    def add(self, parsed: Parsed) -> None:
        log, cells, rows = self._log, parsed.cells, len(parsed.chunk.places)
        times, ticks = np.full(rows, np.inf), np.zeros(rows, np.int64)
        if (clock := cells.get(log.time)) is not None:
            times, ticks = to_seconds(clock.numbers), np.where(clock.kinds == INTEGER, clock.keys, 0)
        written = pa.nulls(rows, pa.large_string())
        if self._keep_users:
            written, kind = as_written(parsed.chunk.columns[log.user])
            self.user_kinds.add(kind)
        numbers = np.arange(self.rows, self.rows + rows)
        columns = single_keys(cells[log.user]), times, ticks, numbers, single_keys(cells[log.item])
        with writing(self._folder):
            self._writer.write_batch(pa.record_batch([*map(to_arrow, columns), written], _SCHEMA))
        self.rows += rows

    def by_user(self) -> Iterator[Users]:
        for table in self._pieces():
            order = pc.sort_indices(table, [(name, "ascending") for name in _ORDER])
            users, times, items = (
                values_of(whole(table[name].take(order)), kind)
                for name, kind in (("user", np.int64), ("time", np.float64), ("item", np.int64))
            )
            starts = np.flatnonzero(np.append(True, users[1:] != users[:-1]))
            timed = np.add.reduceat(np.isfinite(times), starts, dtype=np.int64)
            written = whole(table["written"].take(order.take(to_arrow(starts))))
            yield Users(IdLists(np.append(starts, len(users)), items), timed, users[starts], written)

    def _pieces(self) -> Iterator[pa.Table]:
        self._writer.close()
        self._sink.close()
        with pa.OSFile(str(self._folder / "events")) as file:
            batches, count = pa.ipc.open_stream(file), -(-self.rows // PIECE_EVENTS)
            if count == 1:
                yield batches.read_all()
                return
            from pyarrow import dataset  # It imports pandas, which a small log is spared.

            with writing(self._folder):
                dataset.write_dataset(
                    (_with_piece(batch, count) for batch in batches),
                    self._folder / "pieces",
                    schema=_SCHEMA.append(pa.field("piece", pa.int64())),
                    format="ipc",
                    partitioning=["piece"],
                    use_threads=False,
                    max_partitions=count,
                    max_open_files=512,
                    min_rows_per_group=4096,
                )
        for piece in sorted((self._folder / "pieces").iterdir(), key=lambda path: int(path.name)):
            yield dataset.dataset(piece, format="ipc").to_table()


def _with_piece(batch: pa.RecordBatch, count: int) -> pa.RecordBatch:
    hash_keys(values_of(batch["user"], np.int64), count, pieces := np.empty(len(batch), np.int64))
    return batch.append_column("piece", to_arrow(pieces))
