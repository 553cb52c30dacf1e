"""From tables and a topology to a plan."""

from collections.abc import Mapping, Sequence

from forerec.planner.access import Access
from forerec.planner.constraint import Constraint, match_constraints
from forerec.planner.layout import layouts
from forerec.planner.plan import Plan
from forerec.planner.topology import Topology
from forerec.specs import Placement, Rule, TableSpec


def plan_tables(
    specs: Sequence[TableSpec],
    topology: Topology,
    constraints: Mapping[str, Constraint] | None = None,
    *,
    optimizer: Rule | None = "rowwise_adagrad",
    batch_size: int = 2048,
    statistics: Mapping[str, Access] | None = None,
) -> Plan:
    """Honour the constraints, and deal shards to the ranks in turn."""
    placements, turn = {}, 0
    for spec, constraint in zip(specs, match_constraints(specs, constraints or {}, topology), strict=True):
        ranks = constraint.ranks or range(topology.world_size)
        layout = layouts(spec, constraint, topology.world_size, [len(ranks) if constraint.sharding else 1])[0]
        tier = constraint.tier or ("disk" if constraint.cache_rows else "device")
        cache_rows = 0 if tier == "device" else constraint.cache_rows or min(spec.rows, 16 * batch_size)
        first = 0 if layout.sharding == "replicated" else turn
        shards = tuple(
            layout.shard(spec, index, ranks[(first + index) % len(ranks)], tier, cache_rows)
            for index in range(layout.count(topology.world_size))
        )
        turn += len(shards)
        placements[spec.key] = Placement(
            table=spec.key, sharding=layout.sharding, exchange=layout.exchange, shards=shards
        )
    return Plan(topology, placements)
