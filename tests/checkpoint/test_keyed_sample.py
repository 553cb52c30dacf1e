"""The stored keyed table: `admit_after=2` and `expire_after=3`, after steps of SGD on these ids.

steps 1 to 3: LOWEST, 7, 8    (the export)    steps 4 and 5: LOWEST, 9    step 6: 9, 10
"""

import json
from pathlib import Path

import torch

import forerec as fr
from tests.support.tables import features, one_table, train

SAMPLE, LOWEST = Path(__file__).parents[1] / "samples/keyed-v2", -(2**63)
EVERYONE = features(x=[[LOWEST], [7], [8], [9], [10]])


def table(device=None):
    return one_table(None, 4, device, admit_after=2, expire_after=3)


def test_the_checkpoint_opens_with_its_counts_and_ages():
    model = table()
    fr.load(SAMPLE / "checkpoint", model, optimizer := fr.optim.SGD(model, lr=0.1))
    assert model(EVERYONE).values().tolist() == json.loads((SAMPLE / "rows.json").read_text())
    train(model, optimizer, [features(x=[[10]]), features(x=[[11]])])  # That admits 10, and LOWEST expires.
    assert fr.full_state_dict(model)["embedding_bags.t.ids"].tolist() == [9, 10]


def test_the_export_opens_and_takes_its_update():
    predictor = fr.Predictor.load(SAMPLE / "export", model=table("meta"))
    assert predictor(EVERYONE).values().any(1).tolist() == [True, True, True, False, False]
    predictor.apply(SAMPLE / "update")
    rows = torch.tensor(json.loads((SAMPLE / "rows.json").read_text()))
    assert torch.equal(predictor(EVERYONE).values(), rows)
    assert rows.any(1).tolist() == [True, False, False, True, False]
