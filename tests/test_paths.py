"""An address such as s3://bucket/run is refused, where the system would make a folder named "s3:"."""

from pathlib import Path

import pytest

import forerec as fr
from forerec.paths import local_path
from tests.support.tables import one_table, placed

ADDRESS = "s3://bucket/run"
CALLS = {
    "shard": lambda path: placed(one_table(), path, tier="disk"),
    "prefetch": lambda path: fr.prefetch(one_table(), [], trace=path),
}


@pytest.mark.parametrize("kind", [str, Path])
@pytest.mark.parametrize("call", CALLS)
def test_a_function_refuses_an_address_and_writes_nothing(call, kind, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(fr.InputError, match=r"s3://bucket/run is a URL"):
        CALLS[call](kind(ADDRESS))
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    "path", ["run", "2024-05-01T10:/run", "runs/a:/b", "/s3:/bucket", "lr:0.1/run", "c:/run"]
)
def test_a_local_name_may_have_a_colon(path):
    assert local_path(path) == Path(path)
