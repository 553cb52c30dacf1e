"""Keyed tables on a GPU give what they give on the CPU."""

import pytest
import torch

import forerec as fr
from tests.gpu.stand_in.tensors import unwatched
from tests.gpu.support import interpreted, placed, scenario, train
from tests.support.tables import features, one_table
from tests.support.tables import train as fit

BATCHES = [[[-1, 2**63 - 1], [-5]], [[-1, -1, 7], []], [[7, 2**63 - 1, -5], [-1]]]


@pytest.mark.parametrize(
    "fields",
    [
        {"keyed": (0, 2), "sharding": "table", "pooling": "weighted", "rule": "adam", "schedule": "route"},
        {"keyed": (1, None), "sharding": "grid", "max_norm": 0.5, "accumulation": 2, "meta": True},
        {"keyed": (0, 2), "sharding": "table", "tier": "host", "cache_rows": 30, "schedule": "prefetch"},
    ],
    ids=str,
)
def test_training(gpu, fields):
    found = train(case := scenario(**fields), "cuda")
    with unwatched():
        torch.testing.assert_close(found["weights"], train(case, "cpu")["weights"], rtol=1e-4, atol=2e-5)


@pytest.mark.parametrize("data_type", [fr.DataType.FP32, fr.DataType.BF16])
def test_tritons_kernels_take_any_id_and_round_by_it(data_type):
    def run():
        model = one_table(None, data_type=data_type, padding_idx=-5, expire_after=1)
        fit(model, fr.optim.SGD(model, 0.125), [features(x=bags) for bags in BATCHES])
        return fr.full_state_dict(model)

    expected = run()
    with interpreted():
        torch.testing.assert_close(run(), expected, rtol=1e-6, atol=0)


def test_rows_and_state_move_to_the_gpu_and_serve_from_it(gpu):
    def run(device):
        model = one_table(None, admit_after=1, expected_rows=2)
        fit(model, optimizer := fr.optim.Adagrad(model, 0.1), [features(x=bags) for bags in BATCHES[:2]])
        fit(model.to(device), optimizer, [features(x=BATCHES[2]).to(device)])
        small = fr.quantize(model, "int8")
        plan = fr.plan(small, fr.Topology(1, device), optimizer=None)
        with torch.no_grad():
            return fr.shard(small, plan, devices=[device])(features(x=BATCHES[2]).to(device)).values().cpu()

    found = run("cuda")
    with unwatched():
        torch.testing.assert_close(found, run("cpu"), rtol=1e-4, atol=2e-3)


def test_a_graph_is_not_offered_for_keyed_tables(gpu):
    assert not placed(one_table(None)).program().resident
