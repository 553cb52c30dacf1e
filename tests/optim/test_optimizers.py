import math

import pytest
import torch
from torch import nn
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

import forerec as fr
from tests.ranks.reference import RowWiseAdagrad
from tests.support.tables import (
    OPTIMIZERS,
    features,
    loss_of,
    one_table,
    placed,
    random_features,
    train,
    weights_of,
)

PLAIN = {
    "sgd": lambda weights: torch.optim.SGD(weights, 0.1),
    "adagrad": lambda weights: torch.optim.Adagrad(weights, 0.1),
    "rowwise_adagrad": lambda weights: RowWiseAdagrad(weights, 0.1, 1e-8),
    "adam": lambda weights: torch.optim.SparseAdam(weights, 0.1),
}


def state_of(model):
    (block,) = model.tables[0].read_blocks(1 << 30)
    return block.state


@pytest.mark.parametrize("width", [1, 7, 64, 150])
@pytest.mark.parametrize("rule", OPTIMIZERS)
def test_weights_and_state_follow_plain_pytorch(rule, width):
    model = one_table(40, width)
    plain = nn.EmbeddingBag.from_pretrained(
        weights_of(model).clone(), freeze=False, mode="sum", sparse=rule == "adam", include_last_offset=True
    )
    ours, theirs = OPTIMIZERS[rule](model, lr=0.1), PLAIN[rule](list(plain.parameters()))
    for seed in range(5):
        batch = random_features(seed, {"x": 40})
        train(model, ours, [batch])
        (plain(batch.values(), batch.offsets()) - 1).square().sum().backward()
        theirs.step()
        theirs.zero_grad()
    expected = {name: value for name, value in theirs.state[plain.weight].items() if name != "step"}
    torch.testing.assert_close(
        (weights_of(model), state_of(model)), (plain.weight, expected), rtol=1e-4, atol=1e-5
    )


def test_a_stock_scheduler_is_followed_exactly_across_a_resume(tmp_path):
    def build():
        model = one_table(init_fn=nn.init.zeros_)
        optimizer = fr.optim.SGD(model, 1.0)
        return (
            model,
            optimizer,
            torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: [0, 0.1, 0.01, 5][step]),
        )

    def step(model, optimizer, scheduler, row):
        model(features(x=[[row]])).values().sum().backward()
        optimizer.step()
        optimizer.zero_grad()
        scheduler.step()

    model, optimizer, scheduler = first = build()
    step(*first, row=0)
    fr.save(tmp_path / "saved", model, [optimizer], extra=scheduler.state_dict())
    model, optimizer, scheduler = second = build()
    scheduler.load_state_dict(fr.load(tmp_path / "saved", model, [optimizer]))
    step(*second, row=1)
    step(*second, row=2)
    assert torch.equal(weights_of(model)[:4, 0], torch.tensor([0, -0.1, -0.01, 0]))


@pytest.mark.parametrize("rule", OPTIMIZERS)
def test_two_micro_batches_that_share_an_id_equal_the_joined_batch(rule):
    apart, joined = one_table(), one_table()
    optimizer = OPTIMIZERS[rule](apart, lr=0.5)
    loss_of(apart, features(x=[[1, 2]])).backward()
    train(apart, optimizer, [features(x=[[2], [3, 2]])])
    train(joined, OPTIMIZERS[rule](joined, lr=0.5), [features(x=[[1, 2], [2], [3, 2]])])
    torch.testing.assert_close(
        (weights_of(apart), state_of(apart)), (weights_of(joined), state_of(joined)), rtol=0, atol=0
    )


@pytest.mark.parametrize("data_type", [fr.DataType.FP32, fr.DataType.BF16])
def test_state_dicts_carry_unsharded_training_over_and_refuse_what_they_cannot(data_type):
    first, second = (one_table(seed=seed, data_type=data_type) for seed in range(2))
    optimizers, batch = (fr.optim.Adam(first, 0.1), fr.optim.Adam(second, 0.5)), random_features(0, {"x": 10})
    train(first, optimizers[0], [batch])
    second.load_state_dict(first.state_dict())
    optimizers[1].load_state_dict(optimizers[0].state_dict())
    for model, optimizer in zip((first, second), optimizers, strict=True):
        train(model, optimizer, [batch])
    assert torch.equal(weights_of(first), weights_of(second))
    with pytest.raises(fr.InputError, match="exp_avg"):
        fr.optim.Adagrad(second).load_state_dict(optimizers[0].state_dict())
    with pytest.raises(fr.UsageError, match=r"forerec\.save"):
        fr.optim.SGD(placed(one_table(), sharding="grid")).state_dict()


