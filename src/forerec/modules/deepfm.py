"""The two halves of DeepFM (Guo et al., 2017), as layers. `forerec.models.DeepFM` is a whole model."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn


def _side_by_side(embeddings: Sequence[Tensor]) -> Tensor:
    return torch.cat([each.flatten(1) for each in embeddings], 1)


class DeepFM(nn.Module):
    """Calls `dense_module` on tensors `[samples, ...]`, each flattened and all side by side."""

    def __init__(self, dense_module: nn.Module) -> None:
        super().__init__()
        self.dense_module = dense_module

    def forward(self, embeddings: Sequence[Tensor]) -> Tensor:
        return self.dense_module(_side_by_side(embeddings))


class FactorizationMachine(nn.Module):
    """Sums the products of all pairs of a sample's values: tensors `[samples, ...]` give `[samples, 1]`."""

    def forward(self, embeddings: Sequence[Tensor]) -> Tensor:
        values = _side_by_side(embeddings)
        return (values.sum(1, keepdim=True).square() - values.square().sum(1, keepdim=True)) / 2
