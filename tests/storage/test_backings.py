import os

import numpy as np
import pytest

from forerec.kernels.cpu.slots import SlotIndex
from forerec.storage import aio
from forerec.storage.backing import HostBacking
from forerec.storage.disk import DiskBacking


@pytest.mark.parametrize("kind", ["host", "disk", "disk, one read at a time"])
@pytest.mark.parametrize(("keys", "size"), [(700, 10), (50_000, 260), (300, 5000)])
def test_a_backing_behaves_as_a_dict_and_its_file_stays_bounded(tmp_path, monkeypatch, kind, keys, size):
    if kind.endswith("time"):
        monkeypatch.setattr(aio, "_CALLS", {})
    rng, model = np.random.default_rng(size), {}
    backing = HostBacking(keys, size) if kind == "host" else DiskBacking(keys, size, tmp_path, 8192)
    universe, most = rng.choice(keys, min(keys, 600), replace=False), 0
    for step in range(150):
        chosen = rng.choice(universe, rng.integers(1, 200), replace=False)
        records = rng.integers(256, size=(len(chosen), size), dtype=np.uint8)
        backing.write(chosen, records)
        model.update(zip(chosen.tolist(), map(bytes, records), strict=True))
        most = max(most, len(model))
        if step % 40 == 20:
            backing.discard(keys // 4, keys // 2)
            model = {key: record for key, record in model.items() if not keys // 4 <= key < keys // 2}
        places = backing.places.get(universe)
        found = backing.read(places[places >= 0], universe[places >= 0])
        assert dict(zip(universe[places >= 0].tolist(), map(bytes, found), strict=True)) == model
    assert sorted(np.concatenate(list(backing.written(0, keys, 50)))) == sorted(model)
    assert backing.disk_bytes <= (1.5 * most / (8192 // (size + 8)) + 7) * 8192
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize("damage", ["cut", "zeroed"])
def test_a_damaged_working_file_is_never_read_as_rows(tmp_path, damage):
    backing, keys = DiskBacking(1000, 100, tmp_path, 4096), np.arange(1, 1000)
    backing.write(keys, np.ones((999, 100), np.uint8))
    backing._writer.join()
    size = backing.disk_bytes
    os.ftruncate(backing._file._descriptor, 0)
    if damage == "zeroed":
        os.ftruncate(backing._file._descriptor, size)
    with pytest.raises(OSError, match=r"too short|another row"):
        backing.read(backing.places.get(keys), keys)


def bring(index, keys, now=0):
    """Pin the keys; gives their slots and the keys that had to leave."""
    keys = np.array(keys, np.int64)
    slots = index.pin(keys, True)
    missing = slots < 0
    slots[missing], leaving, _ = index.claim(int(missing.sum()), now)
    index.insert(keys[missing], slots[missing])
    return slots, set(leaving.tolist()) - {-1}


@pytest.mark.parametrize("capacity", [2, 9, 200])
def test_the_index_finds_what_it_holds_and_never_evicts_a_pinned_row(capacity):
    rng, index, held, pinned = (
        np.random.default_rng(capacity),
        SlotIndex(capacity),
        {},
        ([], np.empty(0, np.int64)),
    )
    universe = rng.integers(2**62, size=3 * capacity)
    for _ in range(300):
        keys = rng.choice(universe, rng.integers(capacity // 2 + 1), replace=False).tolist()
        slots, left = bring(index, keys)
        assert not left & {*keys, *pinned[0]}
        assert all(held.get(key, slot) == slot for key, slot in zip(keys, slots, strict=True))
        held = {k: s for k, s in held.items() if k not in left} | dict(zip(keys, slots.tolist(), strict=True))
        assert len(set(held.values())) == len(held)
        index.adjust(pinned[1], unpin=True, dirty=False)
        pinned = keys, slots
        assert index.pinned == len(keys)


def test_a_large_index_with_few_rows_touches_little_memory():
    index = SlotIndex(50_000_000)
    slots, _ = bring(index, range(0, 10**9, 10**6))
    assert index.pin(np.arange(0, 10**9, 10**6), True).tolist() == slots.tolist()
    assert index._table[1] <= 8000


def test_eviction_spares_coming_rows_first_and_frequent_rows_second():
    index = SlotIndex(4)
    for keys in ([1, 2, 3, 4], [3, 4], [4]):
        index.adjust(bring(index, keys)[0], unpin=True, dirty=False)
    index.announce(np.array([1]), 2)
    index.announce(np.array([2]), 3)
    assert [bring(index, [key], now=1)[1] for key in (5, 6, 7, 8)] == [{3}, {4}, {2}, {1}]
