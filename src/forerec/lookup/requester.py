"""The side of the data path that has the batch: it sends ids, combines replies and returns gradients."""

import dataclasses

import numpy as np
import torch

from forerec.comm import Message
from forerec.kernels import kernels_for, streams_for
from forerec.kernels.jobs import (
    COPY,
    MOVE,
    POOL,
    SPLIT,
    UPDATE,
    Bags,
    Groups,
    Ints,
    Jobs,
    Vectors,
    address,
    jobs_of,
    starts_of,
)
from forerec.kernels.streams import Tensors
from forerec.lookup import wire
from forerec.lookup.layout import Layout
from forerec.lookup.owner import bounds_of
from forerec.lookup.vectors import vectors_at
from forerec.storage import row_groups_of


class Requester:
    """One batch's ids, with duplicates removed and grouped by owner. `groups` are by table."""

    def __init__(self, layout: Layout, bags: Bags, groups: Groups, device: torch.device) -> None:
        self._layout, self._bags, self._groups = layout, bags, groups
        self._kernels, self._streams = kernels_for(device), streams_for(device)
        self._bounds, pieces = bounds_of(groups, self._streams), layout.pieces
        self._edges = self._find_edges()
        self._unique = np.diff(self._edges)[pieces.edge]
        self._bag_counts = np.where(pieces.pooled, bags.counts[pieces.lookup], self._unique)

    def tensors(self) -> Tensors:
        return *self._groups.tensors(), self._moved

    def _find_edges(self) -> Ints:
        """Where each row group's unique rows start, and where the last one's end."""
        layout, bounds = self._layout, self._bounds
        edges = np.empty(layout.first_edge[-1] + 1, np.int64)
        edges[layout.first_edge] = bounds
        divided = np.flatnonzero(np.diff(layout.first_edge) > 1)
        rows = self._streams.download(self._groups.rows[: bounds[-1]]) if len(divided) else edges[:0]
        for table in divided:
            first, last = bounds[table : table + 2]
            own = slice(*layout.first_edge[table : table + 2])
            keys, bases = rows[first:last], layout.bases[table]
            if layout.keyed[table]:
                keys, bases = row_groups_of(keys, len(bases)), np.arange(len(bases))
            edges[own] = first + keys.searchsorted(bases)
        return edges

    def id_message(self, learns_weights: bool) -> Message:
        layout, bags, pieces, kernels = self._layout, self._bags, self._layout.pieces, self._kernels
        chosen = np.flatnonzero(layout.pooled)
        jobs = jobs_of(
            SPLIT,
            len(chosen),
            first_bag=bags.first_bag[chosen],
            bags=bags.counts[chosen],
            groups=layout.groups[chosen],
            edge=layout.first_edge[layout.table[chosen]],
            cell=layout.first_cell[chosen],
        )
        lengths, positions, weights, self._moved, first_ids, sizes = kernels.split(
            jobs, bags, self._by_unique_row().ids, self._edges, layout.first_cell[-1]
        )
        self._first_ids, self._id_counts = first_ids[pieces.cell], sizes[pieces.cell] * pieces.pooled
        first_lengths = np.zeros(len(layout.table), np.int64)
        first_lengths[chosen] = jobs["lengths"]

        number = np.arange(len(pieces.rank))
        carries = number - layout.first_piece[pieces.rank] == pieces.carrier
        ids = np.where(pieces.pooled, self._id_counts, self._unique)
        counts = np.stack([self._unique * carries, self._bag_counts, ids], 1)
        first_row = layout.first_piece + np.arange(layout.world_size + 1)
        headers = np.full((first_row[-1], 3), learns_weights, np.int64)
        headers[number + pieces.rank + 1] = counts
        header_sizes = wire.HEADER_ROW * np.diff(first_row)
        sections = wire.section_sizes(counts, pieces.pooled, layout.weighted)
        starts, totals = wire.lay_out(sections, 4 * layout.first_piece, header_sizes, align=8)
        sources = [
            address(self._groups.rows) + 8 * self._edges[pieces.edge],
            address(lengths) + 4 * (first_lengths[pieces.lookup] + pieces.group * self._bag_counts),
            address(positions) + 4 * self._first_ids,
            address(weights) + 4 * self._first_ids,
        ]
        data = kernels.empty((int(totals.sum()),), torch.uint8)
        uploaded = self._streams.upload(headers)
        copies = jobs_of(
            COPY,
            len(starts) + layout.world_size,
            source=np.append(np.stack(sources, 1), address(uploaded) + wire.HEADER_ROW * first_row[:-1]),
            target=address(data) + np.append(starts, starts_of(totals)[:-1]),
            bytes=np.append(sections, header_sizes),
        )
        kernels.copy(copies)
        return Message(data, totals.tolist())

    def combine(self, replies: Message, outputs: Vectors) -> tuple[Jobs, list[torch.Tensor]]:
        """Pool the replies into the outputs. Returns the jobs that did so, and the tensors that they read."""
        layout, bags, pieces, bounds = self._layout, self._bags, self._layout.pieces, self._bounds
        answered = (pieces.replicated == 0) | (pieces.rank == layout.rank)
        starts, _ = wire.lay_out(4 * self._bag_counts * pieces.width * answered, layout.first_piece)
        starts += address(replies.data)

        # Each lookup pools from one matrix: a piece as it came or, if there are several, their assembly.
        # With the `rows` exchange that is the table's unique rows; with `pooled`, [bags, groups, width].
        every = np.arange(len(layout.table))
        unit = np.where(layout.pooled, every, layout.first_lookup[layout.table])
        heights = np.where(layout.pooled, bags.counts * layout.groups, np.diff(bounds)[layout.table])
        room = 4 * heights * layout.width * layout.split * (unit == every)
        matrices, (total,) = wire.lay_out(room, np.array([0, len(room)]))
        assembly = self._kernels.empty((int(total),), torch.uint8)
        matrices += address(assembly)
        several = layout.split[pieces.lookup]
        matrices[pieces.lookup[answered & ~several]] = starts[answered & ~several]
        if total:
            row = np.where(pieces.pooled, pieces.group, self._edges[pieces.edge] - bounds[pieces.table])
            stride = 4 * layout.width[pieces.lookup]
            copies = jobs_of(
                MOVE, len(starts), count=self._bag_counts, bytes=4 * pieces.width, source=starts,
                source_stride=4 * pieces.width,
                target=matrices[pieces.lookup] + row * stride + 4 * pieces.column,
                target_stride=stride * np.where(pieces.pooled, layout.groups[pieces.lookup], 1),
            )  # fmt: skip
            self._kernels.move_rows(copies[several])

        jobs = jobs_of(
            POOL, len(every), segment=every, place=every, width=layout.width, mean=layout.mean,
            source=matrices[unit] - 4 * layout.width * bounds[layout.table] * ~layout.pooled,
            source_stride=4 * layout.width, length=layout.groups * layout.pooled,
        )  # fmt: skip
        self._kernels.pooler(jobs)(self._by_unique_row(), outputs)
        return jobs, [replies.data, assembly]

    def _by_unique_row(self) -> Bags:
        return dataclasses.replace(self._bags, ids=self._groups.inverse)  # type: ignore[arg-type]

    def gradient_message(self, gradients: Vectors, groups: Groups) -> Message:
        """For each piece its bags' gradients or, with the `rows` exchange, its unique rows' sums."""
        layout, pieces, kernels = self._layout, self._layout.pieces, self._kernels
        starts, totals = wire.lay_out(4 * self._bag_counts * pieces.width, layout.first_piece, wire.LEAD)
        data, pooled = kernels.empty((int(totals.sum()),), torch.uint8), pieces.pooled == 1
        starts += address(data)
        shared = {"width": pieces.width, "mean": layout.mean[pieces.lookup]}
        if pooled.any():
            sources = (gradients.places + gradients[:2])[pieces.lookup]
            jobs = jobs_of(
                POOL, len(starts), segment=pieces.lookup, place=np.arange(len(starts)), length=1,
                source=sources[:, 0] + 4 * pieces.column, source_stride=sources[:, 1], **shared,
            )  # fmt: skip
            kernels.pooler(jobs[pooled])(self._bags, vectors_at(kernels, starts, 4 * pieces.width, [data]))
        if not pooled.all():
            jobs = jobs_of(
                UPDATE, len(starts), first=pieces.lookup, last=layout.first_lookup[pieces.table + 1],
                shard=pieces.edge, offset=pieces.column, weight_stride=4 * pieces.width,
                weights=starts - 4 * pieces.width * self._edges[pieces.edge], **shared,
            )  # fmt: skip
            by_row_group = dataclasses.replace(groups, bounds=kernels.put(self._edges))
            sums = kernels.updater("sums", jobs[~pooled], layout.group_jobs)
            sums(self._bags, by_row_group, gradients, 1.0, None, None, None)
        return Message(data, totals.tolist())

    def weight_gradients(self, combined: Jobs, gradients: Vectors, replies: Message | None) -> torch.Tensor:
        """The gradient of each id's weight: from the rows that came here, and from the owners that pooled."""
        result = self._kernels.zeros((int(self._bags.first_id[-1]),))
        self._kernels.dots(combined[~self._layout.pooled], self._by_unique_row(), gradients, result)
        if replies is not None and self._moved is not None and len(replies.data):
            spans = zip(self._first_ids.tolist(), self._id_counts.tolist(), strict=True)
            places = torch.cat([self._moved[first : first + count] for first, count in spans])
            result.index_add_(0, places, replies.data.view(torch.float32))
        return result
