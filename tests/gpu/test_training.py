import contextlib
import sys

import pytest
import torch

import forerec as fr
from forerec.sparse.nests import tensors_in
from tests.gpu.stand_in.tensors import unwatched
from tests.gpu.support import ON_GPU, check, placed, scenario, stream_delays, train
from tests.ranks import product
from tests.ranks.scenario import RULES
from tests.support.tables import loss_of, one_table, random_features, weights_of
from tests.support.tables import train as fit


@pytest.mark.parametrize(
    "fields",
    [
        {"sharding": "table", "pooling": "weighted", "rule": "sgd"},
        {"sharding": "grid", "exchange": "rows", "pooling": "weighted", "max_norm": 0.5, "meta": True},
        {"sharding": "grid", "exchange": "pooled", "pooling": "mean", "rule": "adam", "accumulation": 2},
        {"sharding": "table", "rule": "adagrad", "tier": "disk", "cache_rows": 8},
    ],
    ids=str,
)
def test_training_matches_plain_pytorch(gpu, fields):
    check(scenario(steps=2, **fields), "cuda")


@pytest.mark.parametrize(
    ("schedule", "fields"),
    [
        ("prefetch", {"sharding": "table", "tier": "host", "cache_rows": 12, "rule": "adam"}),
        ("early-lookup", {"sharding": "row", "exchange": "pooled", "pooling": "weighted"}),
    ],
)
def test_a_pipeline_matches_plain_pytorch_under_delays(gpu, schedule, fields):
    with stream_delays(0) if gpu == "cuda" else product.random_delays(0):
        check(scenario(**fields, schedule=schedule), "cuda")


@pytest.mark.parametrize("seed", [pytest.param(seed, marks=ON_GPU) for seed in range(4)])
@pytest.mark.parametrize("schedule", ["sync", "route", "prefetch", "early-lookup"])
@pytest.mark.parametrize("tier", ["device", "host", "disk"])
def test_every_exact_schedule_and_tier_matches_plain_pytorch_under_stream_delays(tier, schedule, seed):
    fields = {"pooling": ["sum", "weighted"][seed % 2], "rule": RULES[seed], "accumulation": 1 + seed // 3}
    with stream_delays(seed):
        check(scenario(seed=seed, tier=tier, cache_rows=12, schedule=schedule, steps=8, **fields), "cuda")


def test_the_stale_schedule_gives_what_it_gives_on_the_cpu(gpu):
    case = scenario(sharding="table", tier="host", cache_rows=12, schedule="stale")
    with stream_delays(1) if gpu == "cuda" else contextlib.nullcontext():
        found = train(case, "cuda")
    with unwatched():
        torch.testing.assert_close(found["weights"], train(case, "cpu")["weights"], rtol=1e-4, atol=2e-5)


@pytest.mark.parametrize("tier", ["device", "host"])
def test_sequences_train_as_nn_embedding_does(gpu, tier):
    model = placed(fr.EmbeddingCollection([fr.EmbeddingConfig(30, 5, "x")]), tier=tier, sharding="row")
    plain = torch.nn.Embedding.from_pretrained(weights_of(model).cpu(), freeze=False)
    batches = [random_features(seed, {"x": 30}) for seed in range(3)]
    optimizers = fr.optim.SGD(model, 0.1), torch.optim.SGD(plain.parameters(), 0.1)
    for given, batch in zip(batches, fr.prefetch(model, batches), strict=True):
        model(batch)["x"].values().sin().sum().backward()
        plain(given.values()).sin().sum().backward()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    torch.testing.assert_close(weights_of(model).cpu(), plain.weight.detach())


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"data_type": fr.DataType.BF16},
        {"data_type": fr.DataType.INT8},
        {"init_fn": torch.nn.init.normal_},
    ],
    ids=["fp32", "bf16", "int8", "init_fn"],
)
def test_a_seed_gives_the_same_first_values_as_on_the_cpu(gpu, options):
    on_gpu, ids = one_table(device="cuda", **options), range(one_table().tables[0].num_embeddings)
    assert on_gpu.tables[0].weight.device == torch.device("cuda", 0)
    assert torch.equal(fr.read_rows(on_gpu, "t", ids), fr.read_rows(one_table(**options), "t", ids))


def test_a_collection_takes_its_optimizer_state_along_to_the_gpu_and_back(gpu):
    model, expected, batches = one_table(), one_table(), [random_features(s, {"x": 10}) for s in range(3)]
    optimizer = fr.optim.Adam(model, 0.1)
    for device, batch in zip(["cpu", "cuda", "cpu"], batches, strict=True):
        fit(model.to(device), optimizer, [batch.to(device)])
    fit(expected, fr.optim.Adam(expected, 0.1), batches)
    torch.testing.assert_close(weights_of(model), weights_of(expected))


