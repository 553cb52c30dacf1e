"""Where rows live: in the device's memory, or behind a cache over host memory or disk."""

import itertools
from pathlib import Path

import torch

from forerec.specs import DataType, Shard
from forerec.storage.first_values import FirstValues, derive_seed
from forerec.storage.formats import DTYPES, pack, stored_as, take_columns
from forerec.storage.resident import ResidentStore, allocate
from forerec.storage.sparse import SparseStore, StoredRows
from forerec.storage.store import Part, RowBlock, Store, Usage

__all__ = [
    "DTYPES",
    "FirstValues",
    "Part",
    "ResidentStore",
    "RowBlock",
    "SparseStore",
    "Store",
    "StoredRows",
    "Usage",
    "allocate",
    "build_stores",
    "derive_seed",
    "pack",
    "store_key",
    "stored_as",
    "take_columns",
]


def store_key(shard: Shard, data_type: DataType) -> tuple[str, int, str]:
    """Shards with the same key share a store: all resident ones, and cached ones whose rows are alike."""
    return (shard.tier, 0, "") if shard.tier == "device" else (shard.tier, len(shard.columns), data_type.name)


def build_stores(parts: list[Part], device: torch.device, folder: Path | None) -> list[Store]:
    """Stores for parts that are sorted by `store_key`."""
    stores: list[Store] = []
    for _, group in itertools.groupby(parts, lambda part: store_key(part.shard, part.data_type)):
        alike = list(group)
        if alike[0].shard.tier == "device":
            stores.append(ResidentStore(alike, device, [allocate(part, device) for part in alike]))
        else:
            from forerec.storage.cached import CachedStore  # It loads Numba.

            stores.append(CachedStore(alike, device, folder))
    return stores
