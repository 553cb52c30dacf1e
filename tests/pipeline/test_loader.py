"""Running ahead gives the results of the plain loop, whatever the loader does with memory and randomness."""

import collections
import contextlib
import dataclasses
import random
import sqlite3
import time
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import forerec as fr
from tests.support.tables import features, one_table, placed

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


def draws_of(draw, tier, pause, wrap=fr.prefetch):
    """What a loader and a loop draw from one global generator."""
    model, seen = model_on(tier), []

    def loader():
        for _ in range(10):
            time.sleep(pause)
            yield draw()

    torch.manual_seed(0), np.random.seed(0), random.seed(0)
    for batch in wrap(model, loader()):
        time.sleep(2 * pause)
        seen += batch, draw()
    return seen


@pytest.mark.parametrize("tier", ["device", "host"])
@pytest.mark.parametrize("name", DRAWS)
def test_a_seeded_run_repeats_however_long_its_loader_waits(tier, name):
    quick = draws_of(DRAWS[name], tier, 0)
    assert draws_of(DRAWS[name], tier, 0.003) == quick
    if tier == "device":
        assert draws_of(DRAWS[name], tier, 0, lambda _, batches: batches) == quick


def test_a_loader_stays_on_its_thread_and_keeps_its_gradient_mode_to_itself():
    def loader():
        with contextlib.closing(sqlite3.connect(":memory:")) as database, torch.no_grad():
            for number in range(6):
                time.sleep(0.003)
                yield database.execute("select ?", [number]).fetchone()[0], torch.is_grad_enabled()

    seen = [(*batch, torch.is_grad_enabled()) for batch in fr.prefetch(one_table(), loader())]
    assert seen == [(number, False, True) for number in range(6)] and torch.is_grad_enabled()


def test_copied_batches_keep_their_types():
    class Pair(tuple):
        def __new__(cls, first, second):
            return super().__new__(cls, (first, second))

    class Features(fr.KeyedJaggedTensor):
        pass

    def loader():
        reused = collections.ChainMap({})
        for number in range(5):
            ids = torch.tensor([number])
            reused["pair"] = Pair(Features(["x"], ids, lengths=torch.tensor([1])), ids.max(0))
            yield reused

    pairs = [batch["pair"] for batch in fr.prefetch(model_on("host"), loader())]
    assert [(type(p), type(p[0]), int(p[1].values)) for p in pairs] == [(Pair, Features, n) for n in range(5)]


@pytest.mark.parametrize("tier", ["device", "host"])
def test_ids_that_the_loop_changes_in_inference_mode_are_checked_again(tier):
    model = torch.nn.ModuleList([model_on(tier), model_on(tier)])
    with torch.inference_mode():
        for batch in fr.prefetch(model, [features(x=[[1]])]):
            model[0](batch)
            batch.values().add_(2**40)
            with pytest.raises(fr.InputError, match="has id"):
                model[1](batch)


def test_a_batch_of_a_type_that_torchs_pytree_knows_is_copied_too():
    def loader(reused):
        for number in range(4):
            yield collections.deque([[reused.fill_(number)]], maxlen=2)

    batches = fr.prefetch(placed(one_table(), tier="host"), loader(torch.zeros(())))
    assert [(int(batch[0][0]), batch.maxlen) for batch in batches] == [(number, 2) for number in range(4)]
