import json

import pytest

from forerec.cli import main
from tests.support.logs import write_log


@pytest.fixture
def forerec(capfd, tmp_path, monkeypatch):
    """Runs a command line in a folder that holds log.csv. Gives its JSON result, or else its errors."""
    monkeypatch.chdir(tmp_path)
    write_log("log.csv", 600)

    def run(line, code=0):
        ended = main([*line.split(), "--json"])
        out, errors = capfd.readouterr()
        assert ended == code, errors
        assert "Traceback" not in errors
        return errors if code else json.loads(out)

    return run
