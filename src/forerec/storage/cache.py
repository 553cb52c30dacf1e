"""A cache's slots: which rows are in them, and the pins that keep them there."""

import threading
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from forerec.kernels.cpu.slots import SlotIndex
from forerec.kernels.jobs import Ints

_POLL = 0.01  # Seconds between looks at whether a wait for room is still wanted.


@dataclass(eq=False)
class Lease:
    """Pins taken ahead of time. The cache may revoke them, which sets `slots` to None."""

    cache: "Cache"
    slots: Ints | None
    uploaded: Any = None  # The slots, as a tensor on the device.
    ready: Any = None  # The mark after which that tensor and the rows are there.

    def release(self) -> None:
        with self.cache.using:
            self.cache.revoke(self)


class Cache:
    """Three locks, always taken in this order:

    `using` is held while a kernel works on slots, and to revoke pins. `filling` is held while rows come
    in or go out, so a row that is missing cannot change on its way in. The last guards the index for
    moments, so a step whose rows are all here never waits for the disk.

    `swap(slots, leaving keys, which are dirty, coming keys)` moves the rows.
    """

    def __init__(self, capacity: int, swap: Callable[[Ints, Ints, np.ndarray, Ints], None]) -> None:
        self.using, self.filling, self._lock = threading.RLock(), threading.RLock(), threading.Condition()
        self.index, self._swap = SlotIndex(capacity), swap
        self._leases: list[Lease] = []
        self._announced = self._served = 0
        self.hits = self.misses = 0

    def announce(self, keys: Ints) -> int:
        """Protect the rows of a coming batch from eviction, as far as possible. Gives the batch's number."""
        with self._lock:
            self._announced = self._announced % (2**31 - 1) + 1
            self.index.announce(keys, self._announced)
            return self._announced

    def reserve(self, keys: Ints, batch: int, cancelled: Callable[[], bool]) -> Lease | None:
        """Pin the rows once earlier batches have left room for them, unless `cancelled()` before that."""
        while len(keys) <= self.index.capacity:
            last_try = cancelled()
            with self.filling:
                before = self.index.pinned
                if (slots := self._bring(keys, counted=True)) is not None:
                    with self._lock:
                        self._leases.append(lease := Lease(self, slots))
                        self._served = batch
                    return lease
            if last_try:
                break
            with self._lock:
                while self.index.pinned >= before and not cancelled():
                    self._lock.wait(_POLL)
        self._served = batch
        return None

    def pin(self, keys: Ints, counted: bool) -> Ints:
        """Pin at most `capacity` rows now, revoking the latest leases if need be. The caller is `using`."""
        if not self.filling.acquire(blocking=False):  # Rather than wait for that fill, see if all are here.
            with self._lock:
                slots = self.index.pin(keys, counted)
                if slots.min(initial=0) >= 0:
                    self.hits += len(keys) * counted
                    return slots
                self.index.adjust(slots, unpin=True, dirty=False)
            self.filling.acquire()
        try:
            while (pinned := self._bring(keys, counted)) is None:
                self.revoke(self._leases[-1])
            return pinned
        finally:
            self.filling.release()

    def _bring(self, keys: Ints, counted: bool) -> Ints | None:
        with self._lock:
            slots = self.index.pin(keys, counted)
            missing = np.flatnonzero(slots < 0)
            if len(missing) > self.index.capacity - self.index.pinned:
                self.index.adjust(slots, unpin=True, dirty=False)
                return None
            self.hits += (len(keys) - len(missing)) * counted
            self.misses += len(missing) * counted
            if not len(missing):
                return slots
            claimed, leaving, dirty = self.index.claim(len(missing), self._served)
        slots[missing], coming = claimed, keys[missing]
        try:
            self._swap(claimed, leaving, dirty, coming)
        except BaseException:
            self.adjust(slots, unpin=True, dirty=False)
            raise
        with self._lock:
            self.index.insert(coming, claimed)
        return slots

    def adjust(self, slots: Ints, unpin: bool, dirty: bool) -> None:
        with self._lock:
            self.index.adjust(slots, unpin, dirty)
            self._lock.notify_all()

    def revoke(self, lease: Lease) -> None:
        with self._lock:
            if lease.slots is not None:
                self.adjust(lease.slots, unpin=True, dirty=False)
                self._leases.remove(lease)
                lease.slots = None

    def forget(self, low: int, high: int) -> None:
        """Drop the rows with these keys, dirty or not. The caller is `using` and `filling`."""
        with self._lock:
            while self._leases:
                self.revoke(self._leases[-1])
            self.index.forget(low, high)

    def take_dirty(self) -> tuple[Ints, Ints]:
        with self._lock:
            return self.index.take_dirty()
