import itertools
import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pyarrow.csv
import pytest
import torch

import forerec as fr
from forerec.cli import main
from forerec.inference import Predictor, export
from tests.inference.support import LIMITS, MIXED, SAMPLES, Model, batch_of, seeded
from tests.support.logs import read_scores
from tests.support.tables import one_table

EXPORT, RUN, LOG = SAMPLES / "export-v1", SAMPLES / "run-v1/run", SAMPLES / "run-v1/log.csv"
SCORES = read_scores(SAMPLES / "run-v1/scores.csv")
SHARDINGS = [None, "table", "row", "column", "grid", "replicated"]


@pytest.fixture(scope="module")
def custom(tmp_path_factory):
    path = tmp_path_factory.mktemp("export") / "model"
    export(path, seeded(), MIXED)
    return path


@pytest.mark.parametrize(("count", "sharding"), [*itertools.product((1, 2, 3, 4), SHARDINGS)])
def test_threads_on_any_devices_and_sharding_get_the_quantised_models_outputs(
    custom, tmp_path, count, sharding
):
    skeleton, plan = Model("meta"), None
    if sharding:
        constraints, plan = dict.fromkeys(LIMITS, fr.Constraint(sharding=sharding)), tmp_path / "plan.json"
        plan.write_text(
            Predictor.make_plan(custom, fr.Topology(count), constraints, model=skeleton).to_json()
        )
    predictor = Predictor.load(custom, ["cpu"] * count, plan, model=skeleton)
    predictor.warm()
    batches = [batch_of(seed) for seed in range(4)]
    with ThreadPoolExecutor(4) as pool:
        found = list(pool.map(predictor, batches))
    with torch.no_grad():
        torch.testing.assert_close(found, list(map(fr.quantize(seeded(), MIXED), batches)))
    assert skeleton.head.weight.is_meta
    assert not skeleton.pooled.sharded


def test_calls_go_to_the_replicas_in_turn(custom):
    model, called = Model("meta"), []
    model.register_forward_hook(lambda replica, *_: called.append(id(replica)))
    predictor = Predictor.load(custom, ["cpu"] * 3, model=model)
    for _ in range(6):
        predictor(batch_of(0))
    assert len(set(called)) == 3
    assert called[:3] == called[3:]


def test_a_plan_for_absent_devices_is_checked_on_meta_and_refused_on_others(custom):
    plan = Predictor.make_plan(custom, fr.Topology(2, "cuda"), model=Model("meta"))
    logits, _ = Predictor.load(custom, ["meta", "meta"], plan, model=Model("meta"))(batch_of(0))
    assert (logits.shape, logits.is_meta) == ((6, 2), True)
    with pytest.raises(fr.PlanError, match="for 2 cuda devices"):
        Predictor.load(custom, ["cpu", "cpu"], plan, model=Model("meta"))
    with pytest.raises(fr.InputError, match="no device cuda:99"):
        Predictor.load(custom, ["cuda:99"], model=Model("meta"))


@pytest.mark.parametrize(
    ("options", "named"),
    [
        (None, "built in Python"),
        ({"rows": 301}, "'pooled.c' is 300 × 21"),
        ({"pooling": fr.PoolingType.SUM}, "`pooling` of table 'pooled.a' is 'MEAN'"),
        ({"padding_idx": 0}, "`padding`"),
    ],
)
def test_another_model_than_the_exported_one_is_refused(custom, options, named):
    with pytest.raises(fr.InputError, match=named):
        Predictor.load(custom, model=options and Model("meta", **options))


def test_the_stored_sample_scores_tables_and_dicts_as_its_run_did():
    predictor = Predictor.load(EXPORT, ["cpu", "cpu"])
    predictor.warm()
    table = pyarrow.csv.read_csv(LOG)
    for rows in (table, table.to_pydict()):
        scores = predictor.predict(rows)
        assert scores.dtype == np.float32
        np.testing.assert_allclose(scores, SCORES, atol=1e-6)
    assert predictor.predict(table.slice(0, 0)).shape == (0,)


@pytest.mark.parametrize("model", [EXPORT, RUN])
def test_predict_keeps_the_rows_order_over_several_devices(model, tmp_path, monkeypatch):
    monkeypatch.setattr("forerec.training.scoring.SCORED_ROWS", 7)
    assert main(["predict", str(model), str(LOG), "--out", f"{tmp_path}/s.csv", "--devices", "cpu,cpu"]) == 0
    np.testing.assert_allclose(read_scores(tmp_path / "s.csv"), SCORES, atol=1e-6)


def test_the_export_command_reports_the_size_and_the_loss_in_auc(tmp_path, capfd):
    from sklearn.metrics import roc_auc_score

    def run(*arguments, code=0):
        assert main([*map(str, arguments), "--json"]) == code
        out, errors = capfd.readouterr()
        return errors if code else json.loads(out)

    out, labels = tmp_path / "model", pd.read_csv(LOG)["click"]
    assert "precision must be" in run("export", RUN, "--out", out, "--precision", "int3", code=2)
    assert "absent.csv" in run("export", RUN, "--out", out, "--data", tmp_path / "absent.csv", code=2)
    assert "already an export" in run("export", EXPORT, "--out", out, code=2)
    result = run("export", RUN, "--out", out, "--precision", "fp16", "--data", LOG)
    assert 2 * result["table_bytes"] == result["table_bytes_fp32"]
    assert result["bytes"] == sum(file.stat().st_size for file in out.rglob("*.*"))
    assert result["auc_fp32"] == pytest.approx(roc_auc_score(labels, SCORES), abs=1e-3)
    assert result["auc"] == run("evaluate", out, LOG)["auc"] == result["auc_fp32"] - result["auc_loss"]
    assert "never overwrites" in run("export", RUN, "--out", out, code=2)


LOADING = """
import sys
import forerec as fr
from forerec.inference import Predictor
from tests.support.tables import one_table

def peak():
    return 1024 * int(next(line for line in open("/proc/self/status") if "VmHWM" in line).split()[1])

model = one_table(2**19, 120, "meta")
Predictor.load(sys.argv[2])
plan = Predictor.make_plan(sys.argv[1], fr.Topology(2), {"t": fr.Constraint(sharding="column")}, model=model)
for chosen in (None, plan):
    before = peak()
    Predictor.load(sys.argv[1], ["cpu", "cpu"], chosen, model=model)
    print((peak() - before) / 2**26)
print("torch._dynamo" in sys.modules)
"""


def test_loading_maps_the_tables_and_copies_column_shards_once(tmp_path):
    export(tmp_path / "model", one_table(2**19, 120), "int8")  # 64 MiB in int8.
    command = [sys.executable, "-c", LOADING, tmp_path / "model", EXPORT]
    printed = subprocess.run(command, cwd=SAMPLES.parents[1], capture_output=True, text=True, check=True)
    mapped, copied, dynamo = printed.stdout.split()
    assert float(mapped) < 0.1
    assert 0.5 < float(copied) < 1.5  # One copy, in which each half of a row has its own scale and bias.
    assert dynamo == "False"
