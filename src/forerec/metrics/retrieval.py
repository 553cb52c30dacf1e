"""How well lists of recommended items foretell what users went on to have."""

import numpy as np
import torch
from torch import Tensor

_USERS, _NDCG, _DEEP_NDCG = range(3)


class RetrievalMetrics:
    """At `k`, of lists of `depth` places. The sum of several states is the state of all their users."""

    def __init__(self, items: int, k: int, depth: int) -> None:
        self._k, self._depth = k, depth
        self._state = np.zeros(3 + depth + items)  # The sums, first hits by place, and showings by item.

    def update(self, lists: np.ndarray, offsets: np.ndarray, wanted: np.ndarray) -> None:
        """Add users. Items count from 1.

        Args:
            lists: [users, depth], best first, with -1 in empty places.
            offsets: User u wanted `wanted[offsets[u]:offsets[u + 1]]`, which are one or more.
            wanted: Each item once, and 0 for each that cannot be recommended.
        """
        users, sizes = np.arange(len(lists)), np.diff(offsets)
        hits = np.isin(users[:, None] << 32 | lists, users.repeat(sizes) << 32 | wanted)
        gains = 1 / np.log2(np.arange(max(self._k, self._depth)) + 2)
        self._state[_USERS] += len(users)
        for total, k in ((_NDCG, self._k), (_DEEP_NDCG, self._depth)):
            ideal = gains.cumsum()[np.minimum(sizes, k) - 1]
            self._state[total] += ((hits * gains[: self._depth])[:, :k].sum(1) / ideal).sum()
        shown = lists[:, : self._k]
        np.add.at(self._state, 3 + hits.argmax(1)[hits.any(1)], 1)
        np.add.at(self._state, 2 + self._depth + shown[shown > 0], 1)

    def state(self) -> Tensor:
        """A view, into which a sum of states may be copied."""
        return torch.from_numpy(self._state)

    @property
    def users(self) -> int:
        return int(self._state[_USERS])

    def hit_rates(self) -> np.ndarray:
        """At each length up to `depth`: the share of users whose list has an item that they wanted."""
        return self._state[3 : 3 + self._depth].cumsum() / self.users

    def deep_ndcg(self) -> float:
        return float(self._state[_DEEP_NDCG]) / self.users

    def result(self) -> dict[str, float]:
        """`coverage` is the share of all items that are in some list."""
        return {
            "ndcg": float(self._state[_NDCG]) / self.users,
            "hit_rate": float(self.hit_rates()[: self._k][-1]),
            "coverage": float(np.mean(self._state[3 + self._depth :] > 0)),
        }