def two_tables():
    torch.manual_seed(0)
    return fr.EmbeddingBagCollection([fr.EmbeddingBagConfig(5, 3, "a"), fr.EmbeddingBagConfig(5, 4, "b")])


def changed(model):
    before = two_tables().state_dict()
    return [not torch.equal(weights, before[name]) for name, weights in model.state_dict().items()]


@pytest.mark.parametrize(
    ("clear", "expected"),
    [
        (lambda model, optimizer: None, [True, True]),
        (lambda model, optimizer: optimizer.zero_grad(), [False, False]),
        (lambda model, optimizer: nn.Sequential(model).zero_grad(), [False, False]),
        (lambda model, optimizer: model.zero_grad(set_to_none=False), [False, False]),
        (lambda model, optimizer: model.embedding_bags.a.zero_grad(), [False, True]),
    ],
)
def test_every_zero_grad_clears_deferred_gradients(clear, expected):
    model = two_tables()
    optimizer = fr.optim.Adam(model)
    loss_of(model, features(a=[[1]], b=[[2]])).backward()
    clear(model, optimizer)
    optimizer.step()
    assert changed(model) == expected
    assert [table.steps for table in model.tables] == expected
    loss_of(model, features(a=[[3]], b=[[3]])).backward()
    optimizer.step()
    assert [
        bool(weights[3].ne(start[3]).any())
        for weights, start in zip(model.parameters(), two_tables().parameters(), strict=True)
    ] == [True, True]


def test_a_table_can_be_frozen_or_have_its_own_rate():
    for prepare in (
        lambda model, optimizer: model.embedding_bags.a.requires_grad_(False),
        lambda model, optimizer: optimizer.param_groups[0].update(lr=0),
    ):
        model = two_tables()
        optimizer = fr.optim.Adagrad(model)
        prepare(model, optimizer)
        train(model, optimizer, [features(a=[[1]], b=[[2]])])
        assert changed(model) == [False, True]


def with_head():
    return nn.ModuleDict({"tables": one_table(), "head": nn.Linear(4, 1)})


def head_loss(model, seed):
    return model.head(model.tables(random_features(seed, {"x": 10})).values()).square().sum()


def test_clipping_between_and_after_micro_batches_equals_stock_clipping():
    ours, plain = with_head(), with_head()
    optimizers = (
        fr.optim.SGD(ours, 1.0),
        torch.optim.SGD([*fr.dense_parameters(ours), *plain.parameters()], 1.0),
    )
    for seed in range(2):
        (head_loss(ours, seed) + head_loss(plain, seed)).backward()
        norm = fr.clip_grad_norm_(ours, 0.05)
        torch.testing.assert_close(norm, nn.utils.clip_grad_norm_(plain.parameters(), 0.05))
        assert norm > 0.05
    for optimizer in optimizers:
        optimizer.step()
    torch.testing.assert_close(ours.state_dict(), plain.state_dict())


@pytest.mark.parametrize("poison", [math.inf, math.nan])
def test_a_scaled_loss_trains_alike_and_a_step_that_is_not_finite_is_skipped(poison):
    ours, expected, scaler = one_table(), one_table(), fr.optim.LossScaler(1024, growth_interval=2)
    optimizer, batches = fr.optim.Adam(ours, 0.1), [random_features(seed, {"x": 10}) for seed in range(4)]
    scales = []
    for batch, factor in zip(batches, (1, poison, 1, 1), strict=True):
        scaler.scale(loss_of(ours, batch) * factor).backward()
        if scaler.unscale_(ours):
            optimizer.step()
        ours.zero_grad()
        scales.append(scaler.get_scale())
    train(expected, fr.optim.Adam(expected, 0.1), [batches[0], *batches[2:]])
    assert torch.equal(weights_of(ours), weights_of(expected))
    assert scales == [1024, 512, 512, 1024]


def test_stock_scaling_fails_loudly_on_deferred_gradients():
    model, scaler = one_table(), torch.amp.GradScaler("cpu")
    optimizer = fr.optim.SGD(model)
    scaler.scale(loss_of(model, features(x=[[1]]))).backward()
    with pytest.raises(fr.UsageError, match="LossScaler"):
        scaler.step(optimizer)


