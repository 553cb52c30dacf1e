"""What every back end's cache index must do, against a dict."""

import numpy as np
import pytest
import torch

from forerec.kernels.cpu import SlotIndex
from tests.kernels.contract import BACK_ENDS, Bench


@pytest.fixture(params=BACK_ENDS)
def bench(request):
    return Bench(request.param)


def bring(bench, index, keys, now=0):
    """Pin the keys; gives their slots, and whether each key that had to leave was dirty."""
    keys = bench.put(np.array(keys, np.int64))
    (slots, missing), left = index.pin(keys, True), {}
    if missing:
        assert index.has_room(missing)
        absent = slots < 0
        swap = index.claim(keys, slots, missing, now)
        assert (swap.coming.tolist(), swap.slots.tolist()) == (keys[absent].tolist(), slots[absent].tolist())
        index.insert(swap.coming, swap.slots)
        left = dict(zip(swap.leaving.tolist(), swap.dirty.tolist(), strict=True))
        left.pop(-1, None)
    return slots, left


def check_against_a_dict(bench, capacity, steps):
    rng, index = np.random.default_rng(capacity), bench.kernels.SlotIndex(capacity)
    held, dirty, earlier = {}, set(), ([], bench.put(np.empty(0, np.int64)))
    universe = np.append(rng.integers(2**62, size=2 * capacity), np.arange(capacity))
    for step in range(steps):
        keys = rng.choice(universe, rng.integers(capacity // 2 + 1), replace=False).tolist()
        slots, left = bring(bench, index, keys)
        assert not left.keys() & {*keys, *earlier[0]}
        assert left == {key: key in dirty for key in left}
        found = dict(zip(keys, slots.tolist(), strict=True))
        assert all(held.get(key, slot) == slot for key, slot in found.items())
        held = {key: slot for key, slot in held.items() if key not in left} | found
        assert len(set(held.values())) == len(held)
        index.adjust(earlier[1], unpin=True, dirty=step % 3 == 0)
        dirty = (dirty - left.keys()) | set(earlier[0] if step % 3 == 0 else ())
        earlier = keys, slots
        assert index.pinned == len(keys)
    index.adjust(earlier[1], unpin=True, dirty=False)
    index.forget(1, capacity // 2)
    held = {key: slot for key, slot in held.items() if not 1 <= key < capacity // 2}
    keys, slots = index.take_dirty()
    assert list(zip(keys, slots, strict=True)) == sorted((key, held[key]) for key in dirty & held.keys())
    assert len(index.take_dirty()[0]) == 0
    slots, missing = index.pin(bench.put(universe), False)
    assert slots.tolist() == [held.get(key, -1) for key in universe.tolist()]
    assert (missing, index.pinned) == (len(universe) - len(held), len(held))


@pytest.mark.parametrize("capacity", [2, 9, 1300])
def test_the_index_finds_what_it_holds_and_never_evicts_a_pinned_row(bench, capacity):
    check_against_a_dict(bench, capacity, 14)


@pytest.mark.parametrize("name", [BACK_ENDS[0], BACK_ENDS[2]])
@pytest.mark.parametrize(("capacity", "steps"), [(9, 300), (200, 300), (100_000, 16)])
def test_the_index_stays_right_over_many_evictions(name, capacity, steps):
    check_against_a_dict(Bench(name), capacity, steps)


def test_eviction_spares_coming_rows_first_and_frequent_rows_second(bench):
    index = bench.kernels.SlotIndex(4)
    for keys in ([1, 2, 3, 4], [3, 4], [4]):
        index.adjust(bring(bench, index, keys)[0], unpin=True, dirty=False)
    index.announce(bench.put([1]), 2)
    index.announce(bench.put([2]), 3)
    assert [list(bring(bench, index, [key], now=1)[1]) for key in (5, 6, 7, 8)] == [[3], [4], [2], [1]]


def test_rows_that_are_pinned_twice_take_their_room_once(bench):
    index = bench.kernels.SlotIndex(3)
    for _ in range(2):
        bring(bench, index, [1, 2])
    slots, missing = index.pin(bench.put([2, 3, 4]), True)
    assert not index.has_room(missing)
    index.adjust(slots, unpin=True, dirty=False)
    assert bring(bench, index, [2, 3])[1] == {}
    assert index.pinned == 3


def test_a_past_favourite_leaves_once_its_count_has_aged(bench):
    index = bench.kernels.SlotIndex(2)
    for key in (1, 1, 1, None, 2, 2):
        if key is None:
            index.age()
        else:
            index.adjust(bring(bench, index, [key])[0], unpin=True, dirty=True)
    assert bring(bench, index, [3])[1] == {1: True}


def test_shift_gives_each_part_its_base(bench):
    keys = bench.kernels.shift(
        bench.put(torch.arange(700)), np.array([2, 5, 5, 699]), np.array([0, 7, 2**40])
    )
    assert keys.tolist() == [2, 3, 4, *range(2**40 + 5, 2**40 + 699)]


def test_a_large_index_with_few_rows_touches_little_memory():
    bench, index = Bench("cpu"), SlotIndex(50_000_000)
    slots, _ = bring(bench, index, range(0, 10**9, 10**6))
    assert torch.equal(index.pin(torch.arange(0, 10**9, 10**6), True)[0], slots)
    assert index._table[1] <= 8000
