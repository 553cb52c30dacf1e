"""Shards that live in host memory or on disk, behind one cache on the device."""

import contextlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch

from forerec.errors import PlanError, StorageError
from forerec.kernels import kernels_for, streams_for
from forerec.kernels.cpu.slots import MAX_SLOTS
from forerec.kernels.jobs import MOVE, Ints, jobs_of, starts_of
from forerec.specs import Rule, state_widths
from forerec.storage.backing import Backing, HostBacking
from forerec.storage.cache import Cache, Lease
from forerec.storage.disk import DiskBacking
from forerec.storage.formats import unpack
from forerec.storage.ordering import SlotOrder
from forerec.storage.store import Part, RowBlock, Store, Usage, Visitor, Window, addresses_of

_SEGMENT_BYTES = (16 << 10, 4 << 20)  # The least and the most. Between them, 1/32 of the cache.
_BATCH_BYTES = 16 << 20  # Of records that are staged at a time.


class CachedStore(Store):
    """Its shards' rows are alike, so they pool their `cache_rows`. A row's key is its place among them all.

    A row's record is its weights, then its optimizer state. The index of the slots is on the host.
    """

    capacity: int

    def __init__(self, parts: list[Part], device: torch.device, folder: Path | None) -> None:
        super().__init__(parts, device)
        self._folder = folder if parts[0].shard.tier == "disk" else None
        self.capacity = sum(min(part.shard.cache_rows, len(part.shard.rows)) for part in parts)
        if self.capacity > MAX_SLOTS or sum(len(part.shard.rows) for part in parts) >= 2**63 - 1:
            raise PlanError(
                f"{self._name} need more than a cache's {MAX_SLOTS:,} slots or 2**63 rows: add ranks"
            )
        self._first_key = starts_of(np.array([len(part.shard.rows) for part in parts]))
        self._kernels, self._streams = kernels_for(device), streams_for(device)
        columns, dtype = parts[0].stored_as
        self._weights = self._kernels.zeros((self.capacity, columns), dtype)
        self._order = SlotOrder(self._streams)
        self._state: dict[str, torch.Tensor] = {}
        self._failure: StorageError | None = None
        self._bytes_read = self._bytes_written = 0
        self._cache = Cache(self.capacity, self._swap)
        self._backing = self._new_backing()

    @property
    def _name(self) -> str:
        return f"the tables {sorted({part.shard.table for part in self.parts})}"

    @property
    def _edges(self) -> Ints:
        """Where each matrix's part of a record starts, and the record's size."""
        return starts_of(np.array([matrix[0].nbytes for matrix in (self._weights, *self._state.values())]))

    @property
    def _batch_rows(self) -> int:
        return max(1, _BATCH_BYTES // int(self._edges[-1]))

    def _new_backing(self) -> Backing:
        keys, size = int(self._first_key[-1]), int(self._edges[-1])
        if self._folder is None:
            return HostBacking(keys, size)
        with self._disk_errors(loses_rows=False):
            self._folder.mkdir(parents=True, exist_ok=True)
            return DiskBacking(
                keys, size, self._folder, int(np.clip(self.capacity * size // 32, *_SEGMENT_BYTES))
            )

    @contextlib.contextmanager
    def _disk_errors(self, loses_rows: bool) -> Iterator[None]:
        """Once rows are lost, every later use fails too: nothing may train on, or save, what is left."""
        self._check()
        try:
            yield
        except BaseException as error:
            failure = StorageError(
                f"cannot {'store' if loses_rows else 'reach'} the rows of {self._name} in "
                f"{self._folder or 'host memory'}: {error or type(error).__name__}. Checkpoints are not "
                "affected: free some space or mend the disk, and resume from the last one."
            )
            if loses_rows:
                self._failure = failure
            if isinstance(error, OSError):
                raise failure from error
            raise

    def _check(self) -> None:
        if self._failure is not None:
            raise self._failure

    def matrices(self, part: int) -> tuple[torch.Tensor, dict[str, torch.Tensor]]:
        return self._weights, self._state

    def _use(self, visitor: Visitor, first: int, slots: torch.Tensor, ready: Any) -> None:
        addresses = np.broadcast_to(addresses_of(self._weights, self._state), (len(self.parts), 4))
        self._streams.wait(ready)
        try:
            visitor(Window(first, first + len(slots), slots, addresses))
        finally:
            self._order.used()

    def usage(self) -> Usage:
        cache, moved = self._cache, (self._bytes_read, self._bytes_written)
        return Usage(cache.hits, cache.misses, *moved, cache.index.pinned, self._backing.disk_bytes)

    def _keys(self, rows: torch.Tensor, bounds: Ints) -> Ints:
        own = self._streams.download(rows[bounds[0] : bounds[-1]])
        return own + self._first_key[:-1].repeat(np.diff(bounds))

    def announce(self, rows: torch.Tensor, bounds: Ints) -> Callable[[Callable[[], bool]], Lease | None]:
        keys = self._keys(rows, bounds)
        batch = self._cache.announce(keys)
        return lambda cancelled: self._made_ready(self._cache.reserve(keys, batch, cancelled))

    def _made_ready(self, lease: Lease | None) -> Lease | None:
        """With its own mark, so that using a lease does not wait for the fills of later batches."""
        if lease is not None and (slots := lease.slots) is not None:
            self._streams.wait(self._order.moved)
            lease.uploaded, lease.ready = self._streams.upload(slots), self._streams.mark()
        return lease

    def visit(
        self, rows: torch.Tensor, bounds: Ints, visitor: Visitor, lease: Lease | None, write: bool
    ) -> None:
        cache, first = self._cache, int(bounds[0])
        with cache.using:
            self._check()
            if lease is not None and lease.slots is not None:
                if write:
                    cache.adjust(lease.slots, unpin=False, dirty=True)
                self._streams.hand_over((lease.uploaded,))
                self._use(visitor, first, lease.uploaded, lease.ready)
                return
            keys = self._keys(rows, bounds)
            for start in range(0, max(len(keys), 1), self.capacity):
                slots = cache.pin(keys[start : start + self.capacity], counted=not write)
                try:
                    self._use(visitor, first + start, self._streams.upload(slots), self._order.moved)
                finally:
                    cache.adjust(slots, unpin=True, dirty=write)

    def _swap(self, slots: Ints, leaving: Ints, dirty: np.ndarray, coming: Ints) -> None:
        with self._order.moving():
            with self._disk_errors(loses_rows=bool(dirty.any())):
                order = np.flatnonzero(dirty)[leaving[dirty].argsort()]  # So that a table's rows adjoin.
                self._write_back(leaving[order], slots[order])
            self._fill(slots, coming)

    def _fill(self, slots: Ints, coming: Ints) -> None:
        for start in range(0, len(coming), self._batch_rows):
            keys, into = coming[start : start + self._batch_rows], slots[start : start + self._batch_rows]
            places = self._backing.places.get(keys)
            written = places >= 0
            if written.any():
                with self._disk_errors(loses_rows=False):
                    records = self._backing.read(places[written], keys[written])
                self._bytes_read += records.size
                self._move(self._streams.upload(records), into[written], inwards=True)
            if not written.all():
                self._move(
                    self._streams.upload(self._first_records(keys[~written])), into[~written], inwards=True
                )

    def _write_back(self, keys: Ints, slots: Ints) -> None:
        for start in range(0, len(keys), self._batch_rows):
            now = slice(start, start + self._batch_rows)
            records = self._kernels.empty((len(keys[now]), int(self._edges[-1])), torch.uint8)
            self._move(records, slots[now], inwards=False)
            self._backing.write(keys[now], self._streams.download(records))
            self._bytes_written += records.nbytes

    def _move(self, records: torch.Tensor, slots: Ints, inwards: bool) -> None:
        edges, (outer, inner) = self._edges, ("source", "target") if inwards else ("target", "source")
        jobs = jobs_of(MOVE, len(edges) - 1, count=len(slots), bytes=np.diff(edges))
        jobs[outer], jobs[f"{outer}_stride"] = records.data_ptr() + edges[:-1], records.stride(0)
        jobs[inner] = [matrix.data_ptr() for matrix in (self._weights, *self._state.values())]
        jobs[f"{inner}_stride"] = jobs["bytes"]
        index = self._streams.upload(slots)
        jobs[f"{inner}_index"] = index.data_ptr()
        self._kernels.move_rows(jobs)

    def _first_records(self, keys: Ints) -> np.ndarray:
        """`keys` go part by part."""
        numbers = self._first_key.searchsorted(keys, "right") - 1
        rows = torch.from_numpy(keys - self._first_key[numbers])
        parts = zip(
            self.parts, rows.split(np.bincount(numbers, minlength=len(self.parts)).tolist()), strict=True
        )
        stored = [part.first_rows(own).view(torch.uint8).numpy() for part, own in parts if len(own)]
        return self._padded(np.concatenate(stored))

    def _padded(self, weights: np.ndarray) -> np.ndarray:
        """Records with these weights, and their state at zero."""
        records = np.zeros((len(weights), self._edges[-1]), np.uint8)
        records[:, : weights.shape[1]] = weights
        return records

    def set_rule(self, rule: Rule) -> None:
        with self._cache.using, self._cache.filling, self._order.moving(), self._disk_errors(loses_rows=True):
            widths, old = state_widths(rule, self.parts[0].width), self._backing
            self.rule, self._state = (
                rule,
                {n: self._kernels.zeros((self.capacity, w)) for n, w in widths.items()},
            )
            self._backing = self._new_backing()
            for keys in old.written(0, int(self._first_key[-1]), self._batch_rows):
                self._backing.write(
                    keys, self._padded(old.read(old.places.get(keys), keys)[:, : self._edges[1]])
                )

    def reset(self, part: int) -> None:
        low, high = self._first_key[part : part + 2].tolist()
        with self._cache.using, self._cache.filling, self._disk_errors(loses_rows=True):
            self._cache.forget(low, high)
            self._backing.discard(low, high)

    def read_blocks(self, part: int, max_bytes: int) -> Iterator[RowBlock]:
        # With no dirty row left, fills that go on meanwhile write nothing: no record moves.
        with self._cache.using, self._cache.filling, self._order.moving(), self._disk_errors(loses_rows=True):
            self._write_back(*self._cache.take_dirty())
        shard, edges, (low, high) = (
            self.parts[part].shard,
            self._edges,
            self._first_key[part : part + 2].tolist(),
        )
        for keys in self._backing.written(low, high, max(1, max_bytes // (8 + int(edges[-1])))):
            with self._cache.filling, self._disk_errors(loses_rows=False):
                records = self._backing.read(self._backing.places.get(keys), keys)
            weight, *state = (
                torch.from_numpy(records[:, start:end].copy()).view(matrix.dtype)
                for matrix, start, end in zip(
                    (self._weights, *self._state.values()), edges, edges[1:], strict=False
                )
            )
            rows = torch.from_numpy(shard.rows.start + (keys - low) * shard.rows.step)
            values = unpack(weight, self.parts[part].data_type, len(shard.columns))
            yield RowBlock(rows, shard.columns, values, dict(zip(self._state, state, strict=True)))
