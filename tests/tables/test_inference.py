import itertools
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

import forerec as fr
from forerec.storage import StoredRows
from forerec.tables import spread
from tests.support.tables import features, one_table, placed, random_features, train, weights_of

LIMITS = {"a": 40, "b": 9, "c": 300}
SHARDINGS = ["table", "row", "column", "grid", "replicated"]
MIXED = {"a": "int4", "b": "int8", "c": "fp16"}


class Model(nn.Module):
    def __init__(self, device=None):
        super().__init__()
        torch.manual_seed(0)
        widths, mean = {"a": 5, "b": 6, "c": 21}, fr.PoolingType.MEAN
        configs = [fr.EmbeddingBagConfig(LIMITS[n], width, n, pooling=mean) for n, width in widths.items()]
        self.pooled = fr.EmbeddingBagCollection(configs, device=device)
        self.history = fr.EmbeddingCollection([fr.EmbeddingConfig(40, 7, "a")], device=device)
        self.head = nn.Linear(32, 2, device=device)

    def forward(self, batch):
        return self.head(self.pooled(batch).values()), self.history(batch)["a"].values()


def plan_for(model, count, device_type="cpu", **constraint):
    constraints = dict.fromkeys(LIMITS, fr.Constraint(**constraint))
    return fr.plan(model, fr.Topology(count, device_type), constraints, optimizer=None)


@pytest.mark.parametrize("width", [1, 5, 6, 16, 64, 151])
@pytest.mark.parametrize(("precision", "levels"), [("int4", 15), ("int8", 255), ("fp16", None)])
def test_the_error_is_within_half_a_step_and_a_constant_row_is_exact(precision, levels, width):
    model = one_table(30, width, init_fn=nn.init.normal_)
    weights = model.embedding_bags.t.weight.detach()
    weights[3], weights[4] = 0.25, weights[4] * 1e-12
    quantised = fr.quantize(model, precision)
    found = quantised(features(x=[[row] for row in range(30)])).values()
    step = (
        (weights.amax(1, True) - weights.amin(1, True)) / levels if levels else weights.abs() / 1024 + 2**-24
    )
    assert ((found - weights).abs() <= step / 2 + 1e-6 * weights.abs().amax(1, True)).all()
    assert found[3].tolist() == [0.25] * width
    batch = random_features(0, {"x": 30})
    expected = nn.functional.embedding_bag(batch.values(), found, batch.offsets()[:-1], mode="sum")
    torch.testing.assert_close(quantised(batch).values(), expected)
    torch.testing.assert_close(weights_of(quantised).float(), found)
    assert quantised.embedding_bags.t.stored.nbytes == 30 * fr.DataType[precision.upper()].row_bytes(width)
    assert model.embedding_bags.t.weight.requires_grad


@pytest.mark.parametrize(("count", "sharding"), [*itertools.product((1, 2, 3, 4), SHARDINGS)])
def test_every_replica_under_every_sharding_gives_the_unsharded_outputs(count, sharding):
    model = fr.quantize(Model(), MIXED)
    replicas = fr.shard(model, plan_for(model, count, sharding=sharding), devices=["cpu"] * count).replicas
    batches = [random_features(seed, LIMITS, samples=seed % 5) for seed in range(12)]
    with ThreadPoolExecutor(4) as pool:
        found = list(pool.map(lambda replica, batch: replica(batch), itertools.cycle(replicas), batches))
    torch.testing.assert_close(found, [model(batch) for batch in batches])


@pytest.mark.parametrize("sharding", SHARDINGS)
def test_rows_that_a_stored_table_lacks_have_their_first_values(sharding):
    model, ids = Model(), torch.tensor([0, 3, 8])
    for table in model.pooled.tables:
        table.weight.data[ids] = torch.randn(3, table.spec.width)
    whole, empty = fr.quantize(model, MIXED), fr.quantize(Model("meta"), MIXED)
    empty.head = whole.head
    stored = {key: StoredRows(table.stored[ids], ids) for key, table in fr.tables.named_tables(whole).items()}
    sparse = spread(empty, plan_for(empty, 2, sharding=sharding), ["cpu", "cpu"], stored.__getitem__)
    batch = random_features(0, LIMITS, samples=30)
    torch.testing.assert_close(sparse(batch), whole(batch))


