"""A plan's memory estimates against the buffers that sharding and an optimizer really allocate."""

import gc
import types

import numpy as np
import pytest
import torch

from forerec import optim
from forerec.handles import Handle
from forerec.planner import Constraint, Topology
from forerec.specs import DataType, EmbeddingBagConfig
from forerec.tables import EmbeddingBagCollection, shard
from forerec.tables.planning import plan

OPTIMIZERS = {
    "sgd": optim.SGD,
    "adagrad": optim.Adagrad,
    "rowwise_adagrad": optim.RowWiseAdagrad,
    "adam": optim.Adam,
}
SHAPES = [(60_001, 4, DataType.FP32), (20_000, 33, DataType.BF16), (9_001, 64, DataType.FP32)]


def bytes_held(*roots):
    """Of all tensors and arrays that these objects lead to, each address counted once."""
    spans, seen, pending = set(), set(), list(roots)
    while pending:
        item = pending.pop()
        if id(item) in seen or isinstance(item, type | types.ModuleType | types.FunctionType | Handle):
            continue
        seen.add(id(item))
        if isinstance(item, torch.Tensor) and not item.is_meta:
            storage = item.untyped_storage()
            spans.add((storage.data_ptr(), storage.data_ptr() + storage.nbytes()))
        elif isinstance(item, np.ndarray):
            spans.add(np.lib.array_utils.byte_bounds(item))
        else:
            pending += gc.get_referents(item)
    total = end = 0
    for first, last in sorted(spans):
        total, end = total + max(0, last - max(first, end)), max(end, last)
    return total


def estimated_and_held(group, rule, constraint, folder=None):
    world_size, rank = (1, 0) if group is None else (group.size(), group.rank())
    configs = [
        EmbeddingBagConfig(rows, width, f"t{width}", data_type, [f"t{width}"])
        for rows, width, data_type in SHAPES
    ]
    tables = EmbeddingBagCollection(configs, device="meta")
    chosen = plan(
        tables, Topology(world_size), {config.name: constraint for config in configs}, optimizer=rule
    )
    model = shard(tables, chosen, group, folder)
    optimizer = OPTIMIZERS[rule](model, lr=0.1) if rule else None
    return chosen.estimates[rank].device_bytes, bytes_held(model, optimizer)


@pytest.mark.parametrize("rule", [None, *OPTIMIZERS])
def test_estimated_memory_is_within_a_tenth_in_one_process(rule):
    for constraint in (Constraint(), Constraint("grid")):
        estimated, held = estimated_and_held(None, rule, constraint)
        assert estimated == pytest.approx(held, rel=0.1)


@pytest.mark.parametrize("rule", ["sgd", "adam"])
def test_a_caches_estimated_memory_is_within_a_tenth(tmp_path, rule):
    estimated, held = estimated_and_held(None, rule, Constraint(tier="disk", cache_rows=9000), tmp_path)
    assert estimated == pytest.approx(held, rel=0.1)


@pytest.mark.parametrize(
    ("rule", "sharding"),
    [
        ("adam", None),
        ("sgd", "table"),
        ("adagrad", "row"),
        ("rowwise_adagrad", "column"),
        ("adam", "replicated"),
    ],
)
def test_estimated_memory_is_within_a_tenth_on_every_rank(ranks, rule, sharding):
    for estimated, held in ranks.run(2, estimated_and_held, rule, Constraint(sharding)):
        assert estimated == pytest.approx(held, rel=0.1)
