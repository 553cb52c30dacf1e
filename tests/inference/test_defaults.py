"""What `export` and `Predictor.load` do when given no options."""

import shutil
import tempfile

import pytest
import torch

import forerec as fr
from tests.inference.support import Model, batch_of, seeded
from tests.support.tables import features, one_table


@pytest.mark.parametrize("data_type", [fr.DataType.FP32, fr.DataType.BF16])
def test_an_export_gives_the_models_own_scores(tmp_path, data_type):
    model = seeded(data_type=data_type).eval()
    fr.export(tmp_path / "model", model)
    with torch.no_grad():
        expected = model(batch_of(0))
    found = fr.Predictor.load(tmp_path / "model", model=Model("meta"))(batch_of(0))
    torch.testing.assert_close(found, expected, rtol=1e-6, atol=1e-6)


@pytest.mark.parametrize("precision", ["int8", "int4"])
def test_a_quantised_model_keeps_its_scores_in_an_export_and_a_checkpoint(tmp_path, precision):
    model, other = (fr.quantize(one_table(3000, 6, seed=seed), precision) for seed in (0, 1))
    fr.export(tmp_path / "model", model)
    fr.save(tmp_path / "saved", model)
    fr.load(tmp_path / "saved", other)
    batch = features(x=[[row] for row in range(3000)])
    for copy in (other, fr.Predictor.load(tmp_path / "model", model=one_table(3000, 6, "meta"))):
        assert torch.equal(copy(batch).values(), model(batch).values())


def test_an_export_that_is_overwritten_in_place_changes_no_answer(tmp_path):
    old, new = (one_table(2**15, 16, seed=seed) for seed in (0, 1))  # 2 MiB, so the table is mapped.
    fr.export(tmp_path / "served", old, "fp32")
    fr.export(tmp_path / "new", new, "fp32")
    predictor, batch = fr.Predictor.load(tmp_path / "served", model=old), features(x=[[0], [2**15 - 1]])
    shutil.copytree(tmp_path / "new", tmp_path / "served", dirs_exist_ok=True)
    assert torch.equal(predictor(batch).values(), old(batch).values())
    (tmp_path / "served/table-0.rows").write_bytes(b"")
    assert torch.equal(predictor(batch).values(), old(batch).values())


def test_with_no_room_for_a_copy_the_error_names_both_ways_out(tmp_path, monkeypatch):
    fr.export(tmp_path / "model", model := one_table(2**15, 16))
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "absent"))
    with pytest.raises(fr.StorageError, match=r"TMPDIR.*copy=False"):
        fr.Predictor.load(tmp_path / "model", model=model)
    predictor, batch = fr.Predictor.load(tmp_path / "model", model=model, copy=False), features(x=[[5]])
    assert torch.equal(predictor(batch).values(), model(batch).values())


def test_a_users_file_in_the_drafts_place_stays(tmp_path):
    (tmp_path / ".model.exporting").mkdir()
    (tmp_path / ".model.exporting/notes.txt").write_text("mine")
    fr.export(tmp_path / "model", one_table())
    assert (tmp_path / ".model.exporting/notes.txt").read_text() == "mine"


def test_an_export_is_no_more_readable_than_its_checkpoint(tmp_path):
    fr.save(tmp_path / "saved", one_table())
    fr.export(tmp_path / "open", one_table(), checkpoint=tmp_path / "saved")
    assert (tmp_path / "open").stat().st_mode == (tmp_path / "saved").stat().st_mode
    (tmp_path / "saved").chmod(0o700)
    fr.export(tmp_path / "closed", one_table(), checkpoint=tmp_path / "saved")
    assert not (tmp_path / "closed").stat().st_mode & 0o077


def test_a_plain_attribute_on_meta_is_named_where_a_recurrent_layers_own_list_is_not(tmp_path):
    model, skeleton = seeded(), Model("meta")
    model.memory, skeleton.memory = torch.nn.GRU(2, 2), torch.nn.GRU(2, 2, device="meta")
    fr.export(tmp_path / "model", model)
    fr.Predictor.load(tmp_path / "model", model=skeleton)
    skeleton.offset = torch.tensor(2.0, device="meta")
    with pytest.raises(fr.UsageError, match="attribute 'offset'"):
        fr.Predictor.load(tmp_path / "model", model=skeleton)
