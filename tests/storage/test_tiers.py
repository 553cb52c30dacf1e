import errno
import os
import random

import pytest
import torch

import forerec as fr
from forerec.storage.aio import BatchedReader
from forerec.storage.files import DirectFile
from tests.support.tables import (
    OPTIMIZERS,
    features,
    loss_of,
    one_table,
    placed,
    random_features,
    stores_of,
    train,
    weights_of,
)

LIMITS = {"a": 900, "b": 40, "c": 300, "d": 2000}


def unlike_tables(seed):
    torch.manual_seed(seed)
    configs = [
        fr.EmbeddingBagConfig(900, 24, "a"),
        fr.EmbeddingBagConfig(40, 5, "b", data_type=fr.DataType.BF16),
        fr.EmbeddingBagConfig(300, 8, "c", pooling=fr.PoolingType.MEAN, feature_names=["c", "b"]),
        fr.EmbeddingBagConfig(2000, 24, "d"),
    ]
    return fr.EmbeddingBagCollection(configs, device="meta")


def everything(model):
    """Whole weights, and the optimizer state of the rows whose state is not all zero."""
    blocks = [(table.spec.name, block) for table in model.tables for block in table.read_blocks(2000)]
    state = {
        (name, kind, row): values
        for name, block in blocks
        for kind, matrix in block.state.items()
        for row, values in zip(block.rows.tolist(), matrix.tolist(), strict=True)
        if any(values)
    }
    return {name: weights.tolist() for name, weights in fr.full_state_dict(model).items()}, state


@pytest.mark.parametrize("seed", range(16))
@pytest.mark.sweep
def test_cached_and_resident_runs_are_bit_identical(tmp_path, seed):
    rng, rule = random.Random(seed), list(OPTIMIZERS)[seed % 4]
    schedule, depth = rng.choice(["sync", "route", "prefetch", "early-lookup"]), rng.randint(0, 4)
    constraints = {
        name: fr.Constraint(tier=tier, cache_rows=None if tier == "device" else rng.choice([1, 7, 60, 5000]))
        for name in LIMITS
        for tier in [rng.choice(["device", "host", "disk", "disk"])]
    }

    def run(model, batches):
        optimizer = OPTIMIZERS[rule](model, lr=0.05)
        for number, batch in enumerate(batches):
            loss_of(model, batch).backward()
            if number % 3:
                optimizer.step()
                optimizer.zero_grad()
        return everything(model)

    batches, model = [random_features(step, LIMITS, samples=25) for step in range(30)], unlike_tables(seed)
    model = fr.shard(model, fr.plan(model, fr.Topology(1, "cpu"), constraints), storage_dir=tmp_path)
    assert run(model, fr.prefetch(model, batches, depth, schedule)) == run(
        placed(unlike_tables(seed)), batches
    )
    assert all(store.usage().pinned_rows == 0 for store in stores_of(model))


def on_disk(folder, rows=10, width=4, cache_rows=4):
    return placed(one_table(rows, width, "meta"), folder, tier="disk", cache_rows=cache_rows)


def test_a_terabyte_of_untouched_rows_costs_no_disk_and_is_not_saved(tmp_path):
    with pytest.warns(UserWarning, match="disk"):
        model = on_disk(tmp_path / "tables", 2**32, 64, cache_rows=100)
    optimizer, batches = fr.optim.Adam(model), [random_features(seed, {"x": 2**32}, 50) for seed in range(10)]
    train(model, optimizer, batches)
    fr.save(tmp_path / "saved", model, [optimizer])
    touched = torch.cat([batch.values() for batch in batches]).unique()
    assert torch.equal(torch.cat([b.rows for b in model.tables[0].read_blocks(1 << 20)]).sort()[0], touched)
    assert sum(file.stat().st_size for file in (tmp_path / "saved").rglob("*")) < 1000 * len(touched)
    assert stores_of(model)[0].usage().disk_bytes < 1000 * len(touched)


def test_reading_writes_nothing(tmp_path):
    model = on_disk(tmp_path, 5000, 64)
    with torch.inference_mode():
        for seed in range(20):
            model(random_features(seed, {"x": 5000}))
    usage = stores_of(model)[0].usage()
    assert (usage.bytes_written, usage.disk_bytes) == (0, 0)
    assert usage.misses > 100


@pytest.mark.parametrize("tier", ["host", "disk"])
def test_a_save_holds_dirty_rows_and_no_old_row_returns_after_a_load(tmp_path, tier):
    model, twin = placed(one_table(), tmp_path, tier=tier, cache_rows=4), one_table()
    optimizer, batches = fr.optim.Adagrad(model, 0.1), [features(x=[[0, 1, 2]]), features(x=[[3, 4, 1]])]
    train(model, optimizer, batches)
    train(twin, fr.optim.Adagrad(twin, 0.1), batches)
    fr.save(tmp_path / "saved", model, [optimizer])
    other = one_table(seed=1)
    fr.load_full_state_dict(model, other.state_dict())
    for row in [*range(10), *range(10)]:
        assert torch.equal(model(features(x=[[row]])).values()[0], weights_of(other)[row])
    train(model, optimizer, [features(x=[[7, 8, 9]])])
    fr.load(tmp_path / "saved", model, [optimizer])
    assert torch.equal(model(features(x=[[row] for row in range(10)])).values(), weights_of(twin))


def fail(code):
    def call(*_):
        raise OSError(code, os.strerror(code))

    return call


def test_a_full_disk_is_named_stops_all_use_and_leaves_the_checkpoint_whole(tmp_path, monkeypatch):
    model = on_disk(tmp_path, 5000, 64, cache_rows=50)
    optimizer, batches = fr.optim.SGD(model), [random_features(seed, {"x": 5000}, 20) for seed in range(40)]
    train(model, optimizer, batches[:10])
    fr.save(tmp_path / "saved", model, [optimizer])
    saved = weights_of(model)
    with monkeypatch.context() as patch, pytest.raises(fr.StorageError, match="No space left on device"):
        patch.setattr(DirectFile, "write", fail(errno.ENOSPC))
        train(model, optimizer, fr.prefetch(model, batches[10:]))
    with pytest.raises(fr.StorageError, match="No space left on device"):
        fr.save(tmp_path / "saved", model, [optimizer])
    fr.load(tmp_path / "saved", fresh := on_disk(tmp_path, 5000, 64))
    assert torch.equal(weights_of(fresh), saved)


@pytest.mark.parametrize("schedule", ["sync", "prefetch", "early-lookup"])
def test_a_read_error_reaches_the_loop_and_loses_no_row(tmp_path, monkeypatch, schedule):
    model = on_disk(tmp_path, 5000, 64, cache_rows=50)
    batches = [random_features(seed, {"x": 5000}, 20) for seed in range(20)]
    train(model, optimizer := fr.optim.SGD(model), batches)
    before = weights_of(model)
    with monkeypatch.context() as patch, pytest.raises(fr.StorageError, match="Input/output error"):
        patch.setattr(BatchedReader, "read", fail(errno.EIO))
        train(model, optimizer, fr.prefetch(model, batches, schedule=schedule))
    assert stores_of(model)[0].usage().pinned_rows == 0
    assert torch.equal(model(features(x=[[row] for row in range(5000)])).values(), before)


def test_a_storage_folder_that_cannot_be_made_is_named(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(fr.StorageError, match="file/tables"):
        on_disk(tmp_path / "file" / "tables")
