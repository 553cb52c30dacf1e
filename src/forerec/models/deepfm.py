"""DeepFM (Guo et al., 2017)."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from forerec.models.base import QUIET_START, ClickModel, beside
from forerec.tables import EmbeddingBagCollection


def pair_sums(pooled: Tensor, width: int) -> Tensor:
    """For each of the `width` places, the products of all pairs of features' vectors, summed: [B, width]."""
    vectors = pooled.unflatten(1, (-1, width))
    return (
        _PairSums.apply(vectors)
        if vectors.requires_grad and not torch.compiler.is_compiling()
        else _pair_sums(vectors)
    )


def _pair_sums(vectors: Tensor) -> Tensor:
    return (vectors.sum(1).square() - (vectors * vectors).sum(1)) / 2


class _PairSums(torch.autograd.Function):
    """Autograd would write four tensors of the vectors' size, which takes longer than the layers do."""

    @staticmethod
    def forward(ctx: Any, vectors: Tensor) -> Tensor:
        ctx.save_for_backward(vectors)
        return _pair_sums(vectors)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        (vectors,), gradient = ctx.saved_tensors, gradient.contiguous()[:, None]
        return torch.addcmul(gradient * vectors.sum(1, keepdim=True), gradient, vectors, value=-1)


class DeepFM(ClickModel):
    """The sum of a linear term, the dot products of all pairs of sparse features, and the `top` layers.

    Each of several outputs weights the products' places in its own way.

    `tables`, `dense_features`, `linear` and `outputs` are as in `DLRM`.
    """

    def __init__(
        self,
        tables: EmbeddingBagCollection,
        dense_features: int = 0,
        top: Sequence[int] = (64, 32),
        *,
        linear: bool = True,
        outputs: int = 1,
    ) -> None:
        super().__init__(tables, dense_features, linear, outputs)
        inputs = dense_features + len(self.widths) * self.common_width()
        self.top = self.layers(inputs, top)
        self.output = nn.Linear([inputs, *top][-1], outputs, device=self.first_device)
        if outputs > 1:
            self.pairs = nn.Linear(self.widths[0], outputs, bias=False, device=self.first_device)

    @torch.no_grad()
    def start_from(self, logits: Sequence[float], gains: Sequence[float]) -> None:
        super().start_from(logits, gains)
        self.amplify(self.top[0] if self.top else self.output, gains)
        self.output.weight.mul_(QUIET_START)

    def deep(self, dense: Tensor | None, pooled: Tensor) -> Tensor:
        pairs, top = pair_sums(pooled, self.widths[0]), self.through(beside(dense, pooled), "top")
        total = pairs.sum(1, keepdim=True) + top
        return total.squeeze(1) if self.outputs == 1 else total + self.pairs(pairs)
