"""An `init_fn` gives the distribution that it gives a whole tensor in plain PyTorch."""

from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import forerec as fr
from tests.support.tables import features, one_table, placed, weights_of

SAMPLES = Path(__file__).parents[1] / "samples"
BY_BLOCKS = {
    "xavier_uniform": nn.init.xavier_uniform_,
    "xavier_normal of data": lambda w: nn.init.xavier_normal_(w.data),
    "kaiming by fan_out": lambda w: nn.init.kaiming_uniform_(w, mode="fan_out"),
    "truncated": lambda w: nn.init.trunc_normal_(w, std=len(w) ** -0.5, a=-(len(w) ** -0.5), b=1),
    "randn": lambda w: w.copy_(torch.randn(w.shape) / w.numel() ** 0.5),
    "unit rows": lambda w: w.copy_(nn.functional.normalize(torch.randn_like(w)) / len(w) ** 0.5),
    "columns": lambda w: w[:].zero_()[:, :4].normal_(std=w.size(0) ** -0.5),
    "product": lambda w: w.copy_(torch.randn(len(w), 2) @ torch.ones(2, 8) / len(w) ** 0.5),
}


def rows_of(model, ids):
    with torch.inference_mode():
        return model(features(x=[[row] for row in ids])).values()


@pytest.mark.filterwarnings("ignore:with every row written")
@pytest.mark.parametrize("name", BY_BLOCKS)
def test_a_table_has_the_whole_tensors_spread_under_any_plan_and_size(tmp_path, name):
    init_fn, expected = BY_BLOCKS[name], torch.empty(2000, 8)
    found = weights_of(one_table(2000, 8, init_fn=init_fn))
    init_fn(expected)
    spread = pytest.approx(float(expected.std()), rel=0.05)
    assert float(found.std()) == spread
    split = placed(one_table(2000, 8, "meta", init_fn=init_fn), sharding="grid", tier="host", cache_rows=900)
    assert torch.equal(rows_of(split, range(2000)), found)
    vast = placed(one_table(2 * 10**9, 8, "meta", init_fn=init_fn), tmp_path, tier="disk", cache_rows=2000)
    assert 1000 * float(rows_of(vast, range(10**9, 10**9 + 2000)).std()) == spread


def test_an_initialiser_that_tells_rows_apart_gets_the_whole_table():
    def found(init_fn):
        model = one_table(600, 4, "meta", init_fn=init_fn)
        return weights_of(placed(model, sharding="grid", tier="host", cache_rows=9))

    orthogonal, trained = found(nn.init.orthogonal_), torch.randn(600, 4)
    torch.testing.assert_close(orthogonal.T @ orthogonal, torch.eye(4))
    assert torch.equal(found(nn.init.eye_), torch.eye(600, 4))
    assert torch.equal(found(lambda w: w.copy_(trained)), trained)
    assert (found(lambda w: w.normal_()[0].zero_()) == 0).all(1).nonzero().tolist() == [[0]]
    assert float(found(lambda w: w.normal_().div_(w.norm())).norm()) == pytest.approx(1, rel=1e-5)


def test_an_initialiser_that_cannot_give_one_whole_table_is_refused():
    (table,) = one_table(10**9, 4, "meta", init_fn=nn.init.orthogonal_).tables
    with pytest.raises(fr.InputError, match=r"table 't': init_fn cannot fill a block.*real device"):
        table.first_values(torch.tensor([0]))
    chance = np.random.default_rng(0)
    with pytest.raises(fr.InputError, match="other values each time"):
        one_table(600, init_fn=lambda w: w.copy_(torch.from_numpy(chance.random(tuple(w.shape)))))


@pytest.mark.filterwarnings("ignore:with every row written")
@pytest.mark.parametrize("version", [1, 2])
def test_stored_tables_keep_their_unwritten_rows_through_saves_and_exports(tmp_path, version):
    """Each sample has one written row, and beside it what the release that wrote it read for four rows."""

    def skeleton():
        return one_table(10**9, 4, "meta", seed=9, init_fn=nn.init.xavier_uniform_)

    def loaded(path):
        model = placed(skeleton(), tmp_path, tier="disk", cache_rows=8)
        rows_of(model, ids)
        fr.load(path, model)
        return model

    sample, ids = SAMPLES / f"unwritten-v{version}", [0, 3, 256, 10**9 - 1]
    expected = torch.from_numpy(np.loadtxt(sample / "rows.txt", np.float32))
    fr.save(tmp_path / "again", loaded(sample / "checkpoint"))
    fr.export(tmp_path / "live", loaded(tmp_path / "again"), "fp32")
    fr.export(tmp_path / "streamed", skeleton(), "fp32", checkpoint=sample / "checkpoint")
    exports = [sample / "export", tmp_path / "live", tmp_path / "streamed"]
    for model in (loaded(tmp_path / "again"), *(fr.Predictor.load(e, model=skeleton()) for e in exports)):
        torch.testing.assert_close(rows_of(model, ids), expected, rtol=1e-6, atol=0)
