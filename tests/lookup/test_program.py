"""What a program leaves out, shares and builds anew."""

import threading

import pytest
import torch

import forerec as fr
from benchmarks.calls import python_calls
from forerec.kernels import cpu
from forerec.pipeline.executor import Executor
from tests.support.tables import loss_of, one_table, placed, random_features, train, weights_of

BATCHES = [random_features(seed, {"x": 10}) for seed in range(4)]


def spy(monkeypatch, kind, name="__call__"):
    """A list that gets the arguments of each call."""
    calls, real = [], getattr(kind, name)
    monkeypatch.setattr(
        kind, name, lambda _, *given, **named: calls.append(given) or real(_, *given, **named)
    )
    return calls


@pytest.mark.parametrize(("ahead", "most"), [(False, 60), (True, 120)])
def test_a_step_on_26_resident_tables_makes_few_python_calls(ahead, most):
    model = fr.EmbeddingBagCollection([fr.EmbeddingBagConfig(10, 4, f"f{n}") for n in range(26)])
    optimizer, limits = fr.optim.RowWiseAdagrad(model), {f"f{n}": 10 for n in range(26)}
    batches = [random_features(seed, limits, 512) for seed in range(10)]
    train(model, optimizer, batches[:1])
    calls = python_calls(
        lambda: train(model, optimizer, fr.prefetch(model, iter(batches)) if ahead else batches)
    )
    assert 10 < calls / len(batches) <= most


@pytest.mark.parametrize(
    ("constraint", "stages"),
    [({}, set()), ({"sharding": "row", "tier": "device"}, set()), ({"tier": "host"}, {"route", "prefetch"})],
)
def test_prefetch_starts_no_thread_and_no_task_for_a_phase_with_nothing_to_do(
    monkeypatch, constraint, stages
):
    model, tasks, before = (
        placed(one_table(), **constraint),
        spy(monkeypatch, Executor, "submit"),
        set(threading.enumerate()),
    )
    stages = stages | (set() if model.program().layout.direct else {"route"})
    for batch in fr.prefetch(model, BATCHES):
        model(batch)
        assert {each.name for each in set(threading.enumerate()) - before} == {f"forerec-{s}" for s in stages}
    assert {task.name for task, *_ in tasks} & {"copy", "route", "prefetch", "lookup"} == stages
    assert bool(tasks) == bool(stages)


@pytest.mark.parametrize("trains", [False, True])
def test_a_lookup_without_gradients_prepares_none(monkeypatch, trains):
    model, groupings = placed(one_table(), tier="host"), spy(monkeypatch, cpu.grouper)
    _optimizer = fr.optim.SGD(model)
    with torch.set_grad_enabled(trains):
        for batch in fr.prefetch(model, BATCHES):
            model(batch)
    assert [for_gradients for _, for_gradients, _ in groupings] == [trains] * len(BATCHES)


@pytest.mark.parametrize("how", ["built-in", "prefetch", "cached"])
def test_collections_over_the_same_features_share_a_route(monkeypatch, how):
    def run(shares):
        model = fr.models.DeepFM(one_table(pooling=fr.PoolingType.MEAN))
        if how == "cached":
            model = fr.shard(
                model,
                fr.plan(
                    model,
                    fr.Topology(1),
                    dict.fromkeys(["tables.t", "linear.tables.t"], fr.Constraint(tier="host")),
                ),
            )
        optimizer = fr.optim.Adam(model, 0.1)
        for batch in fr.prefetch(model, BATCHES) if shares and how != "built-in" else BATCHES:
            if shares and how == "built-in":
                logits = model(None, batch)
            else:
                logits = model.linear(None, batch, model.deep(None, model.tables(batch).values()))
            (logits - 1).square().sum().backward()
            optimizer.step()
            optimizer.zero_grad()
        return fr.full_state_dict(model)

    selections = spy(monkeypatch, cpu.selector)
    expected, apart = run(False), len(selections)
    torch.testing.assert_close(run(True), expected, rtol=0, atol=0)
    assert (apart, len(selections) - apart) == (2 * len(BATCHES), len(BATCHES))


CHANGES = {
    "assign": lambda model: model.load_state_dict(
        {k: v.clone() for k, v in model.state_dict().items()}, assign=True
    ),
    "data": lambda model: setattr(model.tables[0].weight, "data", model.tables[0].weight.detach().clone()),
}


@pytest.mark.parametrize("change", CHANGES)
def test_kernels_are_prepared_once_and_again_when_weights_move(monkeypatch, change):
    model, expected = one_table(), one_table()
    train(expected, fr.optim.Adam(expected, 0.1), BATCHES)
    optimizer, prepared = fr.optim.Adam(model, 0.1), spy(monkeypatch, cpu.updater, "__init__")
    train(model, optimizer, BATCHES[:2])
    old = model.tables[0].weight.detach()
    CHANGES[change](model)
    old.fill_(torch.nan)
    train(model, optimizer, BATCHES[2:])
    assert len(prepared) == 2 and torch.equal(weights_of(model), weights_of(expected))


def test_a_frozen_table_counts_no_steps():
    model = fr.EmbeddingBagCollection(
        [fr.EmbeddingBagConfig(10, 4, name, feature_names=["x"]) for name in "ab"]
    )
    optimizer = fr.optim.Adam(model)
    for number, batch in enumerate(BATCHES):
        model.embedding_bags["b"].requires_grad_(number != 1)
        loss_of(model, batch).backward()
        optimizer.step()
        optimizer.zero_grad()
    assert [table.steps for table in model.tables] == [4, 3]
