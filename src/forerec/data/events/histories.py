"""Batches of users' histories, from which a model recommends."""

import contextlib
import tempfile
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa
import torch

from forerec.data.arrays import offsets_from
from forerec.data.encoding.batch import Batch, Block, Slicing
from forerec.data.encoding.catalogue import ITEM
from forerec.data.encoding.encoder import Encoder
from forerec.data.encoding.written import common_type
from forerec.data.events.grouping import Events, Users, event_reader
from forerec.data.options import STRICT, ReadOptions
from forerec.data.readers.cells import IdLists
from forerec.data.readers.files import Paths, list_files
from forerec.data.readers.spellings import Spellings
from forerec.data.readers.tally import Tally
from forerec.paths import Location
from forerec.tasks import Draws

USERS = 1024  # In a batch that is only scored.


@dataclass
class Histories(Batch):
    """`sparse` has each user's latest known items, oldest first. Bags hold the items' rows."""

    had: IdLists | None = None  # To score: all of each user's known items.
    wanted: IdLists | None = None  # To measure: the items that came next, with 0 for each unknown one.
    draws: Draws | None = None  # To train.


def batch_of(items: IdLists, total: int) -> Histories:
    rows = len(items.offsets) - 1
    batch = Block(np.empty((rows, 0), np.float32), np.empty((rows, 0), np.int64), [items], None)
    return Histories(torch.empty(rows, 0), batch.to_batch([ITEM], total).sparse, None, total)


def to_score(items: IdLists, context: int, total: int, wanted: IdLists | None = None) -> Histories:
    """From whole histories, in which 0 is an unknown item."""
    had = items.where(items.used() > 0)
    ends = had.offsets[1:]
    batch = batch_of(IdLists.of_runs(had.values, np.maximum(had.offsets[:-1], ends - context), ends), total)
    batch.had, batch.wanted = had, wanted
    return batch


def in_batches(
    items: IdLists, wanted: IdLists | None, context: int, rank: int, world_size: int
) -> Iterator[Histories]:
    """This rank's slice of each global batch."""
    users, slicing = np.arange(len(items.offsets) - 1), Slicing(USERS, rank, world_size)
    for every in np.split(users, users[USERS::USERS]) if len(users) else ():
        own = every[slicing.own(len(every))]
        yield to_score(items.take(own), context, len(every), None if wanted is None else wanted.take(own))


class HistoryStream:
    """The users of some files of events, in the order of their keys. Making it checks the files' columns.

    To be measured, a user needs events in the files `later`. Where `measured` and there are none,
    the last of two or more events is held out. `take` gives the users' ids as they were written.
    """

    def __init__(
        self,
        encoder: Encoder,
        paths: Paths,
        later: Sequence[Location] = (),
        *,
        measured: bool,
        rank: int = 0,
        world_size: int = 1,
        reading: ReadOptions = STRICT,
    ) -> None:
        self._encoder, self._log, self._measured = encoder, encoder.catalogue.log, measured
        self._rank, self._world_size, self._has_later = rank, world_size, bool(later)
        self.tally = Tally(reading.skip_bad_rows)
        spellings = Spellings(self._log.spellings, encoder.options.date_format, "text")
        self._readers = [
            event_reader(list_files(files), self._log, spellings, self.tally, reading.encoding, timed)
            for files, timed in ((paths, True), (later, False))
            if files
        ]
        self._waiting: deque[pa.Array] = deque()
        self.events = self.unknown = self.users = 0  # So far, over all ranks.

    def take(self) -> pa.Array:
        """Of all ranks, for the earliest batch whose ids have not been taken."""
        return self._waiting.popleft()

    def __iter__(self) -> Iterator[Histories]:
        with contextlib.ExitStack() as stack:
            folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="forerec-")))
            events = stack.enter_context(Events(folder, self._log, keep_users=not self._measured))
            for reader in self._readers:
                for parsed in reader:
                    events.add(parsed)
            self.events, kind = events.rows, pa.type_for_alias(common_type(events.user_kinds))
            for users in events.by_user():
                items, wanted = self._split(users) if self._measured else (users.items, None)
                items, count = self._rows_of(items), len(items.offsets) - 1
                self.users, self.unknown = self.users + count, self.unknown + int((items.values == 0).sum())
                if not self._measured:
                    self._waiting += (
                        users.written[at : at + USERS].cast(kind) for at in range(0, count, USERS)
                    )
                wanted = None if wanted is None else self._rows_of(wanted)
                yield from in_batches(
                    items, wanted, self._encoder.options.context, self._rank, self._world_size
                )

    def _rows_of(self, keys: IdLists) -> IdLists:
        return IdLists(
            keys.offsets, self._encoder.transforms[0].apply(keys.values, np.empty_like(keys.values))
        )

    def _split(self, users: Users) -> tuple[IdLists, IdLists]:
        """The histories of the users who can be measured, and the distinct items that came next."""
        offsets, keys = users.items
        starts, ends = offsets[:-1], offsets[1:]
        cuts = starts + users.timed if self._has_later else np.maximum(ends - 1, starts + 1)
        starts, cuts, ends = (each[cuts < ends] for each in (starts, cuts, ends))
        wanted = IdLists.of_runs(keys, cuts, ends)
        owners = np.arange(len(cuts)).repeat(ends - cuts)
        owners, values = np.unique(np.stack([owners, wanted.values]), axis=1)
        distinct = IdLists(offsets_from(np.bincount(owners, minlength=len(cuts))), values.copy())
        return IdLists.of_runs(keys, starts, cuts), distinct
