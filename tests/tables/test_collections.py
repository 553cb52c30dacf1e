import copy
import random

import pytest
import torch
from torch import nn

import forerec as fr
from tests.support.peer import import_peer
from tests.support.tables import features, loss_of, one_table, placed, random_features, train, weights_of

LIMITS = {"unused": 5, "y": 11, "own": 7, "x": 11}


def unlike_tables(library, kind, widths):
    pooled = kind == "EmbeddingBagConfig"
    shapes = {"a": (11, ["x", "y"], "MEAN"), "b": (30, ["x"], "SUM"), "own": (7, [], "SUM")}
    return [
        getattr(library, kind)(
            rows,
            width,
            name,
            feature_names=names,
            **({"pooling": library.PoolingType[pooling]} if pooled else {}),
        )
        for (name, (rows, names, pooling)), width in zip(shapes.items(), widths, strict=True)
    ]


def for_peer(torchrec, batch):
    weights = batch.weights_or_none()
    weights = None if weights is None else weights.detach().requires_grad_()
    return torchrec.KeyedJaggedTensor(batch.keys(), batch.values(), weights, batch.lengths())


def gradients(model):
    return {name: parameter.grad for name, parameter in model.named_parameters()}


@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("seed", range(6))
def test_pooled_outputs_gradients_and_state_dicts_equal_torchrecs(seed, weighted):
    torchrec = import_peer("torchrec")
    widths = random.Random(seed).sample([1, 3, 4, 16, 23, 64, 85, 150], 3)
    configs = [unlike_tables(library, "EmbeddingBagConfig", widths) for library in (fr, torchrec)]
    if weighted:  # The peer has no weighted mean.
        configs[0][0].pooling, configs[1][0].pooling = fr.PoolingType.SUM, torchrec.PoolingType.SUM
    ours, theirs = (
        fr.EmbeddingBagCollection(configs[0], weighted),
        torchrec.EmbeddingBagCollection(configs[1], weighted),
    )
    ours.load_state_dict(theirs.state_dict())
    batch = random_features(seed, LIMITS, weighted=weighted)
    peer_batch = for_peer(torchrec, batch)
    found, expected = ours(batch), theirs(peer_batch)
    assert (found.keys(), found.length_per_key()) == (expected.keys(), expected.length_per_key())
    torch.testing.assert_close(found.values(), expected.values())
    for result in (found, expected):
        result.values().sin().sum().backward()
    torch.testing.assert_close(gradients(ours), gradients(theirs))
    if weighted:
        torch.testing.assert_close(batch.weights().grad, peer_batch.weights().grad)
    assert ours.is_weighted() == theirs.is_weighted()
    assert ours.embedding_bag_configs() == configs[0]


@pytest.mark.parametrize("seed", range(4))
def test_sequences_and_their_gradients_equal_torchrecs(seed):
    torchrec = import_peer("torchrec")
    ours, theirs = (
        library.EmbeddingCollection(unlike_tables(library, "EmbeddingConfig", [21] * 3), need_indices=True)
        for library in (fr, torchrec)
    )
    theirs.load_state_dict(ours.state_dict())
    batch = random_features(seed, LIMITS)
    results = ours(batch), theirs(for_peer(torchrec, batch))
    found, expected = (
        [(name, j.values(), j.lengths(), j.weights()) for name, j in r.items()] for r in results
    )
    assert [entry[0] for entry in found] == [entry[0] for entry in expected]
    torch.testing.assert_close([entry[1:] for entry in found], [entry[1:] for entry in expected])
    for result in results:
        sum(jagged.values().sin().sum() for jagged in result.values()).backward()
    torch.testing.assert_close(gradients(ours), gradients(theirs))
    assert ours.embedding_names_by_table() == theirs.embedding_names_by_table()
    assert ours.embedding_dim() == theirs.embedding_dim()


