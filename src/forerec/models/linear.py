"""A logistic regression beside a deep model."""

import torch
from torch import Tensor, nn

from forerec.sparse import KeyedJaggedTensor
from forerec.specs import EmbeddingBagConfig
from forerec.tables import EmbeddingBagCollection


class LinearTerm(nn.Module):
    """A bias, one weight per dense feature and per table row, and `gate`, the weight of the deep logit.

    The term starts at zero, with the gate at 1. The weights of a bag's ids are summed.
    """

    def __init__(
        self, tables: EmbeddingBagCollection, dense_features: int, outputs: int, device: torch.device
    ) -> None:
        super().__init__()
        twins = [
            EmbeddingBagConfig(
                name=config.name,
                num_embeddings=config.num_embeddings,
                embedding_dim=outputs,
                feature_names=list(config.feature_names),
                padding_idx=config.padding_idx,
                weight_init_min=0.0,
                weight_init_max=0.0,
            )
            for config in tables.embedding_bag_configs()
        ]
        self.tables = EmbeddingBagCollection(twins, is_weighted=tables.is_weighted(), device=device)
        self._each = (outputs,) if outputs > 1 else ()  # The shape of one feature's weights.
        self.weight = nn.Parameter(torch.empty(1 + dense_features, *self._each, device=device))  # Bias first.
        self.gate = nn.Parameter(torch.empty(1, device=device))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        nn.init.zeros_(self.weight)
        nn.init.ones_(self.gate)

    def forward(self, dense: Tensor | None, sparse: KeyedJaggedTensor, deep: Tensor) -> Tensor:
        weights = self.tables(sparse).values()
        weights = weights.unflatten(1, (-1, *self._each)) if self._each else weights
        logits = weights.sum(1) + self.weight[0] + self.gate * deep
        return logits if dense is None else logits + dense @ self.weight[1:]
