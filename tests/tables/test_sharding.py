import pytest
import torch
from torch import nn

import forerec as fr
from tests.support.tables import features, loss_of, one_table, placed, weights_of


@pytest.mark.parametrize(
    "init_fn",
    [None, nn.init.normal_, nn.init.trunc_normal_, lambda rows: rows.copy_(torch.randn(rows.shape))],
)
@pytest.mark.parametrize("constraint", [{"sharding": "grid"}, {"tier": "disk", "cache_rows": 5}])
def test_first_values_do_not_depend_on_the_plan_nor_touch_the_global_generator(tmp_path, init_fn, constraint):
    expected = weights_of(one_table(600, 6, init_fn=init_fn))
    model = one_table(600, 6, "meta", init_fn=init_fn)
    state = torch.get_rng_state()
    found = placed(model, tmp_path, **constraint)(features(x=[[row] for row in range(600)])).values()
    assert torch.equal(found, expected)
    assert torch.equal(torch.get_rng_state(), state)
    assert len(expected.unique(dim=0)) == 600


def test_existing_weights_are_kept(tmp_path):
    model = one_table(50)
    nn.init.normal_(model.embedding_bags.t.weight)
    before = weights_of(model).clone()
    assert torch.equal(
        weights_of(placed(model, tmp_path, sharding="grid", tier="disk", cache_rows=2)), before
    )


def test_a_sharded_table_never_silently_stays_untrained():
    model = placed(one_table(), sharding="grid")
    with pytest.raises(fr.UsageError, match="nothing would train"):
        loss_of(model, features(x=[[1]])).backward()
    assert not model.requires_grad_(False)(features(x=[[1]])).values().requires_grad


def test_state_dicts_of_sharded_tables_point_to_the_calls_that_work():
    model = placed(one_table(), sharding="grid")
    with pytest.raises(fr.UsageError, match="full_state_dict"):
        model.state_dict()
    with pytest.raises(fr.UsageError, match="load_full_state_dict"):
        model.load_state_dict(one_table().state_dict())


def sharded(**modules):
    model = nn.ModuleDict({"tables": one_table(device="meta"), **modules})
    return fr.shard(model, fr.plan(model, fr.Topology(1, "cpu")))


def test_meta_layers_get_their_own_first_values_and_stay_tied():
    with torch.device("meta"):
        first, second, norm, attention = (
            nn.Linear(3, 3),
            nn.Linear(3, 3),
            nn.BatchNorm1d(2),
            nn.MultiheadAttention(4, 2),
        )
    second.weight = first.weight
    real = nn.Linear(2, 2)
    before = real.weight.clone()
    model = sharded(first=first, second=second, norm=norm, attention=attention, real=real)
    assert all(tensor.isfinite().all() for tensor in model.state_dict().values())
    assert first.weight is second.weight
    assert (norm.running_var.tolist(), int(norm.num_batches_tracked)) == ([1, 1], 0)
    assert torch.equal(real.weight, before)


def test_a_meta_tensor_that_nothing_initialises_is_named():
    bare, partly = nn.Module(), nn.Linear(2, 2, device="meta")
    bare.scale = nn.Parameter(torch.ones(2, device="meta"))
    partly.register_buffer("order", torch.arange(3, device="meta"))
    with pytest.raises(fr.UsageError, match=r"'bare\.scale'"):
        sharded(bare=bare)
    with pytest.raises(fr.UsageError, match=r"'partly\.order'"):
        sharded(partly=partly)


def test_misuse_of_shard_is_refused():
    model = one_table(device="meta")
    nn.init.zeros_(model.embedding_bags.t.weight)
    with pytest.raises(fr.UsageError, match="init_fn"):
        placed(model)
    with pytest.raises(fr.PlanError, match="storage_dir"):
        placed(one_table(), tier="disk")
    with pytest.raises(fr.PlanError, match="each of the table's 11 rows"):
        fr.shard(one_table(11), fr.plan(one_table(10), fr.Topology(1, "cpu")))
    with pytest.raises(fr.UsageError, match="torchrun"):
        fr.shard(one_table(), fr.plan(one_table(), fr.Topology(2, "cpu")))
    optimizer = fr.optim.SGD(model := one_table())
    with pytest.raises(fr.UsageError, match="shard first"):
        placed(model)
    assert model.optimizer is optimizer
