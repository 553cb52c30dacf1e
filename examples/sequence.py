"""Whether a user likes a movie, from their last ratings: `python examples/sequence.py`, or under torchrun.

The movie attends to the history, and both read one table. The last fifth of each user's ratings is for the
test. See movielens.py for the ratings' source.
"""

import torch
from fit import fit
from movielens import load_ratings
from torch import nn

import forerec as fr

WIDTH, HISTORY = 16, 20


class Attention(nn.Module):
    def __init__(self, movies: int) -> None:
        super().__init__()
        self.tables = fr.EmbeddingCollection(
            [
                fr.EmbeddingConfig(movies, WIDTH, "movie", feature_names=["movie", "history"]),
                fr.EmbeddingConfig(11, WIDTH, "half_stars"),
            ]
        )
        self.query = nn.Linear(WIDTH, WIDTH)
        self.head = nn.Sequential(nn.Linear(2 * WIDTH, 32), nn.SiLU(), nn.Linear(32, 1))

    def forward(self, features: fr.KeyedJaggedTensor) -> torch.Tensor:
        rows = self.tables(features)
        movie = rows["movie"].values()  # [samples, WIDTH]
        seen, stars = (rows[key].to_padded_dense(HISTORY) for key in ("history", "half_stars"))
        is_padding = torch.arange(HISTORY) >= rows["history"].lengths()[:, None]
        scores = (seen * self.query(movie)[:, None]).sum(2).masked_fill(is_padding, -1e9)
        taste = (scores.softmax(1)[:, :, None] * (seen + stars)).sum(1)  # Zeros, with no history.
        return self.head(torch.cat([movie, taste], 1))[:, 0]


def main() -> None:
    ratings = load_ratings().sort_values(["userId", "timestamp"], kind="stable")
    movie = torch.tensor(ratings["movieId"].factorize()[0])
    half_stars = torch.tensor((2 * ratings["rating"]).to_numpy("int64"))
    by_user = ratings.groupby("userId")["rating"]
    earlier, total = (
        torch.tensor(each.to_numpy()) for each in (by_user.cumcount(), by_user.transform("size"))
    )

    def samples(numbers: torch.Tensor) -> tuple[fr.KeyedJaggedTensor, torch.Tensor]:
        before, lengths = numbers[:, None] - torch.arange(1, HISTORY + 1), earlier[numbers].clamp(max=HISTORY)
        features = {
            "movie": movie[numbers],
            "history": fr.JaggedTensor.from_dense_lengths(movie[before], lengths),
            "half_stars": fr.JaggedTensor.from_dense_lengths(half_stars[before], lengths),
        }
        return fr.KeyedJaggedTensor.from_dict(features), (half_stars[numbers] >= 8).float()

    numbers, is_test = torch.arange(len(ratings)), earlier >= 0.8 * total
    fit(lambda: Attention(int(movie.max()) + 1), samples, numbers[~is_test], numbers[is_test])


if __name__ == "__main__":
    main()
