"""A model built on meta gets the values and ties that it has when built on the CPU, or an error."""

import copy

import pytest
import torch
from torch import nn

import forerec as fr
from tests.support.tables import one_table


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.tables = one_table(device="meta")
        self.head, self.other = nn.Linear(4, 4), nn.Linear(4, 4)


def sharded(build, **constraint):
    with torch.device("meta"):
        model = build()
    return fr.shard(model, fr.plan(model, fr.Topology(1, "cpu"), {"t": fr.Constraint(**constraint)}))


def with_change(change):
    def build():
        model = Model()
        change(model)
        return model

    return build


def set_tied(model):
    model.other.weight = model.head.weight
    nn.init.normal_(model.other.weight, std=0.02)


def set_in_a_stack(model):
    model.stack = nn.TransformerEncoder(nn.TransformerEncoderLayer(4, 2, 8, batch_first=True), 2)
    nn.init.zeros_(model.stack.layers[1].linear1.bias)


@pytest.mark.parametrize(
    ("change", "named"),
    [
        (lambda m: nn.init.constant_(m.head.bias, -3), "'head.bias' was set"),
        (lambda m: setattr(m.head, "bias", nn.Parameter(torch.full((4,), -3.0))), "'head.bias' was set"),
        (lambda m: setattr(m, "other", copy.deepcopy(m.head)), "'other.weight' was set or copied"),
        (set_tied, "'head.weight' was set"),
        (set_in_a_stack, "'stack.layers.1.linear1.bias' was set"),
    ],
)
def test_a_value_that_meta_would_lose_is_named(change, named):
    with pytest.raises(fr.UsageError, match=f"{named}.*reset_parameters"):
        sharded(with_change(change))


class ThroughData(Model):
    def __init__(self):
        super().__init__()
        self.head.bias.data.fill_(-3)


class ThroughApply(Model):
    def __init__(self):
        super().__init__()
        self.apply(self.start)

    @staticmethod
    def start(layer):
        if isinstance(layer, nn.Linear):
            nn.init.orthogonal_(layer.weight)


@pytest.mark.parametrize(
    ("kind", "named"),
    [
        (ThroughData, r"ThroughData.__init__ .*bias through .data"),
        (ThroughApply, r"weight through orthogonal_"),
    ],
)
def test_a_write_that_leaves_no_trace_on_meta_is_named(kind, named):
    with pytest.raises(fr.UsageError, match=named):
        sharded(kind)


class WithReset(Model):
    def __init__(self):
        super().__init__()
        self.other = nn.Linear(4, 4, device="cpu")
        self.reset_parameters()
        nn.init.ones_(self.other.bias)

    def reset_parameters(self):
        nn.init.constant_(self.head.bias, -3)
        self.head.weight.data.fill_(2)
        self.other.bias.data.zero_()


def test_a_reset_sets_the_meta_layers_and_leaves_real_ones_alone():
    model = sharded(WithReset)
    assert (model.head.bias == -3).all() and (model.head.weight == 2).all() and (model.other.bias == 1).all()


def test_a_real_tensor_in_a_meta_layer_keeps_its_value():
    bias = nn.Parameter(torch.full((4,), -3.0))
    model = sharded(with_change(lambda m: setattr(m.head, "bias", bias)))
    assert model.head.bias is bias and bias.tolist() == [-3] * 4


@pytest.mark.parametrize("wrap", [lambda tensor: tensor, lambda tensor: {"masks": [tensor]}])
def test_a_plain_attribute_on_meta_is_named_each_time(wrap):
    with torch.device("meta"):
        model = Model()
        model.head.scale = wrap(torch.ones(4))
    for _ in range(2):
        with pytest.raises(fr.UsageError, match=r"attribute 'head\.scale'"):
            fr.shard(model, fr.plan(model, fr.Topology(1, "cpu")))
    assert model.head.weight.is_meta


def stock_layers():
    layers = nn.Sequential(
        *(nn.Linear(3, 2), nn.LayerNorm(2), nn.MultiheadAttention(4, 2, add_bias_kv=True), nn.GRU(2, 3)),
        *(nn.BatchNorm1d(2), nn.Embedding(5, 2, padding_idx=0), nn.Conv1d(2, 2, 3), nn.PReLU()),
        *(nn.TransformerEncoderLayer(4, 2, 8), nn.Embedding(5, 2), nn.Linear(2, 5)),
    )
    layers[-1].weight = layers[-2].weight
    return layers


@pytest.mark.parametrize("inference", [False, True])
def test_stock_layers_get_the_values_that_they_have_on_the_cpu(inference):
    with torch.inference_mode(inference):
        model = sharded(lambda: nn.ModuleList([one_table(), stock_layers()]))
    one_table()  # It sets the seed.
    torch.testing.assert_close(model[1].state_dict(), stock_layers().state_dict(), rtol=0, atol=0)


def test_stock_layers_that_copy_theirs_and_converted_ones_are_accepted():
    def add(model):
        model.whole = nn.Transformer(4, 2, 2, 2, 8, batch_first=True)
        model.stack = nn.TransformerDecoder(nn.TransformerDecoderLayer(4, 2, 8), 2)
        model.norm = nn.BatchNorm1d(2).double()
        model.norm(torch.ones(3, 2, dtype=torch.float64))  # A dry run, for shapes.

    assert all(each.isfinite().all() for each in sharded(with_change(add)).state_dict().values())


class Assigning(nn.Module):
    def __init__(self):
        super().__init__()
        self.reset_parameters()

    def reset_parameters(self):
        self.gain = nn.Parameter(torch.full((4,), 7.0))


def test_every_tie_holds():
    def tie(model):
        model.first, model.second, model.output = Assigning(), Assigning(), nn.Linear(4, 10)
        model.second.gain = model.first.gain
        model.other.weight = nn.Parameter(model.head.weight.T)
        model.output.weight = model.tables.embedding_bags.t.weight
        model.head.bias.no_decay = True

    model = sharded(with_change(tie))
    assert model.second.gain is model.first.gain and model.first.gain.tolist() == [7] * 4
    nn.init.normal_(model.head.weight)
    assert torch.equal(model.other.weight, model.head.weight.T)
    assert model.output.weight is model.tables.embedding_bags.t.weight
    assert torch.equal(model.output.weight, one_table().embedding_bags.t.weight)
    assert model.head.bias.no_decay
    with pytest.raises(fr.PlanError, match=r"'output\.weight'.* are one weight"):
        sharded(with_change(tie), tier="host")