def test_bfloat16_tables_keep_updates_far_below_their_precision_on_average():
    model = one_table(2000, 21, data_type=fr.DataType.BF16, init_fn=nn.init.ones_)
    optimizer, batch = fr.optim.SGD(model, 1e-4), features(x=[[row] for row in range(2000)])
    for _ in range(50):
        output = model(batch).values()
        output.sum().backward()
        optimizer.step()
        optimizer.zero_grad()
    weights = weights_of(model)
    assert (weights.dtype, output.dtype) == (torch.bfloat16, torch.float32)
    assert weights.double().mean() == pytest.approx(1 - 50e-4, abs=1e-4)  # Rounding to nearest would leave 1.
    assert (weights == 1).double().mean() == pytest.approx(
        (1 - 1e-4 * 256) ** 50, abs=0.01
    )  # Steps are independent.


def test_a_gradient_that_is_changed_before_the_step_is_noticed():
    model, gradient = one_table(), torch.ones(1, 4)
    optimizer = fr.optim.SGD(model)
    model(features(x=[[1]])).values().backward(gradient)
    gradient.zero_()
    with pytest.raises(fr.UsageError, match="changed in place"):
        optimizer.step()


def test_a_retained_graph_accumulates_and_a_freed_one_refuses():
    model = one_table(init_fn=nn.init.zeros_)
    optimizer, loss = fr.optim.SGD(model, 1.0), model(features(x=[[1]])).values().sum()
    loss.backward(retain_graph=True)
    loss.backward()
    optimizer.step()
    assert weights_of(model)[1].tolist() == [-2] * 4
    with pytest.raises(fr.UsageError, match="retain_graph"):
        loss.backward()


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda model: fr.optim.SGD(model, momentum=0.9), r"does not support \['momentum'\]"),
        (lambda model: fr.optim.Adam(model.parameters()), "the model itself"),
        (lambda model: fr.optim.Adam(model, betas=(1, 0.5)), "beta"),
        (lambda model: fr.optim.Adagrad(model, lr=-1), "lr -1"),
        (lambda model: fr.optim.SGD(nn.Linear(1, 1)), "no forerec tables"),
    ],
)
def test_wrong_options_are_refused(build, message):
    with pytest.raises(fr.InputError, match=message):
        build(one_table())


def test_an_optimizer_that_was_replaced_refuses_to_step():
    model = one_table()
    old, new = fr.optim.SGD(model), fr.optim.Adam(model)
    with pytest.raises(fr.UsageError, match="newer optimizer"):
        old.step()
    assert model.optimizer is new


def test_step_hooks_and_the_profiler_see_a_step():
    optimizer, seen = fr.optim.SGD(one_table()), []
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        optimizer.step()
    assert "Optimizer.step#SGD.step" in [event.name for event in profile.events()]
    for register in (
        optimizer.register_step_pre_hook,
        optimizer.register_step_post_hook,
        register_optimizer_step_pre_hook,
        register_optimizer_step_post_hook,
    ):
        with register(lambda given, *_: seen.append(given)):
            assert optimizer.step(lambda: 7) == 7
    assert seen == [optimizer] * 4


@pytest.mark.parametrize("method", ["share_memory", "cpu", "float"])
def test_a_modules_own_conversions_neither_lose_nor_revive_a_gradient(method):
    batch, plain, converted = random_features(0, {"x": 10}), one_table(), one_table()
    for model, convert in ((plain, lambda: None), (converted, getattr(converted, method))):
        optimizer = fr.optim.SGD(model, 0.1)
        loss_of(model, batch).backward()
        convert()
        optimizer.step()
        model.zero_grad(set_to_none=False)
        convert()
        optimizer.step()
    assert torch.equal(weights_of(converted), weights_of(plain))
    assert not torch.equal(weights_of(converted), weights_of(one_table()))


def test_a_step_can_be_compiled_and_its_groups_saved(tmp_path):
    model, expected, batch = one_table(), one_table(), features(x=[[1, 2]])
    train(expected, fr.optim.SGD(expected, 0.1), [batch])
    optimizer = fr.optim.SGD(model, 0.1)
    loss_of(model, batch).backward()
    torch.compile(optimizer.step, backend="eager")()
    assert torch.equal(weights_of(model), weights_of(expected))
    torch.save(optimizer.param_groups, tmp_path / "groups")
    assert torch.load(tmp_path / "groups")[0]["lr"] == 0.1
