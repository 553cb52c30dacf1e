"""Whole runs through the Triton kernels, in Triton's interpreter."""

from unittest import mock

import pytest
import torch

import forerec as fr
from forerec.kernels import _backends
from tests.gpu.support import placed
from tests.support.peer import import_triton
from tests.support.tables import OPTIMIZERS, loss_of, random_features

import_triton()
LIMITS = {"x": 9, "y": 6}


def interpreted():
    from forerec.kernels.cuda import Backend

    return mock.patch.dict(_backends, {torch.device("cpu"): Backend("cpu")})


def collection():
    torch.manual_seed(0)
    configs = [
        fr.EmbeddingBagConfig(9, 4, "x", padding_idx=1),
        fr.EmbeddingBagConfig(6, 4, "y", pooling=fr.PoolingType.MEAN),
    ]
    return fr.EmbeddingBagCollection(configs, is_weighted=True)


@pytest.mark.parametrize(
    ("rule", "constraint"),
    [
        ("sgd", {}),
        ("rowwise_adagrad", {"sharding": "grid", "exchange": "rows"}),
        ("adagrad", {"sharding": "grid", "exchange": "pooled"}),
        ("adam", {"tier": "host", "cache_rows": 4}),
    ],
)
def test_training_gives_what_the_cpu_kernels_give(rule, constraint):
    def run():
        model = placed(collection(), "cpu", **constraint)
        optimizer = OPTIMIZERS[rule](model, 0.1)
        batches = [
            random_features(seed, LIMITS, 3, weighted=True) for seed in range(1 + ("tier" in constraint))
        ]
        for batch in fr.prefetch(model, batches):
            loss_of(model, batch).backward()
            optimizer.step()
            optimizer.zero_grad()
        return fr.full_state_dict(model), [batch.weights().grad for batch in batches]

    expected = run()
    with interpreted():
        torch.testing.assert_close(run(), expected)


def test_quantised_tables_on_two_devices_give_what_the_cpu_kernels_give():
    def run():
        model = fr.quantize(collection(), {"x": "int8", "y": "int4"})
        constraints = {name: fr.Constraint("row") for name in LIMITS}
        plan = fr.plan(model, fr.Topology(2, "cpu"), constraints, optimizer=None)
        with torch.no_grad():
            return fr.shard(model, plan, devices=["cpu"] * 2)(
                random_features(0, LIMITS, weighted=True)
            ).values()

    expected = run()
    with interpreted():
        torch.testing.assert_close(run(), expected)
