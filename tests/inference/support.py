"""A custom model with pooled and sequence tables, tied weights and buffers."""

from pathlib import Path

import torch
from torch import nn

import forerec as fr
from tests.support.tables import random_features

SAMPLES = Path(__file__).parents[1] / "samples"
LIMITS = {"a": 40, "b": 9, "c": 300}
MIXED = {"a": "int4", "b": "int8", "c": "fp16"}


class Model(nn.Module):
    def __init__(self, device=None, rows=300, pooling=fr.PoolingType.MEAN, **options):
        super().__init__()
        shapes = {"a": (40, 5), "b": (9, 6), "c": (rows, 21)}
        configs = [fr.EmbeddingBagConfig(*shapes[name], name, pooling=pooling, **options) for name in shapes]
        self.pooled = fr.EmbeddingBagCollection(configs, device=device)
        self.history = fr.EmbeddingCollection([fr.EmbeddingConfig(40, 7, "a")], device=device)
        self.head, self.tied = nn.Linear(32, 2, device=device), nn.Linear(32, 2, device=device)
        self.tied.weight = self.head.weight
        self.register_buffer("scale", torch.full((1,), 3.0), persistent=False)
        self.dropout = nn.Dropout()

    def forward(self, batch):
        pooled = self.pooled(batch).values()
        logits = self.head(pooled) + self.scale * self.tied(self.dropout(pooled))
        return logits, self.history(batch)["a"].values()


def seeded(*args, **options):
    torch.manual_seed(0)
    return Model(*args, **options)


def batch_of(seed, rows=300):
    return random_features(seed, LIMITS | {"c": rows})


def files_of(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir()}
