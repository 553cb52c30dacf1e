"""Running ahead gives the results of the plain loop, whatever the loader does with memory and randomness."""

import dataclasses
import random
import threading
import time
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import forerec as fr
from tests.support.tables import one_table, placed

SCHEDULES = ["sync", "route", "prefetch", "early-lookup"]


def model_on(tier):
    return placed(one_table(60), tier=tier)


@dataclasses.dataclass
class Record:
    features: fr.KeyedJaggedTensor
    labels: torch.Tensor
    extra: SimpleNamespace


def reusing(pause):
    ids, labels, lengths, notes = (
        np.zeros(3, np.int64),
        torch.zeros(3),
        torch.ones(3, dtype=torch.int64),
        np.zeros(1),
    )
    record = Record(
        fr.KeyedJaggedTensor(["x"], torch.from_numpy(ids), lengths=lengths),
        labels,
        SimpleNamespace(notes=notes),
    )
    for number in range(8):
        time.sleep(pause)
        ids[:] = notes[:] = number
        labels.fill_(number)
        yield record


@pytest.mark.parametrize("pause", [0, 0.003])
@pytest.mark.parametrize("tier", ["device", "host"])
@pytest.mark.parametrize("schedule", SCHEDULES)
def test_a_loader_may_reuse_its_buffers(schedule, tier, pause):
    model, weights = model_on(tier), one_table(60).tables[0].weight
    for number, batch in enumerate(fr.prefetch(model, reusing(pause), 3, schedule)):
        time.sleep(2 * pause)
        assert torch.equal(model(batch.features).values(), weights[[number] * 3])
        assert (batch.labels.tolist(), batch.extra.notes[0]) == ([number] * 3, number)
    assert number == 7


DRAWS = {
    "torch": lambda: int(torch.randint(60, ())),
    "numpy": lambda: int(np.random.randint(60)),
    "python": lambda: random.randrange(60),
}


def draws_of(draw, tier, pause, silent=0, wrap=fr.prefetch):
    """What a loader, from batch number `silent` on, and a loop draw from one global generator."""
    model, seen = model_on(tier), []

    def loader():
        for number in range(10):
            time.sleep(pause)
            yield draw() if number >= silent else -1

    torch.manual_seed(0), np.random.seed(0), random.seed(0)
    for batch in wrap(model, loader()):
        time.sleep(2 * pause)
        seen += batch, draw()
    return seen


@pytest.mark.parametrize("tier", ["device", "host"])
@pytest.mark.parametrize(("name", "silent"), [("torch", 0), ("torch", 6), ("numpy", 0), ("python", 0)])
def test_a_seeded_run_repeats_however_long_its_loader_waits(tier, name, silent):
    quick = draws_of(DRAWS[name], tier, 0, silent)
    assert draws_of(DRAWS[name], tier, 0.003, silent) == quick
    if tier == "device":
        assert draws_of(DRAWS[name], tier, 0, silent, lambda _, batches: batches) == quick


def test_a_loader_that_keeps_waiting_moves_to_a_thread_and_its_error_comes_in_turn():
    def loader():
        for _ in range(6):
            time.sleep(0.003)
            yield threading.current_thread().name
        raise LookupError

    seen = []
    with pytest.raises(LookupError):
        seen.extend(fr.prefetch(one_table(), loader()))
    assert (len(seen), seen[0], seen[-1]) == (6, "MainThread", "forerec-load")
    assert "forerec-load" not in {thread.name for thread in threading.enumerate()}
