"""What `load` and `save` leave as it is: optimizer state, other people's files, and modes."""

import stat

import pytest
import torch
from torch import nn

import forerec as fr
from tests.checkpoint.support import Small
from tests.ranks.product import shard_as
from tests.support.tables import features, one_table, train, weights_of

BEFORE, AFTER = [[1], [2], [7]], [[1], [3], [7], [9]]


def go_back(group, folder, constraint, saved_tier):
    def build(seed, **constraint):
        return shard_as(group, one_table(seed=seed), {"t": fr.Constraint(**constraint)})

    source = shard_as(group, one_table(device="meta", seed=1), {"t": fr.Constraint(tier=saved_tier)})
    train(source, fr.optim.SGD(source, 0.1), [features(x=[[2], [3]])])
    fr.save(folder, source)
    model = build(2, **constraint)
    optimizer = fr.optim.Adam(model, lr=0.1)
    train(model, optimizer, [features(x=BEFORE)] * 2)
    fr.load(folder, model)
    assert torch.equal(weights_of(model), weights_of(source))
    train(model, optimizer, [features(x=AFTER)])
    with torch.no_grad():
        return weights_of(source), model(features(x=[[row] for row in range(10)])).values()


@pytest.mark.parametrize("saved_tier", ["device", "host"])
@pytest.mark.parametrize(
    ("world_size", "constraint"),
    [
        (1, {}),
        (1, {"sharding": "grid", "tier": "host", "cache_rows": 4}),
        (2, {"sharding": "replicated", "tier": "host", "cache_rows": 4}),
    ],
)
def test_loading_weights_keeps_a_live_optimizers_state_as_in_pytorch(
    ranks, tmp_path, world_size, constraint, saved_tier
):
    arguments = tmp_path, constraint, saved_tier
    results = [go_back(None, *arguments)] if world_size == 1 else ranks.run(2, go_back, *arguments)
    plain = nn.Embedding.from_pretrained(weights_of(one_table(seed=2)), freeze=False, sparse=True)
    optimizer = torch.optim.SparseAdam(plain.parameters(), lr=0.1)
    for ids in (BEFORE, BEFORE, AFTER):
        if ids is AFTER:
            plain.load_state_dict({"weight": results[0][0]})
        optimizer.zero_grad()
        (plain(torch.tensor(ids)) - 1).square().sum().backward()
        optimizer.step()
    for _, found in results:
        torch.testing.assert_close(found, plain.weight.detach())


def test_a_full_state_dict_keeps_it_too():
    model = one_table()
    optimizer = fr.optim.Adagrad(model)
    train(model, optimizer, [features(x=BEFORE)])
    before = optimizer.state_dict()["state"][0]["sum"].clone()
    fr.load_full_state_dict(model, one_table(seed=1).state_dict())
    assert before.any() and torch.equal(optimizer.state_dict()["state"][0]["sum"], before)


def test_a_users_file_among_the_pieces_stays(tmp_path):
    fr.save(tmp_path, Small())
    (old,) = tmp_path.glob("pieces-*")
    (old / "notes.txt").write_text("mine")
    fr.save(tmp_path, Small())
    assert list(old.iterdir()) == [old / "notes.txt"]


def test_a_folder_in_the_drafts_place_is_not_taken_over(tmp_path):
    fr.save(draft := tmp_path / ".last.unfinished", Small())
    (draft / "notes.txt").write_text("mine")
    before = set(tmp_path.rglob("*"))
    with pytest.raises(fr.StorageError, match="will not overwrite"):
        fr.save(tmp_path / "last", Small(), extra=7)
    assert set(tmp_path.rglob("*")) == before


@pytest.mark.parametrize(("file_mode", "folder_mode"), [(0o600, 0o700), (0o664, 0o775)])
def test_a_replaced_checkpoint_keeps_its_modes(tmp_path, file_mode, folder_mode):
    fr.save(tmp_path, Small())
    for path in (tmp_path, *tmp_path.rglob("*")):
        path.chmod(folder_mode if path.is_dir() else file_mode)
    fr.save(tmp_path, Small())
    modes = {(path.is_dir(), stat.S_IMODE(path.stat().st_mode)) for path in (tmp_path, *tmp_path.rglob("*"))}
    assert modes == {(False, file_mode), (True, folder_mode)}
