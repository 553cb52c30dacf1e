"""DLRM (Naumov et al., 2019)."""

from collections.abc import Sequence

from torch import Tensor, nn

from forerec.errors import InputError
from forerec.models.base import ClickModel
from forerec.models.interaction import dot_interaction
from forerec.planner import checks
from forerec.tables import EmbeddingBagCollection

ACTIVATIONS = ("relu", "silu")


class DLRM(ClickModel):
    """The dot products of all pairs of features, through the `top` layers and a last one to the logit.

    Args:
        tables: An `EmbeddingBagCollection` of one width.
        dense_features: The width of the dense input, or 0.
        bottom: The layers that turn the dense features into one more vector, so they end at the tables'
            width. By default (128, that width).
        top: The widths of the layers above.
        activation: The paper's is "relu". "silu" keeps runs on different plans from drifting apart.
        linear: Whether a logistic regression is added to the logit.
        outputs: The number of logits.

    Raises:
        InputError: If the widths do not fit, or there is only one feature.
    """

    def __init__(
        self,
        tables: EmbeddingBagCollection,
        dense_features: int = 0,
        bottom: Sequence[int] | None = None,
        top: Sequence[int] = (256, 128),
        *,
        activation: str = "relu",
        linear: bool = False,
        outputs: int = 1,
    ) -> None:
        super().__init__(tables, dense_features, linear, outputs)
        width, relu = self.common_width(), checks.choice("activation", activation, ACTIVATIONS) == "relu"
        bottom = (128, width) if bottom is None else bottom
        if dense_features and list(bottom[-1:]) != [width]:
            raise InputError(
                f"DLRM's bottom layers must end at the tables' width, {width}, not {list(bottom)}"
            )
        vectors = len(self.widths) + bool(dense_features)
        if vectors < 2:
            raise InputError("DLRM scores pairs of features and there is only one; use DeepFM or DCNv2")
        inputs = vectors * (vectors - 1) // 2 + (width if dense_features else 0)
        self.bottom = self.layers(dense_features, bottom if dense_features else (), relu=relu)
        self.top = self.layers(inputs, top, relu=relu)
        self.output = nn.Linear([inputs, *top][-1], outputs, device=self.first_device)

    def deep(self, dense: Tensor | None, pooled: Tensor) -> Tensor:
        vectors = pooled.view(pooled.shape[0], len(self.widths), self.widths[0])
        interactions = dot_interaction(None if dense is None else self.through(dense, "bottom"), vectors)
        return self.through(interactions, "top").squeeze(1)
