import pytest
import torch

import forerec as fr
from forerec.tables import spread
from tests.support.tables import random_features, threads

LIMITS = {"x": 30, "unused": 1000, "y": 30, "z": 7}


def pair(weighted=False, **options):
    """An int8, an fp16 and a float table that shares a feature: unsharded, and loaded for inference."""
    torch.manual_seed(0)
    configs = [
        fr.EmbeddingBagConfig(30, 19, "a", feature_names=["y", "x"], pooling=fr.PoolingType.MEAN, **options),
        fr.EmbeddingBagConfig(7, 4, "b", feature_names=["z"]),
        fr.EmbeddingBagConfig(31, 1, "c", feature_names=["x"]),
    ]
    model = fr.quantize(fr.EmbeddingBagCollection(configs, weighted), {"a": "int8", "b": "fp16"})
    return model, spread(model, fr.plan(model, fr.Topology(1), optimizer=None), ["cpu"]).replicas[0]


@pytest.mark.parametrize("weighted", [False, True])
def test_a_loaded_model_gives_the_unsharded_ones_bits_whatever_the_order_of_keys(weighted):
    model, loaded = pair(weighted)
    for seed in range(12):
        batch = random_features(seed, LIMITS, [1, 5, 600][seed % 3], seed % 4, weighted)
        batch = batch.permute(torch.randperm(4).tolist())
        if seed % 2:
            batch = fr.KeyedJaggedTensor(
                batch.keys(), batch.values(), batch.weights_or_none(), offsets=batch.offsets().int()
            )
        with torch.no_grad(), threads(2):
            assert torch.equal(loaded(batch).values(), model(batch).values())


def changed(**parts):
    sound = {"keys": ["x", "y", "z"], "values": [29, 0, 6], "lengths": [1, 1, 1], "weights": [1.0, 2.0, 3.0]}
    given = sound | parts
    return fr.KeyedJaggedTensor(
        **{k: v if k in ("keys", "stride") or v is None else torch.as_tensor(v) for k, v in given.items()}
    )


@pytest.mark.parametrize(
    "parts",
    [
        {"values": [30, 0, 6]},
        {"values": [0, -1, 6]},
        {"values": [0, 0, 7]},
        {"values": [0, 0, -(2**63)]},
        {"values": [0.0, 0.0, 1.0]},
        {"values": [[0, 0, 1]]},
        {"lengths": [2, -1, 2]},
        {"lengths": [1, 1, 2]},
        {"lengths": [1, 1, 0]},
        {"lengths": [2**63 - 1, 2**63 - 1, 5]},
        {"lengths": [1, 1, 1, 0]},
        {"lengths": None, "offsets": [1, 2, 3, 4]},
        {"stride": 2},
        {"weights": None},
        {"weights": [1.0]},
        {"keys": ["x", "y", "w"]},
    ],
)
def test_a_bad_batch_gets_the_same_error(parts):
    errors = []
    for model in pair(weighted=True):
        with pytest.raises(fr.InputError) as caught:
            model(changed(**parts))
        errors.append(str(caught.value))
    assert errors[0] == errors[1]


@pytest.mark.parametrize(
    "parts",
    [
        {"values": torch.tensor([29, 0, 6], dtype=torch.int32)},
        {"values": torch.tensor([29, 1, 0, 1, 6, 1])[::2]},
        {"lengths": torch.ones(3, dtype=torch.uint8)},
        {"weights": torch.tensor([1, 2, 3], dtype=torch.float64)},
    ],
)
def test_other_types_and_strides_are_converted(parts):
    model, loaded = pair(weighted=True)
    assert torch.equal(loaded(changed(**parts)).values(), model(changed()).values())


@pytest.mark.parametrize("sharding", ["replicated", "row"])
def test_a_worker_exchanges_nothing_if_it_holds_every_table_whole(sharding):
    model, _ = pair(padding_idx=0)
    plan = fr.plan(model, fr.Topology(2), dict.fromkeys("abc", fr.Constraint(sharding)), optimizer=None)
    for replica in spread(model, plan, ["cpu", "cpu"]).replicas:
        assert replica.program().resident == (sharding == "replicated")
        torch.testing.assert_close(replica(changed()).values(), model(changed()).values())
