"""The side of the data path that has the rows: it pools the bags that it is sent."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from forerec.exchange.vectors import Vectors
from forerec.kernels import kernels_for, streams_for
from forerec.kernels.jobs import FORMATS, Bags, Groups, Ints, Jobs, address, bag_jobs, starts_of
from forerec.kernels.streams import Tensors
from forerec.storage import ResidentStore, Store, Window


def tensors_of(groups: Groups | None) -> Tensors:
    return () if groups is None else (groups.rows, groups.starts, groups.place, groups.inverse)


@dataclass(eq=False)
class Request:
    """Bags of rows, numbered within their shards. The other arrays have a value for each segment."""

    bags: Bags
    shard: Ints  # Ascending.
    mean: np.ndarray | bool
    answered: np.ndarray | bool = True
    groups: Groups | None = None  # By shard, once anything has needed them.
    announced: dict[Store, Any] = field(default_factory=dict)
    leases: dict[Store, Any] = field(default_factory=dict)

    def jobs(self, vectors: Vectors, **fields: Any) -> Jobs:
        offsets = self.bags.offset_addresses
        return bag_jobs(
            len(offsets),
            bags=self.bags.counts,
            offsets=offsets,
            weights=address(self.bags.weights),
            mean=offsets * self.mean,
            target=vectors.address,
            target_stride=vectors.stride,
            single=self.bags.single,
            **fields,
        )

    def tensors(self) -> Tensors:
        return self.bags.ids, self.bags.offsets, self.bags.weights, *tensors_of(self.groups)

    def release(self) -> None:
        while self.leases:
            self.leases.popitem()[1].release()


@dataclass(frozen=True)
class Snapshot:
    """A float32 copy of a request's unique rows: shard k has row u at origin[k] + 4 * u * width."""

    data: torch.Tensor
    origin: Ints


