"""The collections that models are written with, and their sharding."""

from forerec.storage import RowBlock
from forerec.tables.collection import Collection
from forerec.tables.devices import DeviceReplicas, parse_devices, spread
from forerec.tables.model import (
    communicator_of,
    dense_parameters,
    dense_state,
    mean_loss,
    named_collections,
    named_tables,
    table_specs,
    unwrap,
)
from forerec.tables.modules import EmbeddingBagCollection, EmbeddingCollection
from forerec.tables.planning import plan
from forerec.tables.quantizing import data_types, quantize
from forerec.tables.sharding import shard
from forerec.tables.table import Table, by_id

__all__ = [
    "Collection",
    "DeviceReplicas",
    "EmbeddingBagCollection",
    "EmbeddingCollection",
    "RowBlock",
    "Table",
    "by_id",
    "communicator_of",
    "data_types",
    "dense_parameters",
    "dense_state",
    "mean_loss",
    "named_collections",
    "named_tables",
    "parse_devices",
    "plan",
    "quantize",
    "shard",
    "spread",
    "table_specs",
    "unwrap",
]
