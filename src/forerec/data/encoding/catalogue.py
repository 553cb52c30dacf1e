"""The items that a next-item model can recommend. Item n has row n + 1, and row 0 is for unknown ones."""

import functools
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Self

import numpy as np
import pyarrow as pa

from forerec.data.arrays import offsets_from, to_arrow, view
from forerec.data.encoding.records import CatalogueRecord
from forerec.data.readers.cells import IdLists

HISTORY, ITEM = "history", "item"  # The model's one input, and its feature and table.


@dataclass(frozen=True)
class Catalogue:
    log: CatalogueRecord
    ids: pa.Array  # large_string [items], as they were first written.
    events: np.ndarray  # int64 [items]

    def __len__(self) -> int:
        return len(self.events)

    def arrays(self) -> dict[str, np.ndarray]:
        _, offsets, text = self.ids.buffers()
        ends = view(offsets, np.int64, 0, len(self) + 1)
        return {
            "items.ends": ends,
            "items.text": view(text, np.uint8, 0, ends[-1]),
            "items.events": self.events,
        }

    @classmethod
    def from_arrays(cls, log: CatalogueRecord, arrays: Mapping[str, np.ndarray], items: int) -> Self:
        buffers = [None, *(pa.py_buffer(arrays[f"items.{name}"]) for name in ("ends", "text"))]
        (ids := pa.Array.from_buffers(pa.large_string(), items, buffers)).validate(full=True)
        return cls(log, ids, arrays["items.events"].reshape(items))

    def written(self, rows: np.ndarray) -> pa.Array:
        """The ids of these rows, as integers if the log had them so, and else as text."""
        return self.ids.take(to_arrow(rows - 1)).cast(pa.type_for_alias(self.log.id_type))

    @functools.cached_property
    def _by_popularity(self) -> np.ndarray:
        return np.argsort(-self.events, kind="stable") + 1

    @functools.cached_property
    def log_shares(self) -> np.ndarray:
        """By row, the logarithm of the item's share of all events."""
        return np.append(-np.inf, np.log(self.events / self.events.sum())).astype(np.float32)

    def most_popular(self, barred: IdLists, k: int) -> np.ndarray:
        """For each bag, the rows of the k most popular items that are not in it, [bags, k], or else -1."""
        lengths, users = np.diff(barred.offsets), np.arange(len(barred.offsets) - 1)
        starts = offsets_from(sizes := np.minimum(lengths + k, len(self)))
        owners = users.repeat(sizes)
        rows = self._by_popularity[np.arange(starts[-1]) - starts[owners]]
        free = ~np.isin(owners << 32 | rows, users.repeat(lengths) << 32 | barred.used())
        places = (before := offsets_from(free))[:-1] - before[starts[owners]]
        chosen, best = free & (places < k), np.full((len(users), k), -1)
        best[owners[chosen], places[chosen]] = rows[chosen]
        return best
