"""Whole runs through the Triton kernels, in Triton's interpreter."""

from unittest import mock

import pytest
import torch

import forerec as fr
from forerec.kernels import _backends
from tests.gpu.support import interpreted, placed
from tests.kernels.contract import BACK_ENDS, Bench
from tests.support.peer import import_triton
from tests.support.tables import OPTIMIZERS, features, loss_of, one_table, random_features, train, weights_of

import_triton()
LIMITS = {"x": 9, "y": 6}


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


@pytest.mark.parametrize("trained", [False, True])
@pytest.mark.parametrize("name", BACK_ENDS)
def test_ctrl_c_while_rows_leave_a_cache_loses_none_unnoticed_and_leaves_no_pin(name, trained):
    bench = Bench(name)
    with mock.patch.dict(_backends, {bench.kernels.empty((0,)).device: bench.kernels}):
        model = placed(one_table(12, device="meta"), bench.device.type, tier="host", cache_rows=4)
        first, second = (features(x=[list(range(n, n + 4))]).to(bench.device) for n in (0, 4))
        if trained:
            train(model, fr.optim.SGD(model, 0.1), [first])
        with torch.no_grad():
            expected, (store,) = model(first).values(), model.program().owner.stores
            index = store._cache._index

            def interrupted(*arguments, claim=index.claim):
                claim(*arguments)
                raise KeyboardInterrupt

            with mock.patch.object(index, "claim", interrupted), pytest.raises(KeyboardInterrupt):
                model(second)
            assert store.usage().pinned_rows == 0
            if trained:
                with pytest.raises(fr.StorageError, match="some may be lost"):
                    fr.full_state_dict(model)
            else:
                assert torch.equal(model(first).values(), expected)


def test_a_cache_made_in_inference_mode_serves_a_pipeline():
    batches = [features(x=[[n, n + 1]]) for n in range(0, 12, 2)]
    with interpreted(), torch.inference_mode():
        model = placed(one_table(12, device="meta"), "cpu", tier="host", cache_rows=2)
        found = torch.cat([model(batch).values() for batch in fr.prefetch(model, batches)])
    torch.testing.assert_close(found, weights_of(one_table(12)).view(6, 2, 4).sum(1))