@pytest.mark.parametrize("pooling", list(fr.PoolingType))
def test_a_padding_id_is_left_out_as_in_embedding_bag(pooling):
    model, batch = one_table(pooling=pooling, padding_idx=2), features(x=[[2], [1, 2, 3], [], [2, 2, 9]])
    plain = nn.EmbeddingBag(10, 4, mode=pooling.name.lower(), padding_idx=2, include_last_offset=True)
    plain.load_state_dict(model.embedding_bags.t.state_dict())
    found, expected = model(batch).values(), plain(batch.values(), batch.offsets().long())
    (found.exp().sum() + expected.exp().sum()).backward()
    torch.testing.assert_close((found, model.embedding_bags.t.weight.grad), (expected, plain.weight.grad))


@pytest.mark.parametrize("bags", [[[], [1, 3], [], [5], []], [[], [], []], []])
@pytest.mark.parametrize("deferred", [False, True])
def test_empty_bags_and_empty_batches_give_zeros_and_go_backward(bags, deferred):
    model = one_table(pooling=fr.PoolingType.MEAN)
    optimizer = fr.optim.SGD(model, 1.0) if deferred else torch.optim.SGD(model.parameters(), 1.0)
    expected = weights_of(model).clone()
    output = model(features(x=bags)).values()
    assert output.shape == (len(bags), 4)
    output.sum().backward()
    optimizer.step()
    for bag, vector in zip(bags, output, strict=True):
        torch.testing.assert_close(vector, expected[bag].mean(0) if bag else torch.zeros(4))
        expected[bag] -= 1 / max(len(bag), 1)
    torch.testing.assert_close(weights_of(model), expected)


def raw(values, **parts):
    return fr.KeyedJaggedTensor(["x"], torch.tensor(values), **{k: torch.tensor(v) for k, v in parts.items()})


@pytest.mark.parametrize(
    ("batch", "message"),
    [
        (features(x=[[1], [-1]]), "feature 'x' has id -1, but table 't' has 10 rows"),
        (features(x=[[10], []]), "feature 'x' has id 10, but table 't' has 10 rows"),
        (features(x=[[0, 2**40]]), "feature 'x' has id 1099511627776, but table 't' has 10 rows"),
        (features(x=[[-(2**63)]]), "has id -9223372036854775808"),
        (raw([1, 2, 3], lengths=[1, 1]), r"add up to 2, but it has 3 ids. By feature: \{'x': 2\}"),
        (raw([1, 2, 3], lengths=[5, -2]), "feature 'x' has length 5 in sample 0"),
        (raw([1], lengths=[2**63 - 1, 2**63 - 1, 3]), "feature 'x' has length 9,223"),
        (raw([1, 2, 3], offsets=[0, 3, 2, 3]), "feature 'x' has length -1 in sample 1"),
        (raw([1, 2], offsets=[1, 3]), "offsets must start at 0"),
        (raw([1.5], lengths=[1]), "ids must be a vector of integers"),
        (features(y=[[1]]), r"lacks the features \['x'\]"),
        (fr.KeyedJaggedTensor.concat([features(x=[[1]])] * 2), "more than once"),
        (torch.tensor([1]), "takes a forerec.KeyedJaggedTensor"),
    ],
)
def test_a_bad_third_batch_is_named_and_updates_nothing(batch, message):
    model = one_table()
    optimizer = fr.optim.SGD(model, 0.1)
    train(model, optimizer, [features(x=[[1]]), features(x=[[0, 9]])])
    before = weights_of(model).clone()
    with pytest.raises(fr.InputError, match=message):
        train(model, optimizer, [batch])
    optimizer.step()
    assert torch.equal(weights_of(model), before)


@pytest.mark.parametrize(
    "constraint",
    [
        {},
        {"sharding": "grid", "exchange": "rows"},
        {"sharding": "grid", "exchange": "pooled"},
        {"tier": "host", "cache_rows": 3},
    ],
)
def test_outputs_keep_the_declared_order_under_every_plan(constraint):
    shapes = [("c", 4, fr.PoolingType.SUM), ("a", 12, fr.PoolingType.MEAN), ("b", 8, fr.PoolingType.SUM)]
    configs = [
        fr.EmbeddingBagConfig(6, width, name, pooling=pooling, init_fn=lambda rows, w=width: rows.fill_(w))
        for name, width, pooling in shapes
    ]
    model = placed(fr.EmbeddingBagCollection(configs, device="meta"), **constraint)
    found = model(features(a=[[0, 1]], b=[[2, 5]], c=[[3, 4]]))
    assert found.keys() == ["c", "a", "b"]
    assert found.values()[0].tolist() == [8] * 4 + [12] * 12 + [16] * 8