def test_a_move_that_would_lose_something_is_refused(gpu):
    with pytest.raises(fr.UsageError, match="sharded tables cannot move"):
        placed(one_table(), sharding="row", tier="host").cpu()
    model = one_table()
    optimizer = fr.optim.Adam(model)
    loss_of(model, random_features(0, {"x": 10})).backward()
    with pytest.raises(fr.UsageError, match="zero_grad"):
        model.cuda()
    optimizer.zero_grad()
    with pytest.raises(fr.InputError, match="no kernels for 'meta'"):
        model.to("meta")
    assert model.device.type == "cpu"


def test_a_checkpoint_of_a_cached_table_resumes_on_the_cpu(gpu, tmp_path):
    batches = [random_features(seed, {"x": 30}) for seed in range(4)]
    model, resumed, expected = placed(one_table(30), tier="disk", cache_rows=12), one_table(30), one_table(30)
    optimizers = [fr.optim.Adam(each, 0.1) for each in (model, resumed, expected)]
    fit(model, optimizers[0], fr.prefetch(model, batches[:3]))
    fr.save(tmp_path / "saved", model, optimizers[:1])
    fr.load(tmp_path / "saved", resumed, optimizers[1:2])
    fit(resumed, optimizers[1], batches[3:])
    fit(expected, optimizers[2], batches)
    torch.testing.assert_close(weights_of(resumed), weights_of(expected))
    fr.load(tmp_path / "saved", model, optimizers[:1])
    fit(model, optimizers[0], fr.prefetch(model, batches[3:]))
    torch.testing.assert_close(weights_of(model).cpu(), weights_of(expected))


@pytest.mark.parametrize("memory", ["pageable", "pinned", "device"])
def test_a_loader_may_reuse_its_tensors(gpu, memory):
    buffer = torch.zeros(2, device="cuda" if memory == "device" else "cpu", pin_memory=memory == "pinned")
    batches = fr.prefetch(one_table(device="cuda"), (buffer.fill_(n) for n in range(5)))
    assert [batch.tolist() for batch in batches] == [[n, n] for n in range(5)]


def test_a_listed_batch_that_is_changed_after_its_copy_is_caught(gpu):
    batches = [torch.zeros(2) for _ in range(3)]
    with pytest.raises(fr.UsageError, match="changed in place"):
        for _ in fr.prefetch(one_table(device="cuda"), batches):
            batches[1].add_(1)


@pytest.mark.parametrize("tier", ["device", "host"])
def test_under_autocast_lookups_and_their_gradients_stay_float32(device, tier):
    model = placed(one_table(30, 8), device, tier=tier)
    dense, optimizer = torch.nn.Linear(8, 1).to(device), fr.optim.SGD(model, 0.1)
    start = weights_of(model).to(device, copy=True)
    plain = torch.nn.EmbeddingBag.from_pretrained(start, False, mode="sum", include_last_offset=True)
    batch = random_features(0, {"x": 30}).to(device)
    with torch.autocast(device, torch.bfloat16):
        pooled = model(batch).values()
        scores = [dense(pooled), dense(plain(batch.values(), batch.offsets().long()))]
        assert fr.dot_interaction(dense(pooled).expand(-1, 8), pooled[:, None]).dtype == torch.float32
    assert (pooled.dtype, scores[0].dtype) == (torch.float32, torch.bfloat16)
    sum(each.float().sum() for each in scores).backward()
    optimizer.step()
    torch.testing.assert_close(weights_of(model).to(device), plain.weight.detach() - 0.1 * plain.weight.grad)


def test_autocast_leaves_first_values_alone():
    def product(rows):
        rows.copy_(torch.randn(len(rows), 3) @ torch.randn(3, 4))

    with torch.autocast("cpu", torch.bfloat16):
        found = weights_of(one_table(init_fn=product))
    assert torch.equal(found, weights_of(one_table(init_fn=product)))


def test_every_kind_of_tensor_in_a_batch_reaches_the_gpu(gpu):
    ones = torch.ones(1, dtype=torch.int64).expand(3)
    batch = {
        "keyed": fr.KeyedTensor(["k"], [2], torch.eye(2)),
        "rest": (fr.JaggedTensor(torch.arange(3), lengths=ones), [ones], "text"),
    }
    (found,) = fr.prefetch(one_table(device="cuda"), [batch])
    for given, copied in zip(tensors_in(batch), tensors_in(found), strict=True):
        assert copied.is_cuda
        assert torch.equal(copied.cpu(), given)
    assert found["rest"][2] == "text"


def test_a_missing_device_or_triton_is_named(monkeypatch):
    with pytest.raises(fr.InputError, match="there is no device cuda:99"):
        one_table(device="cuda:99")
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 100)
    monkeypatch.setitem(sys.modules, "triton", None)
    with pytest.raises(fr.InputError, match="need Triton"):
        one_table(device="cuda:99")
