"""The plan that an export is loaded under."""

from collections.abc import Mapping
from dataclasses import replace

import torch
from torch import nn

from forerec.data import Encoder
from forerec.errors import PlanError
from forerec.paths import Where, locate
from forerec.planner import Constraint, Plan, Topology
from forerec.specs import Placement, Shard, TableSpec, whole_placement
from forerec.tables import plan, table_specs


def plan_for(
    model: nn.Module,
    encoder: Encoder | None,
    topology: Topology,
    constraints: Mapping[str, Constraint] | None,
) -> Plan:
    return plan(model, topology, constraints, optimizer=None, statistics=encoder.access() if encoder else {})


def default_plan(model: nn.Module, encoder: Encoder | None, devices: list[torch.device]) -> Plan:
    """CPU workers all read the same mapped rows, so there a replica is free and a shard only adds copies."""
    count = len(devices)
    if devices[0].type == "cuda":
        memory = min(torch.cuda.mem_get_info(device)[0] // devices.count(device) for device in devices)
        return plan_for(
            model, encoder, Topology(count, "cuda", ranks_per_host=count, device_memory=memory), None
        )
    placements = {spec.key: _everywhere(spec, count) for spec in table_specs(model)}
    return Plan(Topology(count, ranks_per_host=count, disk=0), placements)


def read_plan(path: Where) -> Plan:
    try:
        return Plan.from_json(locate(path).read_bytes())
    except OSError as error:
        raise PlanError(
            f"cannot read the plan {str(path)[:200]} ({error.strerror}): give a file of Plan.to_json()"
        ) from None


def _everywhere(spec: TableSpec, count: int) -> Placement:
    if count == 1:
        return whole_placement(spec)
    shards = [
        Shard(table=spec.key, rows=range(spec.rows), columns=range(spec.width), rank=r) for r in range(count)
    ]
    return Placement(table=spec.key, sharding="replicated", exchange="rows", shards=tuple(shards))


def grown(plan: Plan, before: Mapping[str, int], after: Mapping[str, int]) -> Plan:
    """The same plan for tables that now have more rows. Those go to the shards that reach a table's end."""
    placements = dict(plan.placements)
    for key in (key for key in after if after[key] != before[key]):
        shards = [
            replace(shard, rows=range(shard.rows.start, after[key], shard.rows.step))
            if shard.rows[-1] + shard.rows.step >= before[key]
            else shard
            for shard in placements[key].shards
        ]
        placements[key] = replace(placements[key], shards=tuple(shards))
    return replace(plan, placements=placements)
