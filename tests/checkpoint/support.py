import json

import torch
from torch import nn

import forerec as fr
from forerec.checkpoint import manifest


class Small(nn.Module):
    def __init__(self, rows=30, hidden=3, name="item", device=None, **table):
        super().__init__()
        config = fr.EmbeddingBagConfig(rows, 4, name, feature_names=["item"], **table)
        self.tables = fr.EmbeddingBagCollection([config], device=device)
        self.head = nn.Sequential(nn.Linear(4, hidden), nn.BatchNorm1d(hidden), nn.Linear(hidden, 1))

    def forward(self, ids):
        features = fr.KeyedJaggedTensor(
            ["item"], torch.tensor(ids), lengths=torch.ones(len(ids), dtype=torch.int64)
        )
        return self.head(self.tables(features).values())


def step(model, optimizers, ids=(1, 5, 5, 2)):
    def closure():
        model.zero_grad()
        loss = (model(ids)[:, 0] - torch.arange(len(ids))).square().mean()
        loss.backward()
        return loss

    if isinstance(optimizers[0], torch.optim.LBFGS):
        optimizers[0].step(closure)
        return
    closure()
    for optimizer in optimizers:
        optimizer.step()


def trained(seed=0, **options):
    torch.manual_seed(seed)
    model = Small(**options)
    optimizers = [fr.optim.Adam(model, lr=0.1), torch.optim.Adam(fr.dense_parameters(model))]
    step(model, optimizers)
    return model, optimizers


def assert_same(first, second):
    torch.testing.assert_close(first, second, rtol=0, atol=0)


def rewrite_manifest(folder, change):
    """Edit a manifest's content, and give it the checksum to match."""
    content = json.loads((folder / manifest.NAME).read_text())["content"]
    change(content)
    (folder / manifest.NAME).write_bytes(manifest.encode(content))
