"""The side of a lookup that has the rows: it pools the bags that it is sent."""

import dataclasses
import functools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch

from forerec.kernels import kernels_for, streams_for
from forerec.kernels.interface import Grouper
from forerec.kernels.jobs import (
    FORMATS,
    FP32,
    GROUP,
    POOL,
    Bags,
    Groups,
    Ints,
    Jobs,
    Vectors,
    Window,
    address,
    copy_of,
    jobs_of,
    starts_of,
)
from forerec.kernels.streams import Streams
from forerec.lookup.layout import Layout
from forerec.lookup.vectors import vectors_at
from forerec.storage import Store


def bounds_of(groups: Groups, streams: Streams) -> Ints:
    """The host's copy of the bounds. The first call waits for the device."""
    if groups.known_bounds is None:
        groups.known_bounds = streams.download(groups.bounds)
    return groups.known_bounds


def grouped(bags: Bags, grouper: Grouper, trains: bool, with_inverse: bool) -> Groups:
    """The bags' groups, made now unless they have some with all that is asked for."""
    old = bags.groups
    if old is not None:
        has_members, has_inverse = old.members is not None, old.inverse is not None
        if trains <= has_members and with_inverse <= has_inverse:
            return old
        trains, with_inverse = trains or has_members, with_inverse or has_inverse
    bags.groups = grouper(bags, trains, with_inverse)
    return bags.groups


@dataclass(eq=False, slots=True)
class Request:
    """Bags of rows, numbered within their shards, and the caches' promises to hold those rows."""

    bags: Bags
    keeps_rows: bool  # Whether backward needs the rows as they were read, for the gradients of weights.
    fill_error: Exception | None = None  # Of a cache fill ahead. The lookup raises it, so all ranks hear.
    announced: dict[Store, Any] = field(default_factory=dict)
    leases: dict[Store, Any] = field(default_factory=dict)

    def release(self) -> None:
        while self.leases:
            self.leases.popitem()[1].release()


class Snapshot(NamedTuple):
    """A float32 copy of a request's unique rows, with the jobs that pool from it by `Groups.inverse`."""

    data: torch.Tensor
    jobs: Jobs


class Span(NamedTuple):
    """A store, with its first shard and the one after its last."""

    store: Store
    low: int
    high: int


