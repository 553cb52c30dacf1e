"""What every rank knows of a collection before any batch: its lookups, and who holds what.

A *lookup* is one feature in one table. A *piece* is what one shard answers as a unit: with the `pooled`
exchange, one lookup's partial bags; with `rows`, the unique rows of all lookups of its table.
"""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from forerec.kernels.jobs import GROUP, MAX_IDS, SELECT, Ints, jobs_of, starts_of
from forerec.specs import Placement, PoolingType, Shard, TableSpec
from forerec.storage import FirstValues, Part, store_key


@dataclass(frozen=True)
class Pieces:
    """One array for each fact about the pieces, which are sorted by rank, shard and lookup."""

    rank: Ints
    shard: Ints  # Among its rank's shards.
    table: Ints
    lookup: Ints  # With the `rows` exchange, the table's first.
    group: Ints  # The row group, within the table.
    edge: Ints  # The row group, within the collection.
    cell: Ints
    base: Ints  # The row group's first key.
    column: Ints
    width: Ints
    carrier: Ints  # The piece, among its rank's, that brings the shard's unique rows.
    pooled: Ints  # 0 or 1, as is the next.
    replicated: Ints


def output_names(specs: list[TableSpec]) -> list[list[str]]:
    """Each table's outputs. A feature in several tables gives `feature@table`."""
    uses = Counter(feature for spec in specs for feature in spec.features)
    return [[f"{f}@{spec.name}" if uses[f] > 1 else f for f in spec.features] for spec in specs]


class Layout:
    """Tables are numbered here so that those of one store are neighbours; outputs keep the declared order."""

    def __init__(
        self, specs: list[TableSpec], placements: list[Placement], rank: int, world_size: int
    ) -> None:
        self.rank, self.world_size = rank, world_size
        order = sorted(range(len(specs)), key=lambda t: _store_of(specs[t], placements[t].shards[0]))
        self.specs, self.placements = [specs[t] for t in order], [placements[t] for t in order]
        self.number = {spec.name: table for table, spec in enumerate(self.specs)}
        self.keyed = np.array([spec.keyed for spec in self.specs])
        self.any_keyed = bool(self.keyed.any())
        self.sequence, self.weighted = specs[0].pooling is None, specs[0].weighted
        # With one whole shard a table, requester and owner are one: nothing is packed, sent or combined.
        self.direct = world_size == 1 and all(len(placement.shards) == 1 for placement in placements)
        self._lay_out_lookups(specs, order)
        self._lay_out_rows()
        self._lay_out_pieces()

    def _lay_out_lookups(self, declared: list[TableSpec], order: list[int]) -> None:
        counts = np.array([len(spec.features) for spec in self.specs])
        self.first_lookup = starts_of(counts)  # [tables + 1]
        self.table = np.arange(len(counts)).repeat(counts)  # The rest are [lookups].
        self.features = [feature for spec in self.specs for feature in spec.features]
        self.width = self._by_lookup([spec.width for spec in self.specs])
        self.mean = self._by_lookup([spec.pooling is PoolingType.MEAN for spec in self.specs])
        self.pooled = self._by_lookup([placement.exchange == "pooled" for placement in self.placements])
        self.split = self._by_lookup([_answering_shards(placement) > 1 for placement in self.placements])
        first_output = starts_of(np.array([len(spec.features) for spec in declared]))
        self.output = np.concatenate([np.arange(first_output[t], first_output[t + 1]) for t in order])
        self.declared = np.argsort(self.output)
        self.column = starts_of(self.width[self.declared])[self.output]
        self.total_width = int(self.width.sum())

    def _lay_out_rows(self) -> None:
        """Number each table's ids so that every row group is one interval of keys."""
        self.bases: list[Ints] = []  # Each row group's first key, table by table.
        strides, limits = [], []
        for spec, placement in zip(self.specs, self.placements, strict=True):
            groups = placement.row_groups
            if spec.keyed:  # Its ids are numbered for each batch, and travel as they are.
                self.bases.append(np.zeros(len(groups), np.int64))
                strides.append(1)
                limits.append(MAX_IDS)
                continue
            strided = groups != [range(g.start, g.start + len(g)) for g in groups]
            span = -(-spec.rows // len(groups))
            self.bases.append(np.array([i * span if strided else g.start for i, g in enumerate(groups)]))
            strides.append(len(groups) if strided else 1)
            limits.append(span * len(groups) if strided else spec.rows)
        first = self.first_lookup
        self.group_jobs = jobs_of(GROUP, len(limits), first=first[:-1], last=first[1:], rows=limits)
        self.first_edge = starts_of(np.array([len(bases) for bases in self.bases]))  # [tables + 1]
        self.groups = np.diff(self.first_edge)[self.table]  # [lookups]
        self.first_cell = starts_of(self.groups)  # A cell is one lookup's part of one row group.
        self.select_jobs = jobs_of(
            SELECT,
            len(self.table),
            rows=self._by_lookup([0 if spec.keyed else spec.rows for spec in self.specs]),
            pads=self._by_lookup([spec.padding is not None for spec in self.specs]),
            padding=self._by_lookup([spec.padding or 0 for spec in self.specs]),
            groups=self._by_lookup(strides),
            table=self.table,
        )

    def _lay_out_pieces(self) -> None:
        # Every rank's shards, with their tables and row groups, in the order of its stores.
        self.held: list[list[tuple[int, int, Shard]]] = [[] for _ in range(self.world_size)]
        for table, placement in enumerate(self.placements):
            group_of = {rows: group for group, rows in enumerate(placement.row_groups)}
            for shard in placement.shards:
                self.held[shard.rank].append((table, group_of[shard.rows], shard))
        records: list[tuple[Any, ...]] = []
        first_piece = [0]
        for rank, shards in enumerate(self.held):
            shards.sort(key=lambda entry: _store_of(self.specs[entry[0]], entry[2]))
            for number, (table, group, shard) in enumerate(shards):
                placement, carrier = self.placements[table], len(records) - first_piece[-1]
                pooled, first = placement.exchange == "pooled", self.first_lookup[table]
                for lookup in range(first, self.first_lookup[table + 1] if pooled else first + 1):
                    place = group, self.first_edge[table] + group, self.first_cell[lookup] + group
                    extent = self.bases[table][group], shard.columns.start, len(shard.columns)
                    kind = pooled, placement.sharding == "replicated"
                    records.append((rank, number, table, lookup, *place, *extent, carrier, *kind))
            first_piece.append(len(records))
        self.first_piece = np.array(first_piece)  # [ranks + 1]
        self.pieces = Pieces(*np.array(records, np.int64).T.copy())
        self.own_tables = np.array([table for table, _, _ in self.held[self.rank]], np.int64)  # By shard.
        own = slice(*first_piece[self.rank : self.rank + 2])
        self.own_pieces = Pieces(*(values[own] for values in vars(self.pieces).values()))

    def parts(self, first: Mapping[str, FirstValues]) -> list[Part]:
        """This rank's shards, in the order of its stores. `first` is by the tables' names."""
        groups = np.diff(self.first_edge).tolist()
        return [
            Part(shard, first[self.specs[table].name], (group, groups[table]))
            for table, group, shard in self.held[self.rank]
        ]

    def _by_lookup(self, by_table: list[Any]) -> Any:
        return np.array(by_table)[self.table]


def _store_of(spec: TableSpec, shard: Shard) -> Any:
    return store_key(shard, spec.data_type, spec.keyed)


def _answering_shards(placement: Placement) -> int:
    return 1 if placement.sharding == "replicated" else len(placement.shards)
