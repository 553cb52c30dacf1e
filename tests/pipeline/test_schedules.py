import pytest
import torch

import forerec as fr
from forerec import Schedule, Stage
from tests.support.tables import features, one_table, placed, train, weights_of


def same(*values):
    return values[0]


def test_own_stages_transform_the_batch_before_it_is_routed():
    stages = [
        Stage.load(4),
        Stage("count", len, ahead=4, lane="other", writes=("count",)),
        Stage(
            "hash", lambda ids, n: features(x=[[i % 10 for i in ids], [n]]), ahead=3, reads=("batch", "count")
        ),
        Stage.route(2),
        Stage.loop(),
        Stage.lookup(),
    ]
    model, expected = placed(one_table(), tier="host", cache_rows=4), one_table()
    train(
        model,
        fr.optim.Adam(model),
        fr.prefetch(model, [[17, 42], [99], [7, 8, 9]], schedule=Schedule(stages)),
    )
    hashed = [features(x=bags) for bags in ([[7, 2], [2]], [[9], [1]], [[7, 8, 9], [3]])]
    train(expected, fr.optim.Adam(expected), hashed)
    assert torch.equal(weights_of(model), weights_of(expected))


def test_all_stages_may_share_one_lane_with_a_cache_that_holds_one_batch():
    stages = [
        *(stage(3, "one") for stage in (Stage.load, Stage.route, Stage.prefetch)),
        Stage.loop(),
        Stage.lookup(1, "one"),
    ]
    model, expected = placed(one_table(), tier="host", cache_rows=2), one_table()
    batches = [features(x=[[row, row + 1]]) for row in range(8)]
    train(model, fr.optim.Adam(model), fr.prefetch(model, batches, schedule=Schedule(stages)))
    train(expected, fr.optim.Adam(expected), batches)
    assert torch.equal(weights_of(model), weights_of(expected))


@pytest.mark.parametrize("writes", [("batch",), ()])
def test_an_own_stages_exception_reaches_the_loop(writes):
    stages, seen = (
        [Stage.load(2), Stage("invert", lambda n: 1 // n, ahead=2, writes=writes), Stage.loop()],
        [],
    )
    with pytest.raises(ZeroDivisionError) as caught:
        seen.extend(fr.prefetch(one_table(), [1, 1, 0, 1], schedule=Schedule(stages)))
    assert "'invert', on batch 2" in caught.value.__notes__[0]
    assert seen == [1, 1]


def test_a_stage_that_returns_nothing_is_named():
    stages = [Stage.load(1), Stage("forgetful", print), Stage.loop()]
    with pytest.raises(fr.InputError, match="'forgetful' must return"):
        list(fr.prefetch(one_table(), [1], schedule=Schedule(stages)))


@pytest.mark.parametrize(
    ("stages", "message"),
    [
        ([Stage.load(1), Stage.route(2), Stage.loop()], "'route'.*before stage 'load'"),
        (
            [Stage.load(2), Stage.prefetch(2), Stage.route(2), Stage.loop()],
            "'prefetch'.*before stage 'route'",
        ),
        ([Stage.load(2), Stage("hash", same), Stage.route(2), Stage.loop()], "'route'.*before stage 'hash'"),
        ([Stage.load(1), Stage.route(1), Stage.lookup(), Stage.loop()], "'lookup'.*before stage 'loop'"),
        ([Stage.load(2), Stage.route(2), Stage.loop(), Stage.lookup(2)], "'lookup'.*before stage 'loop'"),
        ([Stage.load(1), Stage.route(1), Stage.loop(), Stage.lookup(0)], "'loop'.*'lookup'"),
        (
            [Stage.load(1), Stage.loop(), Stage("late", same, ahead=0, writes=())],
            "'loop' and 'late' would deadlock",
        ),
        (
            [
                Stage.load(1),
                Stage("a", same, reads=("y",), writes=("x",)),
                Stage("b", same, reads=("x",), writes=("y",)),
                Stage.loop(),
            ],
            "'a' and 'b' would deadlock",
        ),
        (
            [Stage.load(1), Stage.prefetch(1), Stage.loop()],
            "'prefetch' reads 'route', which no other stage writes",
        ),
        ([Stage.load(1), Stage("route", same), Stage.loop()], "names a built-in stage"),
        ([Stage.load(1), Stage("peek", same, reads=("tables",)), Stage.loop()], "only built-in stages"),
        ([Stage.load(1)], r"needs Stage.load\(\), Stage.loop\(\)"),
    ],
)
def test_an_order_that_cannot_work_is_refused_when_it_is_built(stages, message):
    with pytest.raises(fr.InputError, match=message):
        Schedule(stages)


@pytest.mark.parametrize(
    ("options", "message"), [({"schedule": "fast"}, "use one of sync"), ({"depth": -1}, "depth")]
)
def test_unknown_settings_are_refused(options, message):
    with pytest.raises(fr.InputError, match=message):
        fr.prefetch(one_table(), [], **options)
