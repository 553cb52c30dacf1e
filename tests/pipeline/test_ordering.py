import threading

import pytest

import forerec as fr
from forerec.pipeline.executor import Executor
from tests.pipeline.happens_before import Checker
from tests.support.tables import loss_of, one_table, placed, random_features


def races(checker, schedule, depth=2, accumulation=1, sharding="table"):
    model = placed(one_table(60), sharding=sharding, tier="host", cache_rows=25)
    optimizer, batches = fr.optim.SGD(model, 0.01), [random_features(seed, {"x": 60}) for seed in range(8)]
    for number, batch in enumerate(fr.prefetch(model, batches, depth, schedule), 1):
        loss_of(model, batch).backward()
        if number % accumulation == 0:
            optimizer.step()
            optimizer.zero_grad()
    assert len(checker.accesses["tables", 0]) == 8 + 8 // accumulation
    return checker.races


@pytest.mark.parametrize("schedule", ["sync", "route", "prefetch", "early-lookup", "stale"])
@pytest.mark.parametrize(
    ("depth", "accumulation", "sharding"), [(0, 1, "table"), (1, 2, "grid"), (4, 1, "grid")]
)
def test_every_built_in_schedule_orders_all_its_accesses(
    monkeypatch, schedule, depth, accumulation, sharding
):
    assert races(Checker(monkeypatch), schedule, depth, accumulation, sharding) == set()


def test_work_ordered_against_a_fresh_lane_in_place_of_the_compute_lane_is_caught(monkeypatch):
    checker = Checker(monkeypatch)
    checker.marked_lane = lambda: threading.current_thread().name.replace("MainThread", "fresh")
    assert ("tables", "apply", "pool") in races(checker, "early-lookup")


def test_a_forward_that_does_not_wait_for_prefetch_is_caught(monkeypatch):
    def launch(executor, task, waits, *rest, real=Executor._launch):
        waits = [other for other in waits if (task.name, other.name) != ("forward", "prefetch")]
        real(executor, task, waits, *rest)

    monkeypatch.setattr(Executor, "_launch", launch)
    assert races(Checker(monkeypatch), "prefetch") == {("slots", "pool", "reserve")}
