"""What a layout costs in one step: bytes moved through memory and over links, turned into seconds."""

from typing import NamedTuple

from forerec.planner.layout import Grid
from forerec.planner.problem import Demand
from forerec.specs import BUDGETS, Tier, facts_of_rule

# Work that is not a copy, as the bytes of memory traffic that take as long.
_TOUCH = 128  # Reaching a row at a random place, whatever its width.
_SORT = 128  # Checking an id and finding its duplicates.
_SHARD = 65_536  # Each rank's bookkeeping for one shard.

_DISK_READ_SECONDS = 1e-5  # One of a batch of random reads.
_DISK_WRITE_BANDWIDTH = 4e8
_HOST_TO_GPU_BANDWIDTH = 2e10


class ShardCost(NamedTuple):
    everyone: float  # Seconds on every rank.
    owner: float  # Further seconds on the shard's own rank.
    request: float  # Bytes that each other rank sends to the owner.
    reply: float  # Bytes that the owner sends to each other rank.


def request_seconds(table: Demand, layout: Grid) -> float:
    """What every rank spends on its own ids and bags, apart from any one shard."""
    vector = 4 * table.spec.width
    moved = table.local_ids * _SORT + _passes(table) * table.local_bags * vector
    if layout.exchange == "rows":  # The requester does the pooling.
        moved += _passes(table) * table.local_ids * vector
    return moved / table.topology.memory_bandwidth


def shard_cost(table: Demand, layout: Grid, width: int, tier: Tier, cache_rows: int) -> ShardCost:
    """The cost of one shard this wide. Strided row groups are taken to share the ids evenly."""
    topology, training = table.topology, table.optimizer is not None
    world, groups, vector = topology.world_size, layout.row_groups, 4 * width
    distinct, ids = table.local_distinct / groups, table.local_ids / groups  # From one rank.
    updated = table.distinct / groups if training else 0.0
    weight = table.spec.data_type.row_bytes(width) + _TOUCH

    if layout.sharding == "replicated":
        request, reply = 0.0, distinct * (8 + vector) * training
        # Its rows come as a reply from itself, and their gradients are written out for every rank.
        vectors, lookups = distinct * (1 + training * world) / (_passes(table) * world), distinct
        summed = world * distinct
    else:
        if layout.exchange == "rows":
            request, vectors, lookups = 8 * distinct, distinct, world * distinct
        else:
            request = 8 * distinct + (8 if table.spec.weighted else 4) * ids + 4 * table.local_bags
            vectors, lookups = table.local_bags, world * ids
        request, reply = request + training * vectors * vector, vectors * vector
        summed = lookups
    if layout.column_groups > 1 and facts_of_rule(table.optimizer).per_row:
        reply += 4 * updated * (layout.column_groups - 1) / max(world - 1, 1)  # Partial squares.

    replies = _passes(table) * vectors * vector
    moved = lookups * weight + world * replies
    moved += training * summed * (vector + _SORT)  # The owner groups every id that it was sent.
    moved += updated * (2 * table.row_bytes(width).resident + _TOUCH)
    owner = moved / topology.memory_bandwidth
    if tier != "device":
        owner += cache_seconds(table) / groups
        owner += misses(table, cache_rows * groups) / groups * miss_seconds(table, width, tier)

    # Links carry both directions at once, so each end of a pair pays for half of its bytes.
    near, far = topology.ranks_per_host - 1, world - topology.ranks_per_host
    links = (
        (request + reply) / 2 * (near / topology.intra_host_bandwidth + far / topology.inter_host_bandwidth)
    )
    link = links / max(world - 1, 1)
    bookkeeping = _SHARD / world if layout.sharding == "replicated" else _SHARD
    everyone = (replies + bookkeeping) / topology.memory_bandwidth + link
    return ShardCost(everyone, owner + links - link, request, reply)


def misses(table: Demand, cached_rows: int) -> float:
    """Rows fetched in a step by caches that hold this many of the table's most frequent rows."""
    return table.popularity.distinct(table.batch_size, beyond=cached_rows)


def miss_seconds(table: Demand, width: int, tier: Tier) -> float:
    """Fetching one row, and in training writing back the one it evicts."""
    row, training = table.row_bytes(width).stored, table.optimizer is not None
    if BUDGETS[tier] == "disk":
        return _DISK_READ_SECONDS + training * row / _DISK_WRITE_BANDWIDTH
    on_cpu = table.topology.device_type == "cpu"
    return (
        _passes(table)
        * (row + _SORT)
        / (table.topology.memory_bandwidth if on_cpu else _HOST_TO_GPU_BANDWIDTH)
    )


def cache_seconds(table: Demand) -> float:
    """Finding and pinning a step's rows in a cache, even when all are there."""
    return (table.distinct * 2 * _SORT + _SHARD) / table.topology.memory_bandwidth


def _passes(table: Demand) -> int:
    return 1 if table.optimizer is None else 2
