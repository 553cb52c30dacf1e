"""Finds the rows of a table that have changed, so that an update need not carry the others."""

import weakref
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from forerec.kernels.jobs import Ints

_COPIED_BYTES = 64 << 20  # From a GPU, at a time.
_SLACK = 1 << 20  # Repeated ids that a log may have before it is worth removing them.


@dataclass(eq=False)
class Mark:
    """A moment in a table's life. While it exists, the table keeps what is needed to compare with it."""

    fingerprints: Ints | None = None  # Of a plain weight's bytes.
    held: Ints | None = None  # The ids of a keyed table that can lose some.
    written: list[Ints] = field(default_factory=lambda: [np.zeros(0, np.int64)])  # Until the next mark.
    pending: int = 0  # The ids in `written` after its first part, which has no repeats.
    following: "Mark | None" = None


class Changes:
    """Of one table's rows on this rank.

    Anything may write to a plain weight, `weight.data` too, so it is compared by fingerprints. That costs a
    pass over its memory. Rows behind a handle change only through forerec, which logs their ids.
    """

    def __init__(self, table: Any) -> None:
        self._table = table
        self._latest: Any = type(None)  # Gives the last mark, weakly: earlier ones keep it alive.

    def mark(self) -> Mark:
        table, mark = self._table, Mark()
        if not table.is_handle:
            mark.fingerprints = _fingerprints(table.stored.detach())
            return mark
        if table.config.expire_after:
            mark.held = table.held_ids()
        if (latest := self._latest()) is not None:
            latest.following = mark
        self._latest = weakref.ref(mark)
        program = table._collection.program()
        program.loggers[program.layout.number[table.spec.name]] = self.note
        return mark

    def since(self, old: Mark, new: Mark) -> torch.Tensor | None:
        """The ascending ids whose rows may have changed, come or gone. `new` must be a mark of just now.

        None if that cannot be told, as after a reset or a load.
        """
        if old.fingerprints is not None and new.fingerprints is not None:
            return self._differing(old.fingerprints, new.fingerprints)
        parts: list[Ints] = [np.zeros(0, np.int64)]
        mark = old
        while mark is not new:
            if mark.following is None:
                return None
            parts, mark = parts + mark.written, mark.following
        if old.held is not None:
            parts.append(old.held[~self._table.holds(torch.from_numpy(old.held)).numpy()])
        return torch.from_numpy(np.unique(np.concatenate(parts)))

    def _differing(self, old: Ints, new: Ints) -> torch.Tensor | None:
        from forerec.kernels.cpu.fingerprints import BLOCK_BYTES

        if old.shape != new.shape:
            return None
        size, starts = self._table.stored[0].nbytes, np.flatnonzero(old != new) * BLOCK_BYTES
        first, last = (
            starts // size,
            np.minimum((starts + BLOCK_BYTES - 1) // size, self._table.spec.rows - 1),
        )
        rows = first[:, None] + np.arange(BLOCK_BYTES // size + 2)
        return torch.from_numpy(np.unique(rows[rows <= last[:, None]]))

    def note(self, ids: Ints) -> bool:
        """Log ids whose rows are being written. Tells whether any mark still wants to know."""
        if (mark := self._latest()) is None:
            return False
        mark.written.append(ids.copy())
        mark.pending += len(ids)
        if mark.pending > len(mark.written[0]) + _SLACK:
            mark.written, mark.pending = [np.unique(np.concatenate(mark.written))], 0
        return True

    def forget(self) -> None:
        """Any row may have changed: no earlier mark leads to a later one."""
        self._latest = type(None)


def _fingerprints(weight: torch.Tensor) -> Ints:
    from forerec.kernels.cpu.fingerprints import fingerprints  # It loads Numba.

    data = weight.contiguous().view(-1).view(torch.uint8)
    return np.concatenate([fingerprints(part.cpu()) for part in data.split(_COPIED_BYTES)])