def test_int32_ids_reach_past_two_to_the_31_elements(monkeypatch):
    monkeypatch.setattr("forerec.storage.resident._fill", lambda *_: None)  # So its 8 GB are never touched.
    model, last = one_table(2**25 + 8, 64), 2**25 + 7
    weight = model.embedding_bags.t.weight
    weight.data[last] = 3
    optimizer = fr.optim.RowWiseAdagrad(model, 1.0)
    batch = fr.KeyedJaggedTensor(["x"], torch.tensor([last], dtype=torch.int32), lengths=torch.tensor([1]))
    assert model(batch).values().tolist() == [[3] * 64]
    train(model, optimizer, [batch])
    assert (weight[last].tolist(), weight[7].tolist()) == ([2] * 64, [0] * 64)


def test_the_batch_is_left_as_it_was_and_may_be_overwritten_before_the_step():
    model, expected, batch = one_table(), one_table(), features(x=[[3, 1], [1]])
    optimizer = fr.optim.SGD(model, 0.1)
    loss = loss_of(model, batch)
    assert (batch.values().tolist(), batch.lengths().tolist()) == ([3, 1, 1], [2, 1])
    batch.values().fill_(2**50)
    loss.backward()
    optimizer.step()
    train(expected, torch.optim.SGD(expected.parameters(), 0.1), [features(x=[[3, 1], [1]])])
    torch.testing.assert_close(weights_of(model), weights_of(expected))


def test_a_copy_is_independent_and_trains_with_any_optimizer():
    model = one_table()
    optimizer = fr.optim.Adam(model)
    train(model, optimizer, [features(x=[[1]])])
    twin, before = copy.deepcopy(model), weights_of(model).clone()
    train(twin, torch.optim.SGD(twin.parameters(), 0.1), [features(x=[[2]])])
    assert torch.equal(weights_of(model), before)
    assert (weights_of(twin) != before).any(1).nonzero().tolist() == [[2]]


def test_replaced_weights_are_used_and_those_of_another_type_refused():
    model = one_table()
    model(features(x=[[1]]))
    model.load_state_dict({"embedding_bags.t.weight": torch.full((10, 4), 2.0)}, assign=True)
    assert model(features(x=[[1, 2]])).values().tolist() == [[4] * 4]
    with pytest.raises(fr.UsageError, match="data_type"):
        model.double()(features(x=[[1]]))


def test_a_meta_collection_gives_shapes_for_meta_inputs_and_an_error_for_real_ones():
    model, batch = one_table(10**12, device="meta"), features(x=[[1], [2], []])
    output = model(batch.to("meta")).values()
    assert output.is_meta and output.shape == (3, 4)
    with pytest.raises(fr.UsageError, match="still on the meta device"):
        model(batch)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: fr.EmbeddingBagCollection([]), "at least one table"),
        (lambda: fr.EmbeddingBagCollection([fr.EmbeddingBagConfig(2, 2, "a")] * 2), "both named 'a'"),
        (lambda: fr.EmbeddingBagCollection([fr.EmbeddingBagConfig(2, 2, "a.b")]), "cannot name a table"),
        (lambda: fr.EmbeddingCollection([fr.EmbeddingBagConfig(2, 2, "a")]), "forerec.EmbeddingConfig"),
        (lambda: one_table(0), "num_embeddings must be"),
        (lambda: one_table(padding_idx=10), "padding_idx 10"),
        (lambda: one_table(init_fn=lambda rows: rows * 0), "in place"),
    ],
)
def test_a_wrong_declaration_is_refused(build, message):
    with pytest.raises(fr.InputError, match=message):
        build()
