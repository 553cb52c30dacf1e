"""What lies behind a cache: the rows that were written, as records of bytes."""

import abc
from collections.abc import Iterator

import numpy as np
import torch

from forerec.kernels.cpu import zeros
from forerec.kernels.jobs import Ints
from forerec.storage.places import Places


class Backing(abc.ABC):
    """Its caller keeps threads apart. The keys of one call are distinct."""

    places: Places

    @abc.abstractmethod
    def read(self, places: Ints, keys: Ints) -> np.ndarray:
        """The records, uint8 [rows, bytes], of these keys, which are at these places."""

    @abc.abstractmethod
    def write(self, keys: Ints, records: np.ndarray) -> None:
        """From now on, reading these keys gives these records."""

    @abc.abstractmethod
    def _vacate(self, places: Ints) -> None: ...

    @property
    def disk_bytes(self) -> int:
        return 0

    def discard(self, low: int, high: int) -> None:
        for keys, places in self.places.between(low, high):
            if len(keys):
                self.places.set(keys, -1)
                self._vacate(places)

    def written(self, low: int, high: int, at_most: int) -> Iterator[Ints]:
        """The written keys from `low` to `high`, ascending within batches that lie close together."""
        for keys, places in self.places.between(low, high):
            keys = keys[places.argsort()]
            for start in range(0, len(keys), at_most):
                yield np.sort(keys[start : start + at_most])


def _zeroed(size: int) -> np.ndarray:
    return zeros((size,), torch.uint8).numpy()


class HostBacking(Backing):
    """Records in host memory, packed in the order of their first writing, so untouched rows cost nothing."""

    def __init__(self, keys: int, size: int) -> None:
        self.places = Places(keys, _zeroed)
        self._records = _zeroed(keys * size).reshape(keys, size)
        self._used, self._free = 0, np.empty(0, np.int64)

    def read(self, places: Ints, keys: Ints) -> np.ndarray:
        return self._records.take(places, 0)

    def write(self, keys: Ints, records: np.ndarray) -> None:
        places = self.places.get(keys)
        new = np.flatnonzero(places < 0)
        reused, self._free = self._free[: len(new)], self._free[len(new) :]
        places[new] = np.append(reused, self._used + np.arange(len(new) - len(reused)))
        self._used += len(new) - len(reused)
        self.places.set(keys[new], places[new])
        self._records[places] = records

    def _vacate(self, places: Ints) -> None:
        self._free = np.append(self._free, places)