class Owner:
    """One rank's shards of a collection, numbered store by store, as they serve these senders.

    `segments` gives, for each segment of a request, its place in the messages, its sender and its piece.
    """

    def __init__(self, layout: Layout, stores: list[Store], device: torch.device, senders: range) -> None:
        self.layout, self.stores, self.device = layout, stores, device
        self.kernels, self.streams = kernels_for(device), streams_for(device)
        edges = starts_of(np.array([len(store.parts) for store in stores], np.int64)).tolist()
        self.spans = list(map(Span, stores, edges, edges[1:]))
        self.caches = any(store.capacity is not None for store in stores)
        parts, own = [part for store in stores for part in store.parts], layout.own_pieces
        self.width = np.array([part.width for part in parts], np.int64)
        self.format = np.array([FORMATS[part.data_type] for part in parts], np.int64)
        if layout.direct:
            self.shard, self.answered = layout.table, np.ones(len(layout.table), bool)
        else:
            order = np.argsort(np.tile(own.shard, len(senders)), kind="stable")
            sender, piece = np.divmod(order, max(len(own.shard), 1))
            self.segments, self.shard = (order, sender, piece), own.shard[piece]
            # A replica hears every rank's ids, to apply their gradients, but answers only its own.
            self.answered = (own.replicated[piece] == 0) | (senders.start + sender == layout.rank)
        first, every = self.shard.searchsorted(np.arange(len(parts) + 1)), np.arange(len(self.shard))
        rows = [len(part.shard.rows) for part in parts]
        self.group_jobs = jobs_of(GROUP, len(parts), first=first[:-1], last=first[1:], rows=rows)
        self._grouper = self.kernels.grouper(self.group_jobs)
        self._jobs = jobs_of(
            POOL, len(every), segment=every, place=every, width=self.width[self.shard],
            format=self.format[self.shard], mean=layout.mean if layout.direct else 0,
        )  # fmt: skip
        self.prepared: dict[Any, tuple[Ints, Any]] = {}

    def kernel(self, name: Any, addresses: Ints, prepare: Callable[..., Any], *arguments: Any) -> Any:
        """The kernel `prepare(addresses, *arguments)`, prepared anew only if a store's addresses change.

        That is the one rule for all that is built once: a store gives the same array for as long as its
        weights and state stay where they are.
        """
        known = self.prepared.get(name)
        if known is None or known[0] is not addresses:
            known = addresses, prepare(addresses, *arguments)
            self.streams.finish()  # So that any stream may use its jobs.
            self.prepared[name] = known
        return known[1]

    def grouped(self, bags: Bags, trains: bool, with_inverse: bool = False) -> Groups:
        return grouped(bags, self._grouper, trains, with_inverse or self.caches)

    def visit(
        self, span: Span, groups: Groups, visitor: Callable[[Window], None], lease: Any, write: bool
    ) -> None:
        bounds = bounds_of(groups, self.streams)[span.low : span.high + 1]
        span.store.visit(groups.rows, bounds, visitor, lease, write)

    def announce(self, request: Request, trains: bool, fills: bool) -> None:
        """Learn a coming request's counts of rows and, if it `fills` the caches, tell them of those rows."""
        if self.caches or request.keeps_rows:
            bounds = bounds_of(groups := self.grouped(request.bags, trains), self.streams)
            for store, low, high in self.spans if fills else ():
                request.announced[store] = store.announce(groups.rows, bounds[low : high + 1])

    def reserve(self, request: Request, cancelled: Callable[[], bool]) -> None:
        """Bring a request's rows into the caches, as far as they have room, until its release."""
        for store, reserve in request.announced.items():
            if lease := reserve(cancelled):
                request.leases[store] = lease
        request.announced.clear()

    def pool(self, request: Request, outputs: Vectors, trains: bool) -> Snapshot | None:
        """Write each answered bag's vector. Returns the rows as they were read, if the request keeps them."""
        if request.fill_error is not None:
            raise request.fill_error
        bags = request.bags
        if request.keeps_rows or (self.caches and not self._fits(self.grouped(bags, trains))):
            snapshot = self._snapshot(request, self.grouped(bags, trains, with_inverse=True))
            self.kernels.pooler(snapshot.jobs[self.answered])(self._by_unique_row(bags), outputs)
            return snapshot if request.keeps_rows else None
        for span in self.spans:
            if span.store.capacity is None:
                self.kernel(span.low, span.store.addresses(), self._pooler, span)(bags, outputs)
            else:
                visitor = functools.partial(self._pool_slots, span, bags, outputs)
                self.visit(span, self.grouped(bags, trains), visitor, request.leases.get(span.store), False)
        return None

    def _pooler(self, addresses: Ints, span: Span) -> Any:
        chosen = self.answered & (self.shard >= span.low) & (self.shard < span.high)
        jobs = self._jobs[chosen]
        jobs["source"], jobs["source_stride"] = addresses[self.shard[chosen] - span.low, :2].T
        return self.kernels.pooler(jobs)

    def _fits(self, groups: Groups) -> bool:
        bounds = bounds_of(groups, self.streams)
        return all(
            s.capacity is None or bounds[high] - bounds[low] <= s.capacity for s, low, high in self.spans
        )

    def _by_unique_row(self, bags: Bags) -> Bags:
        return dataclasses.replace(bags, ids=self.grouped(bags, False, True).inverse)  # type: ignore[arg-type]

    def _pool_slots(self, span: Span, bags: Bags, outputs: Vectors, window: Window) -> None:
        own = slice(*bags.first_id[self.shard.searchsorted(span[1:])])
        rows, slots = self._by_unique_row(bags).ids[own], self.kernels.empty(bags.ids.shape, torch.int64)
        torch.index_select(window.slots, 0, rows - window.first if window.first else rows, out=slots[own])
        self.kernel(span.low, window.addresses, self._pooler, span)(
            dataclasses.replace(bags, ids=slots), outputs
        )

    def _snapshot(self, request: Request, groups: Groups) -> Snapshot:
        kernels, bounds, stride = self.kernels, bounds_of(groups, self.streams), 4 * self.width
        starts = starts_of(np.diff(bounds) * stride)
        data = kernels.empty((int(starts[-1]),), torch.uint8)
        origin = address(data) + starts[:-1] - bounds[:-1] * stride  # Row u of shard k is u strides past it.

        def copy(own: slice, window: Window) -> None:
            edges = bounds[own.start : own.stop + 1].clip(window.first, window.last)
            cuts, every = edges - window.first, np.arange(len(edges) - 1)
            offsets = torch.arange(len(window.slots) + 1, device=self.device)
            jobs = jobs_of(
                POOL, len(every), segment=every, place=every, width=self.width[own], format=self.format[own],
                source=window.addresses[:, 0], source_stride=window.addresses[:, 1],
            )  # fmt: skip
            targets = vectors_at(kernels, origin[own] + edges[:-1] * stride[own], stride[own], [data])
            kernels.pooler(jobs)(
                Bags(window.slots, offsets, None, kernels.put(cuts), cuts, cuts, True), targets
            )

        for span in self.spans:
            self.visit(
                span, groups, functools.partial(copy, slice(*span[1:])), request.leases.get(span.store), False
            )
        jobs = copy_of(self._jobs)
        jobs["source"], jobs["source_stride"], jobs["format"] = origin[self.shard], stride[self.shard], FP32
        return Snapshot(data, jobs)

    def weight_gradients(
        self, bags: Bags, snapshot: Snapshot, received: tuple[Vectors, np.ndarray | None] | None
    ) -> torch.Tensor:
        """The gradient of each id's weight, or zero in a segment that has no gradient."""
        result = self.kernels.zeros((int(bags.first_id[-1]),))
        if received is not None:
            jobs = snapshot.jobs if received[1] is None else snapshot.jobs[received[1]]
            self.kernels.dots(jobs, self._by_unique_row(bags), received[0], result)
        return result
