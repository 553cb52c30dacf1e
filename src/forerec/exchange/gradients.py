"""Output gradients, kept with their ids from backward until the optimizer's step."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from forerec.errors import UsageError
from forerec.exchange.owner import Owner, Request, tensors_of
from forerec.exchange.selection import MAX_IDS
from forerec.exchange.vectors import Vectors
from forerec.kernels.jobs import COPY, Groups, Ints, address, jobs_of, starts_of
from forerec.kernels.streams import Tensors


@dataclass(eq=False)
class Contribution:
    """One backward call. `receive` waits for its gradients, as `Inbox.open_gradients` gives them."""

    request: Request
    receive: Callable[[], tuple[Vectors, np.ndarray | bool, bool]]
    tables: np.ndarray  # bool [tables]: those that are not frozen, and not cleared since.
    scale: float

    @functools.cached_property
    def received(self) -> tuple[Vectors, np.ndarray | bool, bool]:
        return self.receive()


@dataclass
class Summed:
    """Row u's gradient is `factor` times the sum, over its run, of scales[j] * the vector at sources[j]."""

    groups: Groups
    sources: torch.Tensor
    scales: torch.Tensor | None
    factor: float
    leases: dict[Any, Any]


class Gradients:
    """The gradients that wait for one collection's shards on this rank. They are keyed by id, not by slot."""

    def __init__(self, owner: Owner, table_of_shard: Ints, tables: int) -> None:
        self._owner, self._table_of_shard, self._tables = owner, table_of_shard, tables
        self._contributions: list[Contribution] = []
        self._summed: Summed | None = None

    def __bool__(self) -> bool:
        return bool(self._contributions)

    def add(self, contribution: Contribution) -> None:
        self._contributions.append(contribution)
        self._summed = None

    def clear(self) -> None:
        self._contributions, self._summed = [], None

    def keep(self, tables: np.ndarray) -> None:
        """Forget the gradients of all other tables."""
        if any((each.tables & ~tables).any() for each in self._contributions):
            for each in self._contributions:
                each.tables = each.tables & tables
            self._contributions = [each for each in self._contributions if each.tables.any()]
            self._summed = None

    def scale(self, factor: float) -> None:
        for each in self._contributions:
            each.scale *= factor
        if self._summed is not None:
            self._summed.factor *= factor

    def touched(self) -> np.ndarray:
        """Which tables have a gradient from any rank. All ranks get the same answer."""
        heard = [each.tables for each in self._contributions if each.received[2]]
        return functools.reduce(np.logical_or, heard) if heard else np.zeros(self._tables, bool)

    def _tensors(self) -> Tensors:
        for each in self._contributions:
            yield from (*each.request.tensors(), *each.received[0].tensors)
        if summed := self._summed:
            yield from (*tensors_of(summed.groups), summed.sources, summed.scales)

    def lone(self) -> Contribution | None:
        """The only backward call, if all of its ids count, have no weights, and are not yet grouped."""
        if len(self._contributions) > 1 or self._summed is not None:
            return None
        (only,) = self._contributions
        present = only.received[1]
        whole = all(only.tables.tolist()) and (present is True or bool(np.all(present)))
        return only if whole and only.request.groups is None and only.request.bags.weights is None else None

    def summed(self) -> Summed:
        self._owner.streams.hand_over(self._tensors())  # The step may be on another stream than backward.
        if self._summed is None:
            self._summed = self._sum()
        return self._summed

    def _sum(self) -> Summed:
        kernels, contributions = self._owner.kernels, self._contributions
        requests = [each.request for each in contributions]
        uniform = len({each.scale for each in contributions}) == 1
        jobs = [c.request.jobs(c.received[0], scale=1.0 if uniform else c.scale) for c in contributions]
        kept = np.concatenate(
            [c.tables[self._table_of_shard[c.request.shard]] & c.received[1] for c in contributions]
        )
        if len(requests) == 1 and kept.all():
            groups, leases, spread = self._owner.grouped(requests[0]), requests[0].leases, jobs[0]
            spread["index"] = address(groups.place)
        else:
            (groups, chosen, shifts), leases = self._join(requests, kept), {}
            spread = np.concatenate(jobs)[chosen]
            spread["index"] = address(groups.place) + 4 * shifts
        sources = kernels.empty((len(groups.place),), torch.int64)
        scaled = not uniform or spread["weights"].any() or spread["mean"].any()
        scales = kernels.empty((len(groups.place),)) if scaled else None
        kernels.spread(spread, sources, scales)
        return Summed(groups, sources, scales, contributions[0].scale if uniform else 1.0, leases)

    def _join(self, requests: list[Request], kept: np.ndarray) -> tuple[Groups, Ints, Ints]:
        """Group the ids of the kept segments. Also gives those segments, and how far their ids have moved."""
        owner = self._owner
        shard = np.concatenate([request.shard for request in requests])
        chosen = np.flatnonzero(kept)[np.argsort(shard[kept], kind="stable")]
        first = np.concatenate([request.bags.first_id[:-1] for request in requests])[chosen]
        sizes = np.concatenate([np.diff(request.bags.first_id) for request in requests])[chosen]
        arrays = np.concatenate([np.full(len(r.shard), address(r.bags.ids)) for r in requests])[chosen]
        starts = starts_of(sizes)
        if starts[-1] > MAX_IDS:
            raise UsageError(f"one step takes at most {MAX_IDS:,} ids: was zero_grad() left out?")
        ids = owner.kernels.empty((int(starts[-1]),), torch.int64)
        owner.kernels.copy(
            jobs_of(
                COPY,
                len(chosen),
                source=arrays + 8 * first,
                target=address(ids) + 8 * starts[:-1],
                bytes=8 * sizes,
            )
        )
        edges = starts[shard[chosen].searchsorted(np.arange(len(owner.parts) + 1))]
        return owner.kernels.group(ids, edges, owner.limits, False), chosen, starts[:-1] - first
