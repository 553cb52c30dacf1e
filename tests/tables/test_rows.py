"""Rows by id, against a plain matrix."""

import pytest
import torch

import forerec as fr
from tests.ranks.product import shard_as
from tests.support.tables import features, one_table, placed, train, weights_of

VALUES = torch.arange(16.0).view(4, 4)


@pytest.mark.parametrize("tier", ["device", "host", "disk"])
def test_rows_are_written_and_read_on_every_tier_and_keep_their_state(tier, tmp_path):
    def run(model, write):
        optimizer, batch = fr.optim.Adagrad(model, 0.1), features(x=[[1, 7]])
        train(model, optimizer, [batch])
        write(model)
        train(model, optimizer, [batch])
        return model

    @torch.no_grad()
    def assign(model):
        model.tables[0].weight[[2, 7, 9]] = VALUES[1:]

    cache = {} if tier == "device" else {"cache_rows": 2}
    model = placed(one_table(padding_idx=3), tmp_path, tier=tier, **cache)
    run(model, lambda model: fr.write_rows(model, "t", [7, 2, 7, 9], VALUES))
    expected, ids = weights_of(run(one_table(padding_idx=3), assign)), [9, 0, 7, 3, 7, 1, 2]
    expected[3] = 0
    assert torch.equal(fr.read_rows(model, "t", ids), expected[ids])
    assert fr.read_rows(model, "t", []).shape == (0, 4)


@pytest.mark.parametrize("precision", ["fp16", "int8", "int4"])
def test_quantised_rows_read_as_a_lookup_gives_them(precision):
    model = fr.quantize(one_table(width=6), precision)
    fr.write_rows(model, "t", torch.tensor([4]), torch.arange(6)[None] * 3)
    expected = model(features(x=[[4], [0], [9]])).values()
    torch.testing.assert_close(expected[0], torch.arange(6.0) * 3, atol=0.05, rtol=0)
    plan = fr.plan(model, fr.Topology(2, "cpu"), {"t": fr.Constraint("column")})
    for each in (model, fr.shard(model, plan, devices=["cpu", "cpu"])):
        assert torch.equal(fr.read_rows(each, "t", [4, 0, 9]), expected)


@pytest.mark.parametrize(
    ("table", "ids", "message"),
    [
        ("u", [0], "one of the model's tables"),
        ("t", [10], "no id 10"),
        ("t", [0.5], "integers"),
        ("t", [0, 1], "shape"),
    ],
)
def test_bad_arguments_change_nothing(table, ids, message):
    with pytest.raises(fr.InputError, match=message):
        fr.write_rows(model := one_table(), table, ids, VALUES[:1])
    assert torch.equal(weights_of(model), weights_of(one_table()))


def on_ranks(group, sharding):
    model, rank = shard_as(group, one_table(), {"t": fr.Constraint(sharding)}), group.rank()
    with pytest.raises(fr.ForerecError, match="no id 10"):
        fr.read_rows(model, "t", [9 + rank])
    fr.write_rows(model, "t", [[5, 2, 8], [5]][rank], [VALUES[:3], VALUES[3:]][rank])
    expected, ids = weights_of(one_table()), [[5, 0], [8, 2, 5, 1]][rank]
    expected[[2, 8, 5]] = VALUES[1:]
    assert torch.equal(fr.read_rows(model, "t", ids), expected[ids])
    assert torch.equal(weights_of(model), expected)


@pytest.mark.parametrize("sharding", ["table", "row", "column", "replicated"])
def test_each_rank_gives_its_own_ids_and_the_highest_wins(ranks, sharding):
    ranks.run(2, on_ranks, sharding)


@pytest.mark.parametrize("device", [None, "meta"])
@pytest.mark.parametrize("tier", ["device", "host", "disk"])
def test_the_padding_ids_row_starts_and_stays_at_zero(tier, device, tmp_path):
    model = placed(one_table(padding_idx=3, device=device), tmp_path, tier=tier)
    train(model, fr.optim.SGD(model, 0.1, weight_decay=0.1), [features(x=[[3, 4]])])
    assert weights_of(model).any(1).tolist() == [row != 3 for row in range(10)]


@pytest.mark.parametrize("tier", ["device", "disk"])
def test_a_checkpoint_loads_into_a_table_that_has_grown(tier, tmp_path):
    bounds = {"weight_init_min": -1.0, "weight_init_max": 1.0}
    small, large = (
        placed(one_table(n, seed=n, device="meta", **bounds), tmp_path, tier=tier) for n in (6, 9)
    )
    reference = one_table(9, seed=6, **bounds)
    optimizers = {model: fr.optim.Adam(model, 0.1) for model in (small, large, reference)}
    for model, optimizer in optimizers.items():
        train(model, optimizer, [features(x=[[8 if model is large else 1, 5]])])
    fr.save(tmp_path / "saved", small, optimizers[small])
    with pytest.raises(fr.InputError, match="6 × 4 FP32 in it, but 9 × 4"):
        fr.load(tmp_path / "saved", large, optimizers[large])
    fr.load(tmp_path / "saved", large, optimizers[large], grow=True)
    for model in (large, reference):
        train(model, optimizers[model], [features(x=[[5, 8]])])
    assert torch.equal(weights_of(large), weights_of(reference))
