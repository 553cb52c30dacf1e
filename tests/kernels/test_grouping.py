"""On the CPU, no bit depends on where ids are grouped, or on the threads."""

import math

import pytest
import torch

import forerec as fr
from forerec.kernels.cpu.group import Grouper
from tests.support.tables import OPTIMIZERS, one_table, random_features, threads

ROWS = [1, 7, 300, 5000, 70_000, 40, 900, 2**12, 2**12 + 1, 64]


def trained(rule, width, data_type, count, grouped_first):
    torch.manual_seed(0)
    configs = [
        fr.EmbeddingBagConfig(
            rows,
            width,
            f"t{n}",
            data_type,
            [f"f{n}", f"g{n}"][: 1 + (n == 2)],
            padding_idx=0 if n == 1 else None,
            pooling=fr.PoolingType.MEAN if n % 3 == 2 else fr.PoolingType.SUM,
        )
        for n, rows in enumerate(ROWS)
    ]
    model = fr.EmbeddingBagCollection(configs)
    limits = {name: config.num_embeddings for config in configs for name in config.feature_names}
    optimizer = OPTIMIZERS[rule](model, lr=0.1)
    with threads(count):
        for seed, (samples, longest) in enumerate([(400, 5), (0, 3), (3, 0), (1, 1), (700, 2)]):
            output = model(random_features(seed, limits, samples, longest)).values()
            output.backward(output.detach() - 1)
            if grouped_first:
                fr.clip_grad_norm_(model, math.inf)
            optimizer.step()
            optimizer.zero_grad()
    return model.state_dict(), optimizer.state_dict()["state"]


@pytest.mark.parametrize(
    ("rule", "width", "data_type"),
    [*((rule, 21, fr.DataType.FP32) for rule in OPTIMIZERS), ("rowwise_adagrad", 64, fr.DataType.BF16)],
)
def test_grouping_within_the_update_changes_no_bit(rule, width, data_type, monkeypatch):
    apart, real = [], Grouper.__call__
    monkeypatch.setattr(Grouper, "__call__", lambda *given: apart.append(True) or real(*given))
    expected = trained(rule, width, data_type, 1, grouped_first=True)
    for count in (1, 2, 8):  # On eight threads, whole tables are too large a share.
        apart.clear()
        torch.testing.assert_close(trained(rule, width, data_type, count, False), expected, rtol=0, atol=0)
        assert bool(apart) == (count == 8)


@pytest.mark.parametrize(
    ("width", "samples", "longest"), [(64, 40_000, 2), (80, 30_000, 1), (70, 32_000, 1), (64, 5, 4000)]
)
def test_outputs_larger_than_the_caches_and_very_long_bags_equal_torchs(width, samples, longest):
    model, batch = one_table(500, width), random_features(0, {"x": 500}, samples, longest)
    weight = model.embedding_bags["t"].weight
    expected = torch.nn.functional.embedding_bag(batch.values(), weight, batch.offsets()[:-1], mode="sum")
    torch.testing.assert_close(model(batch).values(), expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("accumulated", [1, 2])
def test_a_batch_in_the_tables_order_trains_as_one_in_any_other(accumulated):
    def after(order):
        torch.manual_seed(0)
        mean = fr.EmbeddingBagConfig(50, 6, "b", feature_names=["y", "z"], pooling=fr.PoolingType.MEAN)
        model = fr.EmbeddingBagCollection([fr.EmbeddingBagConfig(9, 3, "a", feature_names=["x"]), mean])
        optimizer = fr.optim.Adam(model, lr=0.1)
        for seed in range(8):
            batch = random_features(seed, {"x": 9, "y": 50, "z": 50}, 1 + seed % 3).permute(order)
            output = model(batch).values()
            batch.values().zero_()  # The user may reuse it.
            output.backward(output.detach() - 1)
            if seed % accumulated == 0:
                optimizer.step()
                optimizer.zero_grad()
                table = model.embedding_bags["a"]
                table.weight.data = table.weight.data.clone()  # Or move a table.
        return model.state_dict()

    expected = after([2, 0, 1])
    torch.testing.assert_close(after([0, 1, 2]), expected, rtol=0, atol=0)