@pytest.mark.parametrize("constraint", [{"sharding": "grid"}, {"tier": "disk", "cache_rows": 3}])
def test_a_sharded_model_quantises_and_a_quantised_one_shards(tmp_path, constraint):
    whole, sharded = one_table(50, 5), placed(one_table(50, 5, "meta"), tmp_path, **constraint)
    for model in (whole, sharded):
        train(model, fr.optim.SGD(model, 0.1), [features(x=[[1], [7], [30]])])
    batch, expected = features(x=[[row] for row in range(50)]), fr.quantize(whole, "int4")
    for model in (fr.quantize(sharded, "int4"), placed(fr.quantize(whole, "int4"), tmp_path, **constraint)):
        assert torch.equal(model(batch).values(), expected(batch).values())


@pytest.mark.parametrize("sharding", SHARDINGS)
def test_a_meta_model_is_sharded_for_gpus_and_gives_shapes_without_allocating(sharding):
    model = fr.quantize(Model("meta"), MIXED)
    plan = fr.Plan.from_json(plan_for(model, 4, "cuda", sharding=sharding).to_json())
    sharded = fr.shard(model, plan, devices=[f"meta:{rank}" for rank in range(4)])
    batch = random_features(0, LIMITS).sync()
    scores, rows = sharded(batch.to("meta"))
    assert (scores.shape, rows.shape) == ((6, 2), (batch.length_per_key()[0], 7))
    matrices = [matrix for shards in sharded.shards.values() for _, matrix in shards]
    assert {tensor.device for tensor in (scores, rows, *matrices, *sharded.parameters())} == {
        torch.device("meta")
    }
    assert sum(matrix.nbytes for matrix in matrices) == sum(rank.device_bytes for rank in plan.estimates)
    assert fr.tables.parse_devices(["cpu:1", "cpu"]) == [torch.device("cpu")] * 2
    with pytest.raises(fr.UsageError, match="still on the meta device"):
        sharded(batch)


@pytest.mark.parametrize("sharding", ["table", "grid"])
def test_weights_that_were_never_loaded_are_an_error(sharding):
    model = fr.quantize(one_table(device="meta"), "int8")
    with pytest.raises(fr.UsageError, match="never loaded"):
        fr.shard(model, fr.plan(model, fr.Topology(2)), devices=["cpu", "cpu"])
    model, source, batch = placed(model, sharding=sharding), one_table(seed=1), features(x=[[1, 2]])
    with pytest.raises(fr.UsageError, match="never loaded"):
        model(batch)
    fr.load_full_state_dict(model, source.state_dict())
    torch.testing.assert_close(model(batch).values(), fr.quantize(source, "int8")(batch).values())


def test_what_cannot_be_quantised_or_trained_is_refused():
    model = one_table(4, 16, init_fn=lambda rows: rows.fill_(1e6))
    with pytest.raises(fr.InputError, match="fp16 cannot hold"):
        fr.quantize(model, "fp16")
    with pytest.raises(fr.InputError, match="one of fp32, fp16, int8, int4"):
        fr.quantize(model, "int2")
    with pytest.raises(fr.InputError, match=r"no tables \['u'\]"):
        fr.quantize(model, {"u": "int8"})
    with pytest.raises(fr.UsageError, match="quantised for inference"):
        fr.optim.SGD(fr.quantize(model, "int8"))
    with pytest.raises(
        fr.UsageError, match="is INT4"
    ):  # Its rows have as many bytes as the others have floats.
        fr.quantize(model, "int4").load_state_dict(model.state_dict())
    model.embedding_bags.t.weight.data[0, 0] = torch.inf
    with pytest.raises(fr.InputError, match="not finite"):
        fr.quantize(model, "int8")
