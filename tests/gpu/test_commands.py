import json
from pathlib import Path

import numpy as np
import pyarrow.csv
import pytest

import forerec as fr
from forerec.cli import main
from forerec.inference import Predictor

SAMPLES = Path(__file__).parents[1] / "samples"


@pytest.mark.parametrize("tier", ["device", "host"])
def test_the_predictor_scores_as_on_the_cpu(gpu, tier):
    export, rows = SAMPLES / "export-v1", pyarrow.csv.read_csv(SAMPLES / "run-v1/log.csv")
    on_cpu = Predictor.load(export)
    constraints = {table: fr.Constraint("row", tier) for table in on_cpu.plan.placements}
    plan = Predictor.make_plan(export, fr.Topology(2, "cuda"), constraints)
    predictor = Predictor.load(export, ["cuda:0", "cuda:0"], plan)
    predictor.warm()
    for _ in predictor.devices:
        np.testing.assert_allclose(predictor.predict(rows), on_cpu.predict(rows), atol=1e-5)


def test_train_and_evaluate_give_what_they_give_on_the_cpu(gpu, tmp_path, capfd, monkeypatch):
    def forerec(line):
        code, (out, errors) = main([*line.split(), "--json"]), capfd.readouterr()
        assert code == 0, errors
        return json.loads(out)

    monkeypatch.chdir(tmp_path)
    forerec("synth --rows 400 --ids 20 --sparse 2 --dense 1 --out log.parquet")
    losses = [
        forerec(f"train log.parquet --out {device} --dim 4 --epochs 1 --batch-size 128 --device {device}")
        and forerec(f"evaluate {device} log.parquet --device {device}")["logloss"]
        for device in ("cuda", "cpu")
    ]
    assert losses[0] == pytest.approx(losses[1], abs=1e-3)
