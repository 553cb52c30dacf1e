"""What the models share: tables, an optional linear term, and a last layer to one logit."""

from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor, nn

from forerec.errors import InputError
from forerec.models.linear import LinearTerm
from forerec.planner import checks
from forerec.sparse import KeyedJaggedTensor
from forerec.tables import EmbeddingBagCollection


class ClickModel(nn.Module):
    """A subclass implements `deep`, and calls its last layer `output`."""

    output: nn.Linear

    def __init__(self, tables: EmbeddingBagCollection, dense_features: int, linear: bool) -> None:
        super().__init__()
        self.tables = tables
        self.dense_features = checks.integer("dense_features", dense_features, 0)
        self.widths = [table.spec.width for table in tables.tables for _ in table.spec.features]
        # Dense layers start where the tables are, so a model of meta tables allocates nothing.
        self.first_device = next(tables.parameters()).device
        self.linear = LinearTerm(tables, dense_features, self.first_device) if linear else None

    def forward(self, dense: Tensor | None, sparse: KeyedJaggedTensor) -> Tensor:
        """Logits [B]. `dense` is [B, dense_features], and may be None when that is 0."""
        given = 0 if dense is None else dense.shape[-1]
        if given != self.dense_features:
            raise InputError(f"the model takes {self.dense_features} dense features, not {given}")
        dense = dense if given else None
        logits = self.deep(dense, self.tables(sparse).values())
        return logits if self.linear is None else self.linear(dense, sparse, logits)

    def deep(self, dense: Tensor | None, pooled: Tensor) -> Tensor:
        """Logits [B] without the linear term, from the features' vectors side by side, [B, sum(widths)]."""
        raise NotImplementedError

    def common_width(self) -> int:
        if len(set(self.widths)) > 1:
            raise InputError(
                f"{type(self).__name__} needs tables of one width, not {sorted(set(self.widths))}; "
                "DCNv2 takes mixed widths"
            )
        return self.widths[0]

    def layers(self, inputs: int, sizes: Sequence[int], relu: bool = False) -> nn.Sequential:
        """Linear layers, each followed by a SiLU or a ReLU.

        At ReLU's kink a rounding error switches a gradient on or off, so runs on two plans drift apart.
        """
        stack = _Layers()
        for before, after in pairwise([inputs, *sizes]):
            stack.append(
                nn.Linear(before, checks.integer("a layer's size", after, 1), device=self.first_device)
            )
            stack.append(nn.ReLU(inplace=True) if relu else nn.SiLU())
        return stack


class _Layers(nn.Sequential):
    """For a few rows, calling each module costs more than its arithmetic. So inference skips those calls."""

    def forward(self, values: Tensor) -> Tensor:
        lean = torch.is_inference_mode_enabled() and not nn.modules.module._has_any_global_hook()
        for layer in self:
            kind = type(layer) if lean and not (layer._forward_hooks or layer._forward_pre_hooks) else None
            if kind is nn.Linear:
                values = nn.functional.linear(values, *layer._parameters.values())  # type: ignore[arg-type]
            else:
                values = values.relu_() if kind is nn.ReLU else layer(values)
        return values


def beside(dense: Tensor | None, pooled: Tensor) -> Tensor:
    return pooled if dense is None else torch.cat([dense, pooled], 1)
