"""Sharing out the memory that resident shards leave among the caches."""

from collections.abc import Sequence

import numpy as np

from forerec.planner import tiers
from forerec.planner.access import Floats
from forerec.planner.board import Pick
from forerec.planner.memory import Ledger, Limits, host_share


def size_caches(picks: Sequence[Pick], ledger: Ledger, limits: Limits) -> list[list[int]]:
    """`cache_rows` for each shard of each pick. Every rank and host finds its own price of memory."""
    sized = [[pick.option.cache_rows] * len(pick.ranks) for pick in picks]
    growing = {
        index: pick
        for index, pick in enumerate(picks)
        if pick.option.tier != "device" and pick.option.table.constraint.cache_rows is None
    }
    if not growing:
        return sized
    topology = ledger.topology
    options = [pick.option for pick in growing.values()]
    prices = tiers.price_steps([option.table for option in options], [option.tier for option in options])

    # Bytes to add to what was set aside, at each step: from one row a shard, down the prices, to all rows.
    device = np.zeros((topology.world_size, len(prices)))
    curves = {}
    for index, (option, ranks) in growing.items():
        table, layout = option.table, option.layout
        rows = np.resize(np.repeat(layout.row_counts(table.spec), layout.column_groups), len(ranks))
        slots = np.resize([table.row_bytes(width).slot for width in layout.widths(table.spec)], len(ranks))
        share = tiers.wanted_rows(table, option.tier, prices) / table.spec.rows
        curves[index] = rows, share
        aside = np.minimum(rows, option.cache_rows)
        device += np.bincount(ranks, slots * (1 - aside), len(device))[:, None]
        device += np.outer(np.bincount(ranks, slots * (rows - 1), len(device)), share)
    host = device.reshape(topology.hosts, topology.ranks_per_host, -1).sum(axis=1) * host_share(topology)
    steps = np.minimum(
        _last_step(device, limits.device_memory - ledger.device),
        np.repeat(_last_step(host, limits.host_memory - ledger.host), topology.ranks_per_host),
    )
    for index, (rows, share) in curves.items():
        shares = np.interp(steps[picks[index].ranks], np.arange(len(share)), share)
        sized[index] = [1 + int(extra) for extra in (rows - 1) * shares]
    return sized


def _last_step(sizes: Floats, room: Floats) -> Floats:
    """For each rising row of `sizes`, how far along it fits its room, as a fractional index."""
    steps = np.arange(sizes.shape[1])
    # Half a byte short, so that rounding cannot carry a sum over its limit.
    return np.array(
        [
            steps[-1] if row[-1] <= left else np.interp(left - 0.5, row, steps)
            for row, left in zip(sizes, room, strict=True)
        ]
    )
