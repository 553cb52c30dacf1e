"""Keyed tables on raw 64-bit hashes, with no vocabulary: `python examples/hashed_ids.py`, or under torchrun.

Users, movies, and pairs of a user and a movie's genres each get a row once they have been in a training step.
See movielens.py for the ratings' source.
"""

import pandas as pd
import torch
from fit import fit
from movielens import load_ratings
from torch import nn

import forerec as fr

FEATURES = {"user": ["userId"], "movie": ["movieId"], "taste": ["userId", "genres"]}
WIDTH = 8


class Model(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.tables = fr.EmbeddingBagCollection(
            [fr.EmbeddingBagConfig(None, WIDTH, name, admit_after=1, expire_after=5000) for name in FEATURES]
        )
        self.layers = nn.Sequential(nn.Linear(WIDTH * len(FEATURES), 32), nn.SiLU(), nn.Linear(32, 1))

    def forward(self, features: fr.KeyedJaggedTensor) -> torch.Tensor:
        return self.layers(self.tables(features).values())[:, 0]


def main() -> None:
    ratings = load_ratings()
    hashes = {
        name: torch.tensor(pd.util.hash_pandas_object(ratings[columns], index=False).to_numpy().view("int64"))
        for name, columns in FEATURES.items()
    }
    liked = torch.tensor((ratings["rating"] >= 4).to_numpy("float32"))

    def samples(numbers: torch.Tensor) -> tuple[fr.KeyedJaggedTensor, torch.Tensor]:
        features = {name: ids[numbers] for name, ids in hashes.items()}
        return fr.KeyedJaggedTensor.from_dict(features), liked[numbers]

    numbers = torch.arange(len(ratings))
    fit(Model, samples, numbers[numbers % 5 != 4], numbers[numbers % 5 == 4])


if __name__ == "__main__":
    main()
