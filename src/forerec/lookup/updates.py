"""What becomes of the waiting gradients: an update, a norm, or the dense gradients of plain PyTorch."""

import dataclasses
import functools
from typing import Any

import numpy as np
import torch

from forerec.comm import Message
from forerec.kernels.interface import Action, Updater
from forerec.kernels.jobs import FP32, UPDATE, Groups, Ints, Step, Window, address, copy_of, jobs_of
from forerec.lookup.gradients import Total
from forerec.lookup.owner import Owner, Span, bounds_of
from forerec.specs import Rule

_NOWHERE = np.zeros(0, np.int64)  # The addresses of a kernel that reads no stored row.


class Updates:
    def __init__(self, owner: Owner) -> None:
        self._layout, self._owner = (layout := owner.layout), owner
        held, self._table, shards = layout.held[layout.rank], layout.own_tables, owner.group_jobs
        self._jobs = jobs_of(
            UPDATE, len(held), first=shards["first"], last=shards["last"], rows=shards["rows"],
            shard=np.arange(len(held)), mean=layout.mean[layout.first_lookup[self._table]] & layout.direct,
            width=owner.width, format=owner.format, table=self._table,
            row_start=[shard.rows.start for _, _, shard in held],
            row_step=[shard.rows.step for _, _, shard in held],
            column=[shard.columns.start for _, _, shard in held],
            full_width=[layout.specs[table].width for table, _, _ in held],
        )  # fmt: skip
        # Every rank's column shards, by the rows that they share: (rank, place among that rank's shards).
        sharing: dict[tuple[int, int], list[tuple[int, int, int]]] = {}
        for rank, entries in enumerate(layout.held):
            for number, (table, group, shard) in enumerate(entries):
                if len(shard.columns) < layout.specs[table].width:
                    sharing.setdefault((table, group), []).append((shard.columns.start, rank, number))
        self._siblings = [[entry[1:] for entry in sorted(found)] for _, found in sorted(sharing.items())]

    def apply(self, rule: Rule, total: Total, step: Step, swap: Any) -> None:
        """Update every row that has a gradient. `swap` is the program's."""
        owner, bags = self._owner, total.request.bags
        squares = (
            self._whole_row_squares(total, swap) if self._siblings and rule == "rowwise_adagrad" else None
        )
        groups = owner.grouped(bags, True) if owner.caches or bags.groups else None
        for span in owner.spans:
            if span.store.capacity is None or groups is None:
                self._apply(rule, span, total, groups, step, squares, None)
            else:
                visitor = functools.partial(self._apply, rule, span, total, groups, step, squares)
                owner.visit(span, groups, visitor, total.request.leases.get(span.store), True)

    def _apply(
        self, rule: Rule, span: Span, total: Total, groups: Groups | None, step: Step, squares: Any,
        window: Window | None,
    ) -> None:  # fmt: skip
        addresses = span.store.addresses() if window is None else window.addresses
        update = self._owner.kernel(
            (rule, span.low, total.tables), addresses, self._updater, rule, span, total
        )
        update(total.request.bags, groups, total.gradients, total.factor, window, step, squares)

    def _updater(self, addresses: Ints, action: Action, span: Span | None, total: Total) -> Updater:
        own = slice(None) if span is None else slice(span.low, span.high)
        jobs = copy_of(self._jobs[own])
        if span is None:
            jobs["format"] = FP32
        if len(addresses):
            jobs["weights"], jobs["weight_stride"], jobs["state0"], jobs["state1"] = addresses.T
        chosen = np.array(total.tables)[self._table[own]]
        return self._owner.kernels.updater(action, jobs[chosen], self._owner.group_jobs)

    def _squares(self, total: Total) -> tuple[torch.Tensor, Ints]:
        """The sum of squares of each unique row's gradient, and each shard's part of them."""
        owner, bags = self._owner, total.request.bags
        bounds = bounds_of(groups := owner.grouped(bags, True), owner.streams)
        squares = owner.kernels.zeros((int(bounds[-1]),))
        measure = owner.kernel(total.tables, _NOWHERE, self._updater, "squares", None, total)
        measure(bags, groups, total.gradients, total.factor, None, None, squares)
        return squares, bounds

    def _whole_row_squares(self, total: Total, swap: Any) -> torch.Tensor:
        """Add up column shards' squares. Siblings got the same ids, so their sorted rows line up."""
        layout, (squares, bounds) = self._layout, self._squares(total)
        parts = squares.split(np.diff(bounds).tolist()) if len(self._table) else ()
        ours = [(s, own) for s in self._siblings if (own := [parts[n] for r, n in s if r == layout.rank])]
        outgoing: list[list[torch.Tensor]] = [[] for _ in range(layout.world_size)]
        for siblings, own in ours:
            for rank in dict(siblings):
                outgoing[rank] += own
        data = torch.cat([squares[:0], *(part for each in outgoing for part in each)]).view(torch.uint8)
        received = swap("squares", Message(data, [sum(p.nbytes for p in each) for each in outgoing]))
        incoming = list(received.data.split(received.sizes))
        for siblings, own in ours:
            size, whole = own[0].nbytes, torch.zeros_like(own[0])
            for rank, _ in siblings if size else ():
                whole += incoming[rank][:size].view(torch.float32)
                incoming[rank] = incoming[rank][size:]
            for part in own:
                part.copy_(whole)
        return squares

    def squared_norm(self, total: Total) -> float:
        """Of this rank's gradients. Rank 0 counts for all replicas."""
        layout, (squares, bounds) = self._layout, self._squares(total)
        counted = [layout.rank == 0 or layout.placements[t].sharding != "replicated" for t in self._table]
        chosen: Any = True if all(counted) else np.repeat(counted, np.diff(bounds))
        return float(self._owner.streams.download(squares).sum(dtype=np.float64, where=chosen))

    def sums(self, total: Total, table: int | None = None) -> list[tuple[torch.Tensor, torch.Tensor]]:
        """Each whole table's rows with their gradients: set for this table, or for all that train."""
        owner, bags = self._owner, total.request.bags
        if table is not None:
            total = dataclasses.replace(total, tables=tuple(map(table.__eq__, range(len(total.tables)))))
        bounds = bounds_of(groups := owner.grouped(bags, True), owner.streams)
        counts = np.diff(bounds).tolist()
        sums = list(map(owner.kernels.empty, zip(counts, owner.width.tolist(), strict=True)))
        addresses = np.zeros((len(sums), 4), np.int64)
        addresses[:, 1] = 4 * owner.width
        addresses[:, 0] = list(map(address, sums)) - bounds[:-1] * addresses[:, 1]
        add_up = self._updater(addresses, "sums", None, total)
        add_up(bags, groups, total.gradients, total.factor, None, None, None)
        return list(zip(groups.rows[: bounds[-1]].split(counts), sums, strict=True))
