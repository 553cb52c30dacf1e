"""DeepFM (Guo et al., 2017)."""

from collections.abc import Sequence

from torch import Tensor, nn

from forerec.models.base import ClickModel, beside
from forerec.tables import EmbeddingBagCollection


class DeepFM(ClickModel):
    """The sum of a linear term, the dot products of all pairs of sparse features, and the `top` layers."""

    def __init__(
        self,
        tables: EmbeddingBagCollection,
        dense_features: int = 0,
        top: Sequence[int] = (64, 32),
        *,
        linear: bool = True,
    ) -> None:
        super().__init__(tables, dense_features, linear)
        inputs = dense_features + len(self.widths) * self.common_width()
        self.top = self.layers(inputs, top)
        self.output = nn.Linear([inputs, *top][-1], 1, device=self.first_device)

    def deep(self, dense: Tensor | None, pooled: Tensor) -> Tensor:
        total = pooled.unflatten(1, (len(self.widths), self.widths[0])).sum(1)
        pairs = (total.square().sum(1) - pooled.square().sum(1)) / 2
        return pairs + self.through(beside(dense, pooled), "top").squeeze(1)
