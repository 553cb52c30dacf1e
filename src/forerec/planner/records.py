"""A plan's parts as JSON values. Reading trusts nothing and takes no default from this machine."""

import dataclasses
from collections.abc import Iterable
from typing import Any, get_args

from forerec.errors import PlanError
from forerec.planner import checks
from forerec.planner.estimate import RankEstimate
from forerec.planner.topology import Topology
from forerec.specs import MAX_ROWS, MAX_WIDTH, Exchange, Placement, Rule, Shard, Sharding, TableSpec, Tier

_MAX_ESTIMATE = 2**200  # Nominal sizes pass 64 bits.


def write_placement(placement: Placement) -> dict[str, Any]:
    return {
        "table": placement.table,
        "sharding": placement.sharding,
        "exchange": placement.exchange,
        "reason": placement.reason,
        "shards": [
            {
                "rows": [shard.rows.start, shard.rows.stop, shard.rows.step],
                "columns": [shard.columns.start, shard.columns.stop],
                "rank": shard.rank,
                "tier": shard.tier,
                "cache_rows": shard.cache_rows,
            }
            for shard in placement.shards
        ],
    }


def read_plan(record: dict[str, Any]) -> dict[str, Any]:
    """The arguments of a `Plan`."""
    names = ("format", "version", "topology", "tables", "optimizer", "batch_size", "estimates", "warnings")
    _object("the plan", record, names)
    topology = _read_topology(record["topology"])
    placements: dict[str, Placement] = {}
    for table in _list("tables", record["tables"]):
        placement = _read_placement(table, topology.world_size)
        if placements.setdefault(placement.table, placement) is not placement:
            raise PlanError(f"table {placement.table!r} is listed twice")
    estimates = _list("estimates", record["estimates"])
    if len(estimates) not in (0, topology.world_size):
        raise PlanError(f"there are {len(estimates)} estimates for {topology.world_size} ranks")
    batch_size = record["batch_size"]
    return {
        "topology": topology,
        "placements": placements,
        "optimizer": checks.choice("optimizer", record["optimizer"], (*get_args(Rule), None)),
        "batch_size": None if batch_size is None else checks.integer("batch_size", batch_size, 1),
        "estimates": tuple(map(_read_estimate, estimates)),
        "warnings": tuple(_text("a warning", text) for text in _list("warnings", record["warnings"])),
    }


def _read_topology(record: Any) -> Topology:
    _object("topology", record, (field.name for field in dataclasses.fields(Topology)))
    topology = Topology(**record)
    for name, value in record.items():
        if value != getattr(topology, name):
            raise PlanError(f"the topology's {name} must be a resolved value, not {value!r}")
    return topology


def _read_placement(record: Any, world_size: int) -> Placement:
    _object("a table", record, ("table", "sharding", "exchange", "reason", "shards"))
    key = _text("a table's key", record["table"])
    placement = Placement(
        table=key,
        sharding=checks.choice("sharding", record["sharding"], get_args(Sharding)),
        exchange=checks.choice("exchange", record["exchange"], get_args(Exchange)),
        shards=tuple(_read_shard(key, shard) for shard in _list("shards", record["shards"])),
        reason=_text("a reason", record["reason"]),
    )
    # Counted first: checking lays out the whole grid, which a few shards could make enormous.
    cells = len(placement.row_groups) * len(placement.column_groups)
    if not cells or cells * (world_size if placement.sharding == "replicated" else 1) != len(
        placement.shards
    ):
        raise PlanError(f"the shards of table {key!r} are not a full grid")
    rows, width = shape_of(placement)
    placement.check(TableSpec(name=key, rows=rows, width=width, features=()), world_size)
    return placement


def shape_of(placement: Placement) -> tuple[int, int]:
    """The rows and width of the table that a placement covers."""
    return sum(map(len, placement.row_groups)), sum(map(len, placement.column_groups))


def _read_shard(key: str, record: Any) -> Shard:
    _object("a shard", record, ("rows", "columns", "rank", "tier", "cache_rows"))
    return Shard(
        table=key,
        rows=_range("rows", record["rows"], ("start", "stop", "step"), MAX_ROWS),
        columns=_range("columns", record["columns"], ("start", "stop"), MAX_WIDTH),
        rank=checks.integer("a shard's rank", record["rank"], 0),
        tier=checks.choice("tier", record["tier"], get_args(Tier)),
        cache_rows=checks.integer("cache_rows", record["cache_rows"], 0),
    )


def _read_estimate(record: Any) -> RankEstimate:
    _object("an estimate", record, (field.name for field in dataclasses.fields(RankEstimate)))
    sizes = {n: checks.integer(n, size, 0, _MAX_ESTIMATE) for n, size in record.items() if n != "seconds"}
    return RankEstimate(**sizes, seconds=checks.number("seconds", record["seconds"], 0))


def _range(label: str, value: Any, parts: tuple[str, ...], limit: int) -> range:
    if len(_list(label, value)) != len(parts):
        raise PlanError(f"a shard's {label} must be [{', '.join(parts)}]")
    pairs = zip(parts, value, strict=True)
    return range(
        *(checks.integer(f"the {part} of {label}", n, int(part != "start"), limit) for part, n in pairs)
    )


def _object(label: str, value: Any, names: Iterable[str]) -> None:
    if not isinstance(value, dict):
        raise PlanError(f"{label} must be a JSON object")
    for name in sorted(value.keys() ^ set(names)):
        raise PlanError(f"{label} {'has an unknown' if name in value else 'lacks the'} field {name!r}")


def _list(label: str, value: Any) -> list[Any]:
    if not isinstance(value, list):
        raise PlanError(f"{label} must be a JSON list")
    return value


def _text(label: str, value: Any) -> str:
    if not isinstance(value, str):
        raise PlanError(f"{label} must be text")
    return value
