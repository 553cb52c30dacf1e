import re
import runpy
import sys
from pathlib import Path

import pytest

from tests.support.torchrun import torchrun

EXAMPLES = Path(__file__).parents[1] / "examples"


@pytest.mark.parametrize("name", ["two_towers.py", "sequence.py"])
def test_a_custom_model_learns_the_same_alone_and_on_two_ranks(name, monkeypatch, capsys):
    monkeypatch.syspath_prepend(EXAMPLES)
    monkeypatch.setattr(sys, "argv", [name, "--epochs=1"])
    runpy.run_path(EXAMPLES / name, run_name="__main__")
    alone, ranked = (
        [float(figure) for figure in re.findall(r"\d\.\d+", printed)]
        for printed in (capsys.readouterr().out, torchrun(EXAMPLES / name, "--epochs=1"))
    )
    assert alone[0] > 0.74
    assert ranked == pytest.approx(alone, abs=2e-4)
