"""A model of your own for the command: the candidate movie attends to the movies that the user liked before.

    cd examples
    python attention.py                     # writes history-train.csv and history-test.csv
    forerec train history-train.csv --model attention:Attention --out run
    forerec evaluate run history-test.csv --model attention:Attention

See movielens.py for the ratings' source.
"""

import dataclasses

import torch
from torch import Tensor, nn

import forerec as fr

HISTORY = 20


class Attention(nn.Module):
    """Built and called as the built-in models are. `tables` has a table for each feature of the log."""

    def __init__(self, tables: fr.EmbeddingBagCollection, dense_features: int, outputs: int = 1) -> None:
        super().__init__()
        configs = {config.name: config for config in tables.embedding_bag_configs()}
        history, width = configs.pop("history"), configs["movieId"].embedding_dim
        # Attention needs each row of the history, so that table moves to a collection that does not pool.
        self.tables = fr.EmbeddingBagCollection(
            [dataclasses.replace(c) for c in configs.values()], device="meta"
        )
        self.history = fr.EmbeddingCollection(
            [
                fr.EmbeddingConfig(
                    history.num_embeddings, width, "history", weight_init_min=-0.05, weight_init_max=0.05
                )
            ],
            device="meta",
        )
        self.query = nn.Linear(width, width)
        inputs = dense_features + width * (len(configs) + 2)
        self.head = nn.Sequential(nn.Linear(inputs, 64), nn.SiLU(), nn.Dropout(0.1), nn.Linear(64, outputs))

    def forward(self, dense: Tensor, sparse: fr.KeyedJaggedTensor) -> Tensor:
        """Logits [samples, outputs], from `dense` [samples, dense_features] and every feature's ids."""
        pooled, history = self.tables(sparse), self.history(sparse)["history"]
        movie, seen = pooled["movieId"], history.to_padded_dense(HISTORY)  # [samples, HISTORY, width]
        is_padding = torch.arange(HISTORY, device=seen.device) >= history.lengths()[:, None]
        scores = (seen * self.query(movie)[:, None]).sum(2).masked_fill(is_padding, -1e9)
        taste = (scores.softmax(1)[:, :, None] * seen).sum(1)  # Zeros, with no history.
        return self.head(torch.cat([dense, pooled.values(), taste, taste * movie], 1))


def main() -> None:
    from movielens import load_ratings

    ratings = load_ratings().sort_values("timestamp", kind="stable")
    log = ratings[["userId", "movieId"]].assign(y=(ratings["rating"] >= 4).astype(int))
    liked: dict[int, list[str]] = {}
    histories = []
    for user, movie, y in log.itertuples(index=False):
        histories.append("|".join(liked.setdefault(user, [])[-HISTORY:]))
        liked[user] += [str(movie)] * y
    log["history"] = histories
    by_user = log.groupby("userId")["y"]
    is_test = by_user.cumcount() >= 0.8 * by_user.transform("size")  # The last fifth of each user's ratings.
    log[~is_test].to_csv("history-train.csv", index=False)
    log[is_test].to_csv("history-test.csv", index=False)


if __name__ == "__main__":
    main()
