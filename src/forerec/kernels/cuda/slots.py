"""The index of a cache, on the device. It offers what the CPU's does.

A slot is two words: its key + 1, or 0; and its state. The hash table holds slot + 1, and an entry counts only
while that slot has the key sought. So eviction leaves the table alone, and it is rebuilt when half full.
"""

import numpy as np
import torch
import triton.language as tl

from forerec.kernels.cuda.launch import Launcher, blocks, inline, kernel, record
from forerec.kernels.cuda.memory import BLOCK, array, find_job, largest, optional, span, total
from forerec.kernels.jobs import SLOT_CANDIDATES, SLOT_SPREAD, Ints, Swap, address

# A state has the last announced batch that needs the row in its low half, then its pins, its use count, and
# whether it is dirty.
_PIN, _USE, _DIRTY = map(tl.constexpr, (32, 48, 56))
_ONE_PIN, _ONE_USE = tl.constexpr(2**_PIN.value), tl.constexpr(2**_USE.value)
_INDEX = record("count records capacity entries size keys slots order out amount hand batch missing")


@inline
def _items(table: tl.tensor, jobs: tl.tensor, stride: tl.tensor) -> tuple[tl.tensor, ...]:
    job, task = find_job(table, jobs, stride)
    at = span(task * BLOCK, BLOCK)
    return job, at, at < tl.load(job + _INDEX.count), array(job + _INDEX.records, tl.int64)


@inline
def _home(job: tl.tensor, keys: tl.tensor) -> tl.tensor:
    mixed = keys.to(tl.uint64) * 0x9E3779B97F4A7C15
    mixed = (mixed ^ mixed >> 30) * 0xBF58476D1CE4E5B9
    return (mixed >> 32).to(tl.int64) * tl.load(job + _INDEX.size) >> 32


@inline
def _next(job: tl.tensor, places: tl.tensor) -> tl.tensor:
    return tl.where(places + 1 == tl.load(job + _INDEX.size), 0, places + 1)


@kernel
def _find(table: tl.tensor, jobs: tl.tensor, stride: tl.tensor, pinning: tl.constexpr) -> None:
    job, at, live, records = _items(table, jobs, stride)
    keys = tl.load(array(job + _INDEX.keys, tl.int64) + at, live, 0) + 1
    places, slots, seeking = _home(job, keys), tl.full(at.shape, -1, tl.int64), live
    while largest(seeking.to(tl.int32)) > 0:
        slot = tl.load(array(job + _INDEX.entries, tl.int32) + places, seeking, 0).to(tl.int64) - 1
        slots = tl.where(tl.load(records + 2 * slot, slot >= 0, 0) == keys, slot, slots)
        places, seeking = _next(job, places), (slot >= 0) & (slots < 0)
    found = slots >= 0
    state = tl.load(records + 2 * slots + 1, found, 0)
    if pinning:
        tl.store(array(job + _INDEX.slots, tl.int64) + at, slots, live)
        tl.atomic_add(job + _INDEX.missing, total((live & (slots < 0)).to(tl.int64), 0), sem="relaxed")
        state += _ONE_PIN + tl.where(state >> _USE & 255 < 255, tl.load(job + _INDEX.amount) << _USE, 0)
    else:
        state = state >> _PIN << _PIN | tl.load(job + _INDEX.batch)
    tl.store(records + 2 * slots + 1, state, found)


@kernel
def _adjust(table: tl.tensor, jobs: tl.tensor, stride: tl.tensor, unpin: tl.constexpr) -> None:
    job, at, live, records = _items(table, jobs, stride)
    slots = tl.load(array(job + _INDEX.slots, tl.int64) + at, live, -1)
    state = tl.load(records + 2 * slots + 1, slots >= 0, 0) | tl.load(job + _INDEX.amount) << _DIRTY
    if unpin:
        state -= _ONE_PIN
    tl.store(records + 2 * slots + 1, state, slots >= 0)


@inline
def _from_hand(job: tl.tensor, steps: tl.tensor) -> tl.tensor:
    slots, capacity = tl.load(job + _INDEX.hand) + steps, tl.load(job + _INDEX.capacity)
    return tl.where(slots < capacity, slots, slots - capacity)


