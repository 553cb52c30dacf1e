"""An L2 penalty on table rows that touches only the rows of each batch."""

from collections.abc import Iterable, Sequence
from itertools import accumulate

import torch
from torch import Tensor

from forerec.data import Batch, Feature
from forerec.sparse import KeyedJaggedTensor


class RowPenalty:
    """Each use of a row bears 1 / (its uses) of the row's penalty, so an epoch applies it once in all.

    A row with few uses is thus held near zero, and a frequent one is all but free. A list is penalised
    through its mean vector, at the mean share of its ids.
    """

    def __init__(self, features: Sequence[Feature], batches: Iterable[Batch], device: torch.device) -> None:
        self._starts = torch.tensor([0, *accumulate(feature.rows for feature in features)][:-1])
        uses = torch.cat([self._keys_of(batch.sparse) for batch in batches])
        keys, counts = uses.unique(return_counts=True)
        self._starts, self._keys, self._shares = (t.to(device) for t in (self._starts, keys, 1 / counts))

    def _keys_of(self, sparse: KeyedJaggedTensor) -> Tensor:
        per_feature = sparse.lengths().view(len(self._starts), sparse.stride()).sum(1)
        return sparse.values() + self._starts.repeat_interleave(per_feature, output_size=len(sparse.values()))

    def of_bags(self, sparse: KeyedJaggedTensor) -> Tensor:
        """Each bag's share, [B, features]."""
        lengths, shares = (
            sparse.lengths().long(),
            self._shares[torch.searchsorted(self._keys, self._keys_of(sparse))],
        )
        bags = torch.repeat_interleave(lengths, output_size=len(shares))
        sums = shares.new_zeros(len(lengths)).index_add_(0, bags, shares)
        return (sums / lengths.clamp(min=1)).view(len(self._starts), sparse.stride()).T


def penalties_of(pooled: Tensor, weights: Tensor) -> Tensor:
    """Each sample's weighted half of its vectors' squared norms, [B]. `pooled` is [B, features × width]."""
    return (pooled.unflatten(1, (weights.shape[1], -1)).square().sum(2) * weights).sum(1) / 2
