"""A two-tower model of whether a user likes a movie: `python examples/two_towers.py`, or under torchrun.

Each tower has its own collection, so movies can be embedded once, without any user. See movielens.py for
the ratings' source.
"""

from collections.abc import Callable

import torch
from fit import Samples, fit
from movielens import load_ratings
from torch import nn

import forerec as fr

WIDTH = 16


class Tower(nn.Module):
    def __init__(self, rows: dict[str, int]) -> None:
        super().__init__()
        self.tables = fr.EmbeddingBagCollection(
            [fr.EmbeddingBagConfig(n, WIDTH, name, pooling=fr.PoolingType.MEAN) for name, n in rows.items()]
        )
        self.layers = nn.Sequential(nn.Linear(WIDTH * len(rows), 32), nn.SiLU(), nn.Linear(32, WIDTH))

    def forward(self, features: fr.KeyedJaggedTensor) -> torch.Tensor:
        return self.layers(self.tables(features).values())


class TwoTowers(nn.Module):
    def __init__(self, users: int, movies: int, genres: int) -> None:
        super().__init__()
        self.user = Tower({"user": users})
        self.movie = Tower({"movie": movies, "genres": genres})

    def forward(self, features: fr.KeyedJaggedTensor) -> torch.Tensor:
        return (self.user(features) * self.movie(features)).sum(1)


def task() -> tuple[Callable[[], nn.Module], Samples, torch.Tensor, torch.Tensor]:
    """What builds the model, what gives samples, and the numbers of the training and the test samples."""
    ratings = load_ratings()
    user, movie = (torch.tensor(ratings[name].factorize()[0]) for name in ("userId", "movieId"))
    genres = torch.tensor(ratings["genres"].str.get_dummies("|").to_numpy(bool))  # [ratings, genres]
    liked = torch.tensor((ratings["rating"] >= 4).to_numpy("float32"))

    def samples(numbers: torch.Tensor) -> tuple[fr.KeyedJaggedTensor, torch.Tensor]:
        bags = fr.JaggedTensor(genres[numbers].nonzero()[:, 1], lengths=genres[numbers].sum(1))
        features = {"user": user[numbers], "movie": movie[numbers], "genres": bags}
        return fr.KeyedJaggedTensor.from_dict(features), liked[numbers]

    sizes = int(user.max()) + 1, int(movie.max()) + 1, genres.shape[1]
    numbers = torch.arange(len(ratings))
    return lambda: TwoTowers(*sizes), samples, numbers[numbers % 5 != 4], numbers[numbers % 5 == 4]


if __name__ == "__main__":
    fit(*task())
