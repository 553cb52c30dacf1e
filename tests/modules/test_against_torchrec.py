"""Each layer takes TorchRec's state dict, and then gives TorchRec's outputs and gradients."""

import pytest
import torch
from torch import nn

import forerec as fr
from tests.support.peer import import_peer
from tests.support.tables import one_table, random_features

ACTIVATIONS = ["relu", "sigmoid", "swish_layernorm", torch.tanh, nn.PReLU, nn.PReLU(), lambda: nn.PReLU()]
LAYERS = [
    *(("mlp.MLP", (6, [5, 3]), {"activation": each}) for each in ACTIVATIONS),
    ("mlp.MLP", (6, [5, 3]), {"bias": False, "activation_on_last": False}),
    ("mlp.MLP", (6, [2048, 1024]), {}),  # Large enough for the kernel.
    ("mlp.Perceptron", (6, 2), {}),
    ("crossnet.CrossNet", (6, 2), {}),
    ("crossnet.LowRankCrossNet", (6, 3, 2), {}),
    ("crossnet.VectorCrossNet", (6, 2), {}),
    ("crossnet.LowRankMixtureCrossNet", (6, 2), {"low_rank": 3}),
    ("crossnet.LowRankMixtureCrossNet", (6, 2, 3, 2, nn.PReLU()), {}),
]


def peer_class(path):
    module, name = path.rsplit(".", 1)
    return getattr(import_peer(f"torchrec.{module}"), name)


def results(module, *inputs):
    output = module(*inputs)
    named = dict(module.named_parameters())
    gradients = torch.autograd.grad(output.sin().sum(), list(named.values()))
    return output, dict(zip(named, gradients, strict=True))


@pytest.mark.parametrize(("path", "arguments", "options"), LAYERS)
def test_a_layer_is_torchrecs(path, arguments, options):
    torch.manual_seed(0)
    theirs = peer_class(f"modules.{path}")(*arguments, **options)
    ours = getattr(fr.modules, path.split(".")[1])(*arguments, **options)
    for parameter in theirs.parameters():
        parameter.data += torch.randn_like(parameter) / (4 * parameter.shape[-1])  # So that no bias is zero.
    ours.load_state_dict(theirs.state_dict())
    values = torch.randn(9, 6)
    torch.testing.assert_close(results(ours, values), results(theirs, values), atol=1e-4, rtol=1e-4)


def test_the_layers_without_parameters_are_torchrecs():
    tensors, groups = [torch.randn(3, 2, 4), torch.randn(3, 5)], ([["b", "a"], ["b"]], ["x", "y"])
    given = random_features(0, {"a": 5, "b": 5})

    def use(kind):
        pooled = kind("sparse.jagged_tensor.KeyedTensor")(["a", "b"], [2, 3], tensors[1])
        features = kind("sparse.jagged_tensor.KeyedJaggedTensor")(
            given.keys(), given.values(), None, given.lengths()
        )
        by_key = kind("sparse.jagged_tensor.ComputeKJTToJTDict")()(features)
        return (
            kind("modules.deepfm.DeepFM")(nn.Tanh())(tensors),
            kind("modules.deepfm.FactorizationMachine")()(tensors),
            dict(kind("modules.regroup.KTRegroupAsDict")(*groups)([pooled])),
            by_key["b"].values(),
            kind("sparse.jagged_tensor.ComputeJTDictToKJT")()(by_key).lengths(),
        )

    def own_class(path):
        return getattr(fr.modules, name := path.split(".")[-1], None) or getattr(fr, name)

    torch.testing.assert_close(use(own_class), use(peer_class))


def test_torchrecs_own_dcn_gives_the_same_on_forerecs_parts(monkeypatch):
    source, torchrec = import_peer("torchrec.models.dlrm"), import_peer("torchrec")

    def built(library):
        configs = [library.EmbeddingBagConfig(9, 4, name, feature_names=[name]) for name in "ab"]
        return source.DLRM_DCN(library.EmbeddingBagCollection(configs), 3, [5, 4], [6, 1], 2, 3)

    theirs = built(torchrec)
    for name in ("MLP", "LowRankCrossNet"):
        monkeypatch.setattr(source, name, getattr(fr.modules, name))
    (ours := built(fr)).load_state_dict(theirs.state_dict())
    assert not any(type(each).__module__.startswith("torchrec.modules") for each in ours.modules())
    given = random_features(0, {"a": 9, "b": 9})
    inputs = (
        torch.randn(6, 3),
        torchrec.KeyedJaggedTensor(given.keys(), given.values(), None, given.lengths()),
    )
    torch.testing.assert_close(results(ours, *inputs), results(theirs, *inputs))


def test_layers_built_on_meta_get_first_values_from_shard():
    with torch.device("meta"):
        layers = {"cross": fr.modules.LowRankMixtureCrossNet(4, 2, 2), "top": fr.modules.MLP(4, [3])}
        model = nn.ModuleDict({"tables": one_table(), **layers})
    fr.shard(model, fr.plan(model, fr.Topology(1, "cpu")))
    for name, parameter in model.named_parameters():
        assert parameter.abs().max() < 10
        assert bool(parameter.any()) != name.startswith("cross.bias"), name


def test_an_unknown_activation_is_refused():
    with pytest.raises(fr.InputError, match="not 'gelu'"):
        fr.modules.MLP(2, [2], activation="gelu")
