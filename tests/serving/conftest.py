from types import SimpleNamespace

import pandas as pd
import pytest

from forerec.cli import main
from tests.support.logs import read_scores, write_log

# Tables large enough to be memory-mapped.
CONFIG = """
data = { max_vocabulary = 0, hash_rows = 40000, valid_fraction = 0 }
model = { dim = 16 }
train = { epochs = 1 }
"""


@pytest.fixture(scope="session")
def trained(tmp_path_factory):
    """Two exports of a model with every kind of input, rows as text, and their `forerec predict` scores."""
    folder = tmp_path_factory.mktemp("served")
    log = pd.read_csv(write_log(folder / "log.csv", 400), dtype=str, keep_default_na=False)
    log["seen_at"] = pd.date_range("2024-01-01", periods=len(log), freq="59min").astype(str)
    log.loc[3], log.loc[4, "item"] = ["", "", "", "", "1", ""], "café"
    log.to_csv(folder / "log.csv", index=False)
    (folder / "config.toml").write_text(CONFIG)
    lines = []
    for seed, precision in enumerate(("fp32", "int4")):
        run = folder / f"run-{seed}"
        lines.append(f"train {folder}/log.csv --out {run} --config {folder}/config.toml --seed {seed}")
        lines.append(f"export {run} --out {folder}/{precision} --precision {precision}")
        lines.append(f"predict {folder}/{precision} {folder}/log.csv --out {folder}/{precision}.csv")
    assert [main(line.split()) for line in lines] == [0] * len(lines)
    return SimpleNamespace(
        rows=log.drop(columns="click"),
        log=folder / "log.csv",
        export=folder / "fp32",
        scores=read_scores(folder / "fp32.csv"),
        other_export=folder / "int4",
        other_scores=read_scores(folder / "int4.csv"),
    )