@kernel
def _weigh(table: tl.tensor, jobs: tl.tensor, stride: tl.tensor) -> None:
    """From empty slots, by way of used and wanted rows, to pinned ones. Of equals, the nearest is least."""
    job, at, live, records = _items(table, jobs, stride)
    slots = _from_hand(job, at)
    state = tl.load(records + 2 * slots + 1, live, 0)
    wait = (state & 0x7FFFFFFF) - tl.load(job + _INDEX.batch)
    worth = tl.where(tl.load(records + 2 * slots, live, 0) == 0, 0, 1 + (state >> _USE & 255))
    worth = tl.where(wait > 0, (1 << 16) - tl.minimum(wait, 1 << 15), worth)
    worth = tl.where(state >> _PIN & 0xFFFF != 0, 1 << 16, worth)
    distance = at >> tl.load(job + _INDEX.amount)
    tl.store(array(job + _INDEX.out, tl.int32) + at, (worth << 14 | distance).to(tl.int32), live)


@kernel
def _evict(table: tl.tensor, jobs: tl.tensor, stride: tl.tensor) -> None:
    """Give a slot to each of the keys at `missing`, and write the four arrays of a `Swap`."""
    job, at, live, records = _items(table, jobs, stride)
    slots = _from_hand(job, optional(job + _INDEX.order, tl.int64, at, live, at))
    places = tl.load(array(job + _INDEX.missing, tl.int64) + at, live, 0)
    out, count = array(job + _INDEX.out, tl.int64) + at, tl.load(job + _INDEX.count)
    tl.store(out, slots, live)
    tl.store(out + count, tl.load(records + 2 * slots, live, 0) - 1, live)
    tl.store(out + 2 * count, tl.load(records + 2 * slots + 1, live, 0) >> _DIRTY, live)
    tl.store(out + 3 * count, tl.load(array(job + _INDEX.keys, tl.int64) + places, live, 0), live)
    tl.store(array(job + _INDEX.slots, tl.int64) + places, slots, live)
    tl.debug_barrier()
    tl.store(records + 2 * slots, 0, live)
    tl.store(records + 2 * slots + 1, _ONE_PIN, live)


@kernel
def _insert(table: tl.tensor, jobs: tl.tensor, stride: tl.tensor, new: tl.constexpr) -> None:
    """Enter these new keys, or else those of all slots."""
    job, at, live, records = _items(table, jobs, stride)
    if new:
        slots = tl.load(array(job + _INDEX.slots, tl.int64) + at, live, 0)
        keys = tl.load(array(job + _INDEX.keys, tl.int64) + at, live, -1) + 1
        tl.store(records + 2 * slots, keys, live)
        tl.store(records + 2 * slots + 1, tl.load(records + 2 * slots + 1, live, 0) | _ONE_USE, live)
    else:
        slots, keys = at, tl.load(records + 2 * at, live, 0)
    # An entry that is pushed out moves on to the next place, where a search still comes to it.
    places, carried = _home(job, keys), tl.where(keys > 0, slots + 1, 0).to(tl.int32)
    while largest(carried) > 0:
        entries = array(job + _INDEX.entries, tl.int32) + places
        carried = tl.where(carried > 0, tl.atomic_xchg(entries, carried, carried > 0, sem="relaxed"), 0)
        places = _next(job, places)


