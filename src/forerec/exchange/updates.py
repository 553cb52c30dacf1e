"""What becomes of the waiting gradients: an update, a norm, or the dense gradients of plain PyTorch."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch

from forerec.comm import Message
from forerec.exchange.gradients import Contribution, Gradients, Summed
from forerec.exchange.layout import Layout
from forerec.exchange.owner import Owner
from forerec.kernels.jobs import UPDATE, Ints, Jobs, address, bag_jobs, copy_of, jobs_of
from forerec.specs import Rule
from forerec.storage import Window

Settings = tuple[int, float, float, float, float]  # A table's values of `_SETTINGS`.
_SETTINGS = ("noise", "lr", "eps", "beta1", "beta2")


class _Aimed(NamedTuple):
    """Jobs that cover whole shards, for segments of these shards and tables at these addresses."""

    shard: Ints
    addresses: Ints
    jobs: Jobs


class Updater:
    """`swap(tag, message)` is an all-to-all that waits for its result."""

    def __init__(self, layout: Layout, owner: Owner, swap: Callable[[str, Message], Message]) -> None:
        self._layout, self._owner, self._swap = layout, owner, swap
        held = layout.held[layout.rank]
        self.table = np.array([table for table, _, _ in held], np.int64)
        self._jobs = jobs_of(
            UPDATE,
            len(held),
            width=owner.width,
            format=owner.format,
            row_start=[shard.rows.start for _, _, shard in held],
            row_step=[shard.rows.step for _, _, shard in held],
            column=[shard.columns.start for _, _, shard in held],
            full_width=[layout.specs[table].width for table, _, _ in held],
        )
        self._settings: list[Settings] = []  # Those that the jobs hold.
        self._plain = owner.plain and owner.limits.max(initial=0) <= 2**31
        self._aimed: _Aimed | None = None
        # Every rank's column shards, by the rows that they share: (rank, place among that rank's shards).
        sharing: dict[tuple[int, int], list[tuple[int, int, int]]] = {}
        for rank, shards in enumerate(layout.held):
            for number, (table, group, shard) in enumerate(shards):
                if len(shard.columns) < layout.specs[table].width:
                    sharing.setdefault((table, group), []).append((shard.columns.start, rank, number))
        self._siblings = [[entry[1:] for entry in sorted(shards)] for _, shards in sorted(sharing.items())]

    def apply(self, rule: Rule, gradients: Gradients, settings: list[Settings]) -> None:
        """Update every row that has a gradient."""
        if settings != self._settings:
            self._settings = settings
            for name, values in zip(_SETTINGS, zip(*settings, strict=True), strict=True):
                self._jobs[name] = np.array(values)[self.table]
                if self._aimed:
                    self._aimed.jobs[name] = self._jobs[name]
        by_columns = rule == "rowwise_adagrad" and self._siblings
        if self._plain and not by_columns and (only := gradients.lone()) and self._at_once(rule, only):
            return
        owner, jobs, summed = self._owner, copy_of(self._jobs), gradients.summed()
        groups, whole = summed.groups, self._whole_row_squares(summed) if by_columns else None

        def update(low: int, high: int, window: Window) -> None:
            own, edges = jobs[low:high], window.edges(groups.bounds[low : high + 1])
            own["first"], own["last"], own["slots"] = edges[:-1], edges[1:], window.slot_addresses(edges)
            own["weights"], own["weight_stride"], own["state0"], own["state1"] = window.addresses.T
            owner.kernels.update(rule, own, groups, summed.sources, summed.scales, summed.factor, whole)

        for store, low, high in owner.spans():
            visitor = functools.partial(update, low, high)
            store.visit(groups.rows, groups.bounds[low : high + 1], visitor, summed.leases.get(store), True)

    def _at_once(self, rule: Rule, only: Contribution) -> bool:
        """The usual step on a CPU, in which the kernel groups each table's ids for itself."""
        owner, request, vectors = self._owner, only.request, only.received[0]
        addresses, bags = owner.stores[0].addresses(), request.bags
        aimed = self._aimed
        if not aimed or aimed.shard is not request.shard or aimed.addresses is not addresses:
            self._aimed = aimed = _Aimed(request.shard, addresses, jobs := copy_of(self._jobs))
            edges = request.shard.searchsorted(np.arange(len(jobs) + 1))
            jobs["first"], jobs["last"], jobs["slots"] = edges[:-1], edges[1:], owner.limits
            jobs["weights"], jobs["weight_stride"], jobs["state0"], jobs["state1"] = addresses.T
        segments = np.empty((len(request.shard), 3), np.int64)
        segments[:, 0], segments[:, 1], segments[:, 2] = vectors.address, vectors.stride, request.mean
        return owner.kernels.group_and_update(rule, aimed.jobs, bags, segments, only.scale)

    def _squares(self, summed: Summed) -> torch.Tensor:
        jobs, bounds = copy_of(self._jobs), summed.groups.bounds
        jobs["first"], jobs["last"] = bounds[:-1], bounds[1:]
        return self._owner.kernels.squares(jobs, summed.groups, summed.sources, summed.scales, summed.factor)

    def _whole_row_squares(self, summed: Summed) -> torch.Tensor:
        """Add up column shards' squares. Siblings got the same ids, so their sorted rows line up."""
        layout, squares = self._layout, self._squares(summed)
        parts = squares.split(np.diff(summed.groups.bounds).tolist()) if len(self.table) else ()
        ours = [(s, own) for s in self._siblings if (own := [parts[n] for r, n in s if r == layout.rank])]
        outgoing: list[list[torch.Tensor]] = [[] for _ in range(layout.world_size)]
        for siblings, own in ours:
            for rank in dict(siblings):
                outgoing[rank] += own
        data = torch.cat([squares[:0], *(part for each in outgoing for part in each)]).view(torch.uint8)
        received = self._swap(
            "squares", Message(data, [sum(part.nbytes for part in each) for each in outgoing])
        )
        incoming = list(received.data.split(received.sizes))
        for siblings, own in ours:
            size, total = own[0].nbytes, torch.zeros_like(own[0])
            for rank, _ in siblings if size else ():
                total += incoming[rank][:size].view(torch.float32)
                incoming[rank] = incoming[rank][size:]
            for part in own:
                part.copy_(total)
        return squares

    def squared_norm(self, summed: Summed) -> float:
        """Of this rank's gradients. Rank 0 counts for all replicas."""
        layout = self._layout
        counted = [layout.rank == 0 or layout.placements[t].sharding != "replicated" for t in self.table]
        chosen: Any = True if all(counted) else np.repeat(counted, np.diff(summed.groups.bounds))
        return float(self._owner.streams.download(self._squares(summed)).sum(dtype=np.float64, where=chosen))

    def dense_gradients(self, summed: Summed, wanted: np.ndarray) -> list[torch.Tensor | None]:
        """A gradient of the table's own shape for each wanted table of an unsharded collection."""
        owner, groups = self._owner, summed.groups
        counts, bounds = np.diff(groups.bounds), groups.bounds
        sums = [
            owner.kernels.empty(shape) for shape in zip(counts.tolist(), owner.width.tolist(), strict=True)
        ]
        jobs = bag_jobs(
            len(sums),
            bags=counts,
            width=owner.width,
            source_stride=1,
            index=address(summed.sources),
            offsets=address(groups.starts) + 8 * bounds[:-1],
            weights=address(summed.scales),
            target=[address(each) for each in sums],
            target_stride=4 * owner.width,
        )
        owner.kernels.pool(jobs)
        return [
            each.new_zeros(spec.rows, spec.width).index_copy_(0, groups.rows[bounds[t] : bounds[t + 1]], each)
            if wanted[t]
            else None
            for t, (spec, each) in enumerate(zip(self._layout.specs, sums, strict=True))
        ]