class Owner:
    """This rank's shards of one collection, numbered store by store."""

    def __init__(self, stores: list[Store], device: torch.device) -> None:
        self.stores, self.kernels, self.streams = stores, kernels_for(device), streams_for(device)
        self.parts = [part for store in stores for part in store.parts]
        self.first_part = starts_of(np.array([len(store.parts) for store in stores], np.int64))
        self.caches = any(store.capacity is not None for store in stores)
        self.plain = device.type == "cpu" and [type(store) for store in stores] == [ResidentStore]
        self.width = np.array([part.width for part in self.parts], np.int64)
        self.format = np.array([FORMATS[part.data_type] for part in self.parts], np.int64)
        self.limits = np.array([len(part.shard.rows) for part in self.parts], np.int64)

    def spans(self) -> list[tuple[Store, int, int]]:
        """Each store with its first shard, and the one after its last."""
        edges = self.first_part.tolist()
        return list(zip(self.stores, edges, edges[1:], strict=False))

    def grouped(self, request: Request, with_inverse: bool = False) -> Groups:
        if request.groups is None or (with_inverse and request.groups.inverse is None):
            edges = request.bags.first_id[request.shard.searchsorted(np.arange(len(self.parts) + 1))]
            request.groups = self.kernels.group(
                request.bags.ids, edges, self.limits, with_inverse or self.caches
            )
        return request.groups

    def announce(self, request: Request) -> None:
        """Let the caches know that this request is coming."""
        if self.caches:
            groups = self.grouped(request)
            for store, low, high in self.spans():
                request.announced[store] = store.announce(groups.rows, groups.bounds[low : high + 1])

    def reserve(self, request: Request, cancelled: Callable[[], bool]) -> None:
        """Bring a request's rows into the caches, as far as they have room, until its release."""
        for store, reserve in request.announced.items():
            if lease := reserve(cancelled):
                request.leases[store] = lease
        request.announced.clear()

    def pool(self, request: Request, outputs: Vectors, keep_rows: bool) -> Snapshot | None:
        """Write each answered bag's vector. With `keep_rows`, returns the rows as they were read."""
        jobs = request.jobs(outputs, width=self.width[request.shard])
        if request.answered is not True:
            jobs["bags"] *= request.answered
        if keep_rows or (self.caches and not self._fits(self.grouped(request).bounds)):
            snapshot = self._snapshot(request)
            self.kernels.pool(self._aim(jobs, request, snapshot))
            return snapshot if keep_rows else None
        jobs["format"] = self.format[request.shard]
        for store, low, high in self.spans():
            own = slice(None) if len(self.stores) == 1 else slice(*request.shard.searchsorted((low, high)))
            if store.capacity is None:
                self._pool_from(
                    jobs[own], store.addresses()[request.shard[own] - low], address(request.bags.ids)
                )
            else:
                self._visit(
                    request, store, low, high, functools.partial(self._pool_slots, request, jobs, own, low)
                )
        return None

    def _visit(
        self, request: Request, store: Store, low: int, high: int, visitor: Callable[[Window], None]
    ) -> None:
        groups = self.grouped(request)
        store.visit(groups.rows, groups.bounds[low : high + 1], visitor, request.leases.get(store), False)

    def _pool_from(self, jobs: Jobs, addresses: Ints, index: int) -> None:
        jobs["source"], jobs["source_stride"], jobs["index"] = addresses[:, 0], addresses[:, 1], index
        self.kernels.pool(jobs)

    def _fits(self, bounds: Ints) -> bool:
        return all(
            s.capacity is None or bounds[high] - bounds[low] <= s.capacity for s, low, high in self.spans()
        )

    def _pool_slots(self, request: Request, jobs: Jobs, own: slice, low: int, window: Window) -> None:
        first, last = request.bags.first_id[:-1][own][0], request.bags.first_id[1:][own][-1]
        inverse = self.grouped(request).inverse[first:last]  # type: ignore[index]
        index = window.slots.index_select(0, inverse - window.first if window.first else inverse)
        self._pool_from(jobs[own], window.addresses[request.shard[own] - low], address(index) - 8 * first)

    def _snapshot(self, request: Request) -> Snapshot:
        groups, stride = self.grouped(request, with_inverse=True), 4 * self.width
        starts = starts_of(np.diff(groups.bounds) * stride)
        data = self.kernels.empty((int(starts[-1]),), torch.uint8)
        origin = address(data) + starts[:-1] - groups.bounds[:-1] * stride

        def copy(own: slice, window: Window) -> None:
            edges = window.edges(groups.bounds[own.start : own.stop + 1])
            jobs = bag_jobs(
                len(edges) - 1,
                bags=np.diff(edges),
                width=self.width[own],
                source=window.addresses[:, 0],
                source_stride=window.addresses[:, 1],
                format=self.format[own],
                index=window.slot_addresses(edges),
                target=origin[own] + edges[:-1] * stride[own],
                target_stride=stride[own],
            )
            self.kernels.pool(jobs)

        for store, low, high in self.spans():
            self._visit(request, store, low, high, functools.partial(copy, slice(low, high)))
        return Snapshot(data, origin)

    def _aim(self, jobs: Jobs, request: Request, snapshot: Snapshot) -> Jobs:
        jobs["source"], jobs["source_stride"] = snapshot.origin[request.shard], 4 * jobs["width"]
        jobs["index"] = address(self.grouped(request).inverse)
        return jobs

    def weight_gradients(
        self, request: Request, snapshot: Snapshot, gradients: Vectors, present: np.ndarray | bool
    ) -> torch.Tensor:
        """The gradient of each id's weight, or zero in a segment that has no gradient."""
        result = self.kernels.zeros((len(request.bags.ids),))
        jobs = self._aim(request.jobs(gradients, width=self.width[request.shard]), request, snapshot)
        jobs["weights"] = address(result)
        jobs["bags"] *= present
        self.kernels.dots(jobs)
        return result
