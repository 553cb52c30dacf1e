"""A model with keyed tables, from the command to the server."""

import dataclasses
import os
import sys

import numpy as np
import pandas as pd
from torch import nn

import forerec as fr
from forerec.cli import main
from tests.serving.support import Server, encoded


class Keyed(nn.Module):
    def __init__(self, tables, dense_features):
        super().__init__()
        configs = [dataclasses.replace(each, num_embeddings=None) for each in tables.embedding_bag_configs()]
        self.tables = fr.EmbeddingBagCollection(configs, device="meta")
        self.head = nn.Linear(sum(each.embedding_dim for each in configs), 1)

    def forward(self, dense, sparse):
        return self.head(self.tables(sparse).values())


def test_the_server_gives_the_scores_of_the_run(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join([os.getcwd(), *sys.path]))
    name, items = "tests.serving.test_keyed:Keyed", np.random.default_rng(0).integers(8, size=600)
    log = pd.DataFrame({"item": [f"i{each}" for each in items], "y": (items % 2) ^ (np.arange(600) % 9 == 0)})
    expected = fr.fit(log, tmp_path / "run", model=name, epochs=4, progress=False).predict(log)
    assert expected[items % 2 == 1].min() > expected[items % 2 == 0].max()
    assert main(["export", str(tmp_path / "run"), "--out", str(tmp_path / "model"), "--model", name]) == 0
    with Server(tmp_path / "model", tmp_path, "--model", name).running() as server:
        _, served = server.infer(*encoded(log[["item"]]))
    np.testing.assert_allclose(served, expected, atol=1e-6)
