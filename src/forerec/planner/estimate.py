"""Each rank's memory, traffic and time under given placements."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from forerec.planner import costs
from forerec.planner.layout import Grid
from forerec.planner.problem import Demand
from forerec.planner.topology import Topology
from forerec.specs import Placement, Shard, Tier, shard_bytes


@dataclass(frozen=True, kw_only=True)
class RankEstimate:
    """One rank's part of the tables. Dense layers are not counted."""

    device_bytes: int  # Resident shards and caches.
    host_bytes: int  # The host tier, once every row has been written.
    disk_bytes: int  # The disk tier, likewise.
    sent_bytes: int  # To other ranks, in one step.
    seconds: float  # One step, with nothing overlapped.


def estimate(
    tables: Sequence[Demand], placements: Mapping[str, Placement], topology: Topology
) -> tuple[RankEstimate, ...]:
    world = topology.world_size
    memory: list[Counter[Tier]] = [Counter() for _ in range(world)]
    sent, seconds = np.zeros(world), np.zeros(world)
    for table in tables:
        placement = placements[table.spec.key]
        layout = Grid.of(placement)
        seconds += costs.request_seconds(table, layout)
        alike: dict[object, list[Shard]] = {}
        for shard in placement.shards:
            alike.setdefault((len(shard.rows), len(shard.columns), shard.tier, shard.cache_rows), []).append(
                shard
            )
        for shards in alike.values():
            first = shards[0]
            for tier, size in shard_bytes(table.spec, first, table.optimizer).items():
                for shard in shards:
                    memory[shard.rank][tier] += size
            cost = costs.shard_cost(table, layout, len(first.columns), first.tier, first.cache_rows)
            owned = np.bincount([shard.rank for shard in shards], minlength=world)
            seconds += len(shards) * cost.everyone + owned * cost.owner
            sent += (len(shards) - owned) * cost.request + owned * (world - 1) * cost.reply
    if world > 1:  # A collection's ids go out and its replies come back; in training so do gradients.
        collectives = {table.spec.collection: 2 if table.optimizer is None else 3 for table in tables}
        seconds += topology.latency * sum(collectives.values())
    return tuple(
        RankEstimate(
            device_bytes=memory[rank]["device"],
            host_bytes=memory[rank]["host"],
            disk_bytes=memory[rank]["disk"],
            sent_bytes=round(sent[rank]),
            seconds=float(seconds[rank]),
        )
        for rank in range(world)
    )
