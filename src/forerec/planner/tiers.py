"""Which tables stay resident and how large caches are: memory goes where a byte saves most time.

Memory has a price, in seconds per byte. A row is worth a slot when its chance of being read, times the
cost of a miss, pays for it. Both steps lower the price until the memory is used up.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from forerec.planner import costs
from forerec.planner.access import Floats
from forerec.planner.memory import Limits, host_share
from forerec.planner.problem import Demand
from forerec.specs import BUDGETS, Tier

_PRICE_STEPS = 128
# The rows of batches in flight are pinned, so they get slots before any frequent row does: the first steps
# keep the highest price, and grow every cache from nothing to four batches.
_FIRST_STEPS = np.append(0.0, np.geomspace(1e-4, 4, 24))
_BATCHES = np.append(_FIRST_STEPS, np.full(_PRICE_STEPS + 1, _FIRST_STEPS[-1]))


class Storage(NamedTuple):
    """Where a table should go if its shards can be packed so."""

    tier: Tier
    cached_rows: int  # Over all its shards.


class Allotment(NamedTuple):
    """Each table's tier and cache, were all ranks' memory one pool."""

    storages: list[Storage]
    price: float
    fits: bool


def price_steps(tables: Sequence[Demand], tiers: Sequence[Tier]) -> Floats:
    """Falling prices, from one at which no row is worth a slot down to 0."""
    worths = np.concatenate([_worth(table, tier) for table, tier in zip(tables, tiers, strict=True)])
    positive = worths[worths > 0] if worths.any() else np.ones(1)
    highest = 2 * positive.max()
    falling = np.geomspace(highest, max(positive.min() / 2, highest * 1e-16), _PRICE_STEPS)
    return np.concatenate([np.full(len(_FIRST_STEPS), highest), falling, [0.0]])


def wanted_rows(table: Demand, tier: Tier, prices: Floats) -> Floats:
    """The cache that a table wants at each of the `price_steps`, over all its shards."""
    frequent = table.popularity.edges[_bands_worth(table, tier, prices)]
    return np.minimum(frequent + _BATCHES * table.distinct, table.spec.rows)


def choose_storage(tables: Sequence[Demand], limits: Limits) -> Allotment:
    topology = tables[0].topology
    behind: list[Tier] = [next((t for t in table.tiers if t != "device"), "device") for table in tables]
    while True:
        allotment = _fit_device(tables, behind, limits)
        storages = allotment.storages
        # The host tier goes to the tables with most misses per byte, and the rest take another.
        left, moved = limits.host_memory * topology.hosts, False
        on_host = [index for index, storage in enumerate(storages) if BUDGETS[storage.tier] == "host"]
        for index in sorted(on_host, key=lambda index: _host_priority(tables[index], storages[index])):
            others = [tier for tier in tables[index].tiers if BUDGETS[tier] != "host"]
            if tables[index].stored_bytes > left and others:
                behind[index], moved = others[-1], True
            else:
                left -= tables[index].stored_bytes
        if not moved:
            return allotment


def _fit_device(tables: Sequence[Demand], behind: list[Tier], limits: Limits) -> Allotment:
    topology = tables[0].topology
    prices = price_steps(tables, behind)
    wanted, resident = [], []  # Each [tables, prices].
    device, host = np.zeros_like(prices), np.zeros_like(prices)
    for table, tier in zip(tables, behind, strict=True):
        slot = table.row_bytes(table.spec.width).slot
        rows = wanted_rows(table, tier, prices)
        if table.constraint.cache_rows:
            rows[:] = min(table.constraint.cache_rows, table.spec.rows)
        stays = np.full(len(prices), tier == "device")
        if tier != "device" and "device" in table.tiers:
            saved = _miss_seconds(table, tier, prices) + costs.cache_seconds(table)
            stays = prices * (float(table.resident_bytes) - rows * slot) <= saved
        copies = topology.world_size if table.constraint.sharding == "replicated" else 1
        device += copies * np.where(stays, float(table.resident_bytes), rows * slot)
        host += copies * float(table.stored_bytes) * (BUDGETS[tier] == "host")
        wanted.append(rows)
        resident.append(stays)
    room = np.full_like(prices, limits.device_memory * topology.world_size)
    if host_share(topology):
        room = np.minimum(room, limits.host_memory * topology.hosts - host)
    step = int(np.flatnonzero(device <= room).max(initial=0))
    storages = [
        Storage("device" if stays[step] else tier, max(1, int(rows[step])))
        for tier, rows, stays in zip(behind, wanted, resident, strict=True)
    ]
    return Allotment(storages, float(prices[step]), bool(device[step] <= room[step]))


def _worth(table: Demand, tier: Tier) -> Floats:
    """For each band of rows, the seconds a step that one byte of cache saves."""
    width = table.spec.width
    saving = costs.miss_seconds(table, width, tier) / table.row_bytes(width).slot
    return table.popularity.chances(table.batch_size) * saving


def _bands_worth(table: Demand, tier: Tier, prices: Floats) -> np.ndarray:
    return np.searchsorted(-_worth(table, tier), -prices, side="right")


def _miss_seconds(table: Demand, tier: Tier, prices: Floats) -> Floats:
    seconds = _worth(table, tier) * table.popularity.sizes * table.row_bytes(table.spec.width).slot
    return np.append(np.cumsum(seconds[::-1])[::-1], 0.0)[_bands_worth(table, tier, prices)]


def _host_priority(table: Demand, storage: Storage) -> tuple[bool, float]:
    return len(table.tiers) > 1, -costs.misses(table, storage.cached_rows) / table.stored_bytes
