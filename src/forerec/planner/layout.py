"""The ways to cut a table into shards, and which of them a constraint allows."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from forerec.planner.constraint import Constraint
from forerec.specs import Exchange, Shard, Sharding, TableSpec, Tier

# Unless asked to, the planner cuts no column group narrower than a cache line of float32.
_MIN_COLUMNS = 16


class Layout(NamedTuple):
    """A grid of strided row groups by even column groups, before it is given ranks."""

    sharding: Sharding
    exchange: Exchange
    row_groups: int = 1
    column_groups: int = 1

    def count(self, world_size: int) -> int:
        return world_size if self.sharding == "replicated" else self.row_groups * self.column_groups

    def shard(self, spec: TableSpec, index: int, rank: int, tier: Tier, cache_rows: int = 0) -> Shard:
        """The shard at this place in the grid. None is larger than the first."""
        row, column = divmod(index % (self.row_groups * self.column_groups), self.column_groups)
        width, wider = divmod(spec.width, self.column_groups)
        start = column * width + min(column, wider)
        return Shard(
            table=spec.key,
            rows=range(row, spec.rows, self.row_groups),
            columns=range(start, start + width + (column < wider)),
            rank=rank,
            tier=tier,
            cache_rows=cache_rows,
        )


def layouts(spec: TableSpec, constraint: Constraint, world_size: int, spans: Sequence[int]) -> list[Layout]:
    """Every layout worth pricing that spreads over one of these numbers of ranks."""
    if constraint.sharding == "replicated":
        return [Layout("replicated", "rows")]
    exchanges: tuple[Exchange, ...]
    if constraint.exchange:
        exchanges = (constraint.exchange,)
    elif spec.pooling is None:
        exchanges = ("rows",)
    else:
        exchanges = ("pooled", "rows") if world_size > 1 else ("pooled",)
    grids = dict.fromkeys(grid for span in spans for grid in _grids(spec, constraint.sharding, span))
    return [Layout(name, exchange, rows, columns) for name, rows, columns in grids for exchange in exchanges]


def _grids(spec: TableSpec, sharding: Sharding | None, span: int) -> Iterator[tuple[Sharding, int, int]]:
    if sharding == "table" or (sharding is None and span == 1):
        yield "table", 1, 1
    elif sharding == "row":
        yield "row", min(span, spec.rows), 1
    elif sharding == "column":
        yield "column", 1, min(span, spec.width)
    elif sharding == "grid":  # At least two by two, in a number of shards that the ranks share evenly.
        columns = min(2, spec.width)
        rows = span // columns if span % columns == 0 else span
        yield "grid", min(max(2, rows), spec.rows), columns
    else:
        for columns in sorted({1, 2, 4, span}):
            narrow = columns > 1 and spec.width < columns * _MIN_COLUMNS
            if span % columns == 0 and span // columns <= spec.rows and not narrow:
                yield (
                    "row" if columns == 1 else "column" if columns == span else "grid",
                    span // columns,
                    columns,
                )
