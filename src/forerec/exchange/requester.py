"""The side of the data path that has the batch: it sends ids, combines replies and returns gradients."""

import numpy as np
import torch

from forerec.comm import Message
from forerec.exchange import wire
from forerec.exchange.layout import Layout
from forerec.exchange.owner import tensors_of
from forerec.exchange.vectors import Vectors
from forerec.kernels import kernels_for, streams_for
from forerec.kernels.jobs import COPY, SPLIT, Bags, Ints, Jobs, address, bag_jobs, jobs_of, starts_of
from forerec.kernels.streams import Tensors


class Requester:
    """One batch's ids, with duplicates removed and grouped by owner."""

    def __init__(self, layout: Layout, bags: Bags, device: torch.device) -> None:
        self._layout, self._bags, self._kernels = layout, bags, kernels_for(device)
        self._streams = streams_for(device)
        self._groups = self._kernels.group(bags.ids, bags.first_id[layout.first_lookup], layout.limits, True)
        self._edges = self._find_edges()
        pieces = layout.pieces
        self._unique = np.diff(self._edges)[pieces.edge]
        self._bag_counts = np.where(pieces.pooled, bags.counts[pieces.lookup], self._unique)

    def tensors(self) -> Tensors:
        return *tensors_of(self._groups), self._moved

    def _find_edges(self) -> Ints:
        """Where each row group's unique rows start, and where the last one's end."""
        layout, groups = self._layout, self._groups
        edges = np.empty(layout.first_edge[-1] + 1, np.int64)
        edges[layout.first_edge] = groups.bounds
        divided = np.flatnonzero(np.diff(layout.first_edge) > 1)
        rows = self._streams.download(groups.rows) if len(divided) else edges[:0]
        for table in divided:
            first, last = groups.bounds[table : table + 2]
            own = slice(*layout.first_edge[table : table + 2])
            edges[own] = first + rows[first:last].searchsorted(layout.bases[table])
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
            jobs, bags, self._groups.inverse, self._edges, layout.first_cell[-1]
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
        layout, bags, pieces, bounds = self._layout, self._bags, self._layout.pieces, self._groups.bounds
        answered = (pieces.replicated == 0) | (pieces.rank == layout.rank)
        starts, _ = wire.lay_out(4 * self._bag_counts * pieces.width * answered, layout.first_piece)
        starts += address(replies.data)

        # Each lookup pools from one matrix: a piece as it came or, if there are several, their assembly.
        # With the `rows` exchange that is the table's unique rows; with `pooled`, [bags, groups, width].
        unit = np.where(layout.pooled, np.arange(len(layout.table)), layout.first_lookup[layout.table])
        heights = np.where(layout.pooled, bags.counts * layout.groups, np.diff(bounds)[layout.table])
        room = 4 * heights * layout.width * layout.split * (unit == np.arange(len(unit)))
        matrices, (total,) = wire.lay_out(room, np.array([0, len(room)]))
        assembly = self._kernels.empty((int(total),), torch.uint8)
        matrices += address(assembly)
        several = layout.split[pieces.lookup]
        matrices[pieces.lookup[answered & ~several]] = starts[answered & ~several]
        if total:
            row = np.where(pieces.pooled, pieces.group, self._edges[pieces.edge] - bounds[pieces.table])
            stride = 4 * layout.width[pieces.lookup]
            copies = bag_jobs(
                len(starts),
                bags=self._bag_counts,
                width=pieces.width,
                source=starts,
                source_stride=4 * pieces.width,
                target=matrices[pieces.lookup] + row * stride + 4 * pieces.column,
                target_stride=stride * np.where(pieces.pooled, layout.groups[pieces.lookup], 1),
            )
            self._kernels.pool(copies[several])

        by_rows = ~layout.pooled
        jobs = self._bag_jobs(outputs, by_rows)
        jobs["source"] = matrices[unit] - 4 * layout.width * bounds[layout.table] * by_rows
        jobs["source_stride"], jobs["length"] = 4 * layout.width, layout.groups
        jobs["index"] = address(self._groups.inverse) * by_rows
        self._kernels.pool(jobs)
        return jobs, [replies.data, assembly]

    def _bag_jobs(self, vectors: Vectors, by_id: np.ndarray) -> Jobs:
        """A job for each lookup. Those that go `by_id` have the bags' own offsets and weights."""
        layout, bags, offsets = self._layout, self._bags, self._bags.offset_addresses
        return bag_jobs(
            len(offsets),
            bags=bags.counts,
            width=layout.width,
            offsets=offsets * by_id,
            weights=address(bags.weights) * by_id,
            mean=offsets * layout.mean,
            target=vectors.address,
            target_stride=vectors.stride,
        )

    def gradient_message(self, gradients: Vectors) -> Message:
        """For each piece its bags' gradients or, with the `rows` exchange, its unique rows' sums."""
        layout, groups, pieces, kernels = self._layout, self._groups, self._layout.pieces, self._kernels
        by_rows = ~layout.pooled
        lookups = self._bag_jobs(gradients, by_rows)
        lookups["index"] = address(groups.place)
        sources = kernels.empty((len(groups.place),), torch.int64)
        scaled = layout.weighted or (layout.mean & by_rows).any()
        scales = kernels.empty((len(groups.place),)) if scaled else None
        kernels.spread(lookups[by_rows], sources, scales)

        starts, totals = wire.lay_out(4 * self._bag_counts * pieces.width, layout.first_piece, wire.LEAD)
        data = kernels.empty((int(totals.sum()),), torch.uint8)
        pooled, summed = pieces.pooled, 1 - pieces.pooled  # A sum's index holds whole addresses.
        jobs = bag_jobs(
            len(starts),
            bags=self._bag_counts,
            width=pieces.width,
            source=lookups["target"][pieces.lookup] * pooled + 4 * pieces.column,
            source_stride=lookups["target_stride"][pieces.lookup] * pooled + summed,
            mean=lookups["mean"][pieces.lookup] * pooled,
            index=address(sources) * summed,
            offsets=(address(groups.starts) + 8 * self._edges[pieces.edge]) * summed,
            weights=address(scales) * summed,
            target=address(data) + starts,
            target_stride=4 * pieces.width,
        )
        kernels.pool(jobs)
        return Message(data, totals.tolist())

    def weight_gradients(self, combined: Jobs, gradients: Vectors, replies: Message | None) -> torch.Tensor:
        """The gradient of each id's weight: from the rows that came here, and from the owners that pooled."""
        layout, result = self._layout, self._kernels.zeros((len(self._bags.ids),))
        jobs = combined.copy()
        jobs["weights"], jobs["target"], jobs["target_stride"] = (
            address(result),
            gradients.address,
            gradients.stride,
        )
        self._kernels.dots(jobs[~layout.pooled])
        if replies is not None and self._moved is not None and len(replies.data):
            spans = zip(self._first_ids.tolist(), self._id_counts.tolist(), strict=True)
            places = torch.cat([self._moved[first : first + count] for first, count in spans])
            result.index_add_(0, places, replies.data.view(torch.float32))
        return result