class SlotIndex:
    """All calls must be on one stream. Those that answer the host wait for it."""

    def __init__(self, launcher: Launcher, capacity: int) -> None:
        self.capacity, self._launcher = capacity, launcher
        self._records = launcher.zeros((capacity, 2), torch.int64)
        self._entries = launcher.zeros((SLOT_SPREAD * capacity,), torch.int32)
        self._pins = 0  # Taken and not given back. No more slots than this are pinned.
        self._used = self._entered = self._hand = 0
        self._fields = {
            "records": address(self._records), "capacity": capacity, "entries": address(self._entries),
            "size": len(self._entries),
        }  # fmt: skip

    def _run(self, function: object, count: int, fields: dict[str, int], **constants: bool) -> torch.Tensor:
        tasks, fields = np.array([blocks(count, BLOCK.value)]), {**self._fields, **fields, "count": count}
        return self._launcher.run(function, _INDEX, tasks, fields, **constants).words

    @property
    def pinned(self) -> int:
        return int(self._records.view(torch.int16)[:, 4 + _PIN.value // 16].count_nonzero())

    def has_room(self, missing: int) -> bool:
        return self._pins <= self.capacity or missing <= self.capacity - self.pinned

    def announce(self, keys: torch.Tensor, batch: int) -> None:
        self._run(_find, len(keys), {"keys": address(keys), "batch": batch}, pinning=False)

    def pin(self, keys: torch.Tensor, counts_as_use: bool) -> tuple[torch.Tensor, int]:
        slots = self._launcher.empty((len(keys),), torch.int64)
        fields = {"keys": address(keys), "slots": address(slots), "amount": counts_as_use}
        self._pins += len(keys)  # The missing ones too, which `claim` will pin.
        job = self._run(_find, len(keys), fields, pinning=True)
        try:
            return slots, job.tolist()[0][_INDEX.missing]
        except KeyboardInterrupt:  # It comes where the host waits.
            self.adjust(slots, unpin=True, dirty=False)
            raise

    def adjust(self, slots: torch.Tensor, unpin: bool, dirty: bool) -> None:
        self._run(_adjust, len(slots), {"slots": address(slots), "amount": dirty}, unpin=unpin)
        self._pins -= len(slots) * unpin

    def age(self) -> None:
        self._records.view(torch.uint8)[:, 8 + _USE.value // 8] >>= 1

    def claim(self, keys: torch.Tensor, slots: torch.Tensor, missing: int, now: int) -> Swap:
        hand, order = self._hand, None
        if self._used + missing > self.capacity:
            order = self._least_worth(missing, now)
        self._hand = (hand + missing * (1 if order is None else SLOT_CANDIDATES)) % self.capacity
        self._used = min(self._used + missing, self.capacity)
        places = torch.nonzero_static(slots < 0, size=missing)
        out = self._launcher.empty((4, missing), torch.int64)
        tensors = {"keys": keys, "slots": slots, "order": order, "missing": places, "out": out}
        self._run(_evict, missing, {"hand": hand} | {name: address(each) for name, each in tensors.items()})
        claimed, leaving, dirty, coming = self._launcher.streams.download(out)
        return Swap(claimed, leaving, dirty != 0, coming)

    def _least_worth(self, count: int, now: int) -> torch.Tensor:
        """How far past the hand the victims are. The slots compared are sure to have enough without pins."""
        window = min(self.capacity, SLOT_CANDIDATES * count + self._pins)
        worth, shift = self._launcher.empty((window,), torch.int32), max(window.bit_length() - 14, 0)
        self._run(_weigh, window, {"hand": self._hand, "batch": now, "out": address(worth), "amount": shift})
        return worth.topk(count, largest=False, sorted=False).indices

    def insert(self, keys: Ints, slots: Ints) -> None:
        if self._entered + len(keys) > len(self._entries) // 2:
            self._entries.zero_()
            self._run(_insert, self._used, {}, new=False)
            self._entered = self._used
        self._entered += len(keys)
        both = self._launcher.upload(np.stack([keys, slots]))
        self._run(_insert, len(keys), {"keys": address(both), "slots": address(both) + keys.nbytes}, new=True)

    def forget(self, low: int, high: int) -> None:
        keys = self._records[:, :1]
        self._records.masked_fill_((keys > low) & (keys <= high), 0)

    def take_dirty(self) -> tuple[Ints, Ints]:
        dirty = self._records.view(torch.uint8)[:, 8 + _DIRTY.value // 8]
        slots = dirty.nonzero()[:, 0]
        dirty.zero_()
        keys, order = self._records[slots, 0].sort()
        return (keys - 1).cpu().numpy(), slots[order].cpu().numpy()
