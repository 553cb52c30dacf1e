"""The daily job with its logs, runs, exports and updates in a real S3 server."""

import gzip
import io
import json

import numpy as np
import pandas as pd
import pytest

import forerec as fr
from forerec.cli import main
from forerec.data.readers import text
from tests.next_item.conftest import COLUMNS, SMALL, walks
from tests.serving.support import Server, until
from tests.stores.test_objects import at_call
from tests.support.logs import write_log


@pytest.fixture
def command(store, tmp_path, monkeypatch, capsys):
    """In a line, @ stands for the bucket."""
    monkeypatch.chdir(tmp_path)

    def run(line, code=0):
        capsys.readouterr()
        assert main([*line.replace("@", store.url).split(), "--json"]) == code, capsys.readouterr().err
        printed = capsys.readouterr()
        return printed.err if code else json.loads(printed.out)

    return run


def test_a_store_gives_the_model_of_a_local_folder_and_ships_its_updates(command, store, tmp_path):
    log = pd.read_csv(write_log(tmp_path / "log.csv", 600))
    parts = {
        "a/0.parquet": log[:300].to_parquet(),
        "b/1.gz": gzip.compress(log[300:].to_csv(index=False).encode()),
    }
    for name, data in (parts | {"b/_SUCCESS": b""}).items():
        store.put(f"{store.url}/logs/shop={name}", data)
        (file := tmp_path / f"logs/shop={name}").parent.mkdir(parents=True, exist_ok=True)
        file.write_bytes(data)
    command("train @/logs --out @/run --epochs 2")
    command("train logs --out run --epochs 2")
    assert command("export @/run --out @/base")["checksum"] == command("export run --out base")["checksum"]
    command("predict @/base @/logs/*/[01].* --out @/scores.csv")
    scores = pd.read_csv(io.BytesIO(store.get(f"{store.url}/scores.csv")))["score"]
    np.testing.assert_allclose(
        scores, fr.Predictor.load("base").predict(log.assign(shop=[*"a" * 300, *"b" * 300]))
    )
    assert not [name for name in store.names(f"{store.url}/run") if name.startswith("work")]

    command("train @/logs/*/0.parquet --from @/run --out @/second")
    command("train @/logs --from @/second --out third")
    command("export @/second --since @/base --out @/updates/1")
    with Server(f"{store.url}/base", tmp_path, "--updates", f"{store.url}/updates").running() as server:
        assert server.metric("forerec_updates_total", outcome="applied") == 1
        version = command("export third --since @/updates/1 --out @/updates/2")["checksum"]
        until(lambda: server.metric("forerec_model_info", version=version))
    assert version == command("export third --out full")["checksum"]

    for line, message in {
        "train @/logs --out @/run": "already exists",
        "train @/logs --out @/base": "is not a run",
        "train @/logs --out @/logs/run": "lies inside the input",
        "predict @/run @/logs --out @/scores.csv": "already exists",
        "export @/run --out @/base": "already exists",
        "evaluate @/run @/absent": "does not exist",
    }.items():
        assert message in command(line, 2)


def test_a_next_item_run_may_live_in_a_store(store):
    options = COLUMNS | SMALL | {"epochs": 1}
    remote, local = (fr.fit(walks(30), out, **options) for out in (f"{store.url}/run", None))
    assert remote.checksum == local.checksum


def test_a_server_that_dies_in_a_read_is_not_taken_for_the_end_of_the_log(
    command, store, tmp_path, monkeypatch
):
    store.put(f"{store.url}/log.csv", write_log(tmp_path / "log.csv", 40_000).read_bytes())
    monkeypatch.setattr(text, "BLOCK_BYTES", 1 << 18)
    monkeypatch.setattr(text, "with_line_feeds", at_call(2, text.with_line_feeds, store.kill))
    assert "Check the store" in command("train @/log.csv --out run", 2)
    assert not (tmp_path / "run").exists()
