"""From a model's description, which JSON can hold, to its module."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from forerec.errors import InputError
from forerec.models.base import ClickModel
from forerec.models.dcn import DCNv2
from forerec.models.deepfm import DeepFM
from forerec.models.dlrm import ACTIVATIONS, DLRM
from forerec.planner import checks
from forerec.specs import MAX_WIDTH, EmbeddingBagConfig, PoolingType
from forerec.tables import EmbeddingBagCollection

# Each model's class, and its layer arguments with their defaults. None is the class's own default.
MODELS: dict[str, tuple[type[ClickModel], dict[str, Any]]] = {
    "deepfm": (DeepFM, {"top": [64, 32]}),
    "dlrm": (DLRM, {"bottom": None, "top": [256, 128], "activation": "silu"}),
    "dcn": (DCNv2, {"top": [64, 32], "cross_layers": 2, "cross_rank": 32}),
}
MAX_LAYER = 65_536
MAX_LAYERS = 64


@dataclass(frozen=True, kw_only=True)
class Architecture:
    """A built-in model, apart from its features. Layers that are left out get the model's defaults."""

    name: str = "deepfm"
    dim: int = 16
    linear: bool = True
    bottom: Sequence[int] | None = None
    top: Sequence[int] | None = None
    cross_layers: int | None = None
    cross_rank: int | None = None
    activation: str | None = None

    def __post_init__(self) -> None:
        defaults = MODELS[checks.choice("the model", self.name, MODELS)][1]
        checks.integer("dim", self.dim, 1, MAX_WIDTH)
        if not isinstance(self.linear, bool):
            raise InputError(f"linear must be true or false, not {self.linear!r}")
        for key in ("bottom", "top", "cross_layers", "cross_rank", "activation"):
            value = getattr(self, key)
            if value is None:
                object.__setattr__(self, key, defaults.get(key))
            elif key not in defaults:
                raise InputError(f"the model {self.name} has no setting {key}; it has {', '.join(defaults)}")
            elif key == "activation":
                checks.choice(key, value, ACTIVATIONS)
            elif key.startswith("cross"):
                checks.integer(key, value, 1, MAX_LAYERS if key == "cross_layers" else MAX_LAYER)
            elif isinstance(value, list | tuple) and len(value) <= MAX_LAYERS:
                object.__setattr__(self, key, [checks.integer(key, size, 1, MAX_LAYER) for size in value])
            else:
                raise InputError(f"{key} must be a list of up to {MAX_LAYERS} layer sizes, not {value!r}")


def build_model(description: dict[str, Any], device: str = "meta") -> ClickModel:
    """The module of `{"architecture": {...}, "dense_features": D, "features": [{name, rows, is_list}]}`.

    Each feature has a table of its own name. Lists are pooled by their mean.
    """
    architecture = Architecture(**description["architecture"])
    features = description["features"]
    # The spread of the summed dot products grows with the number of features times this bound squared.
    bound = 0.05 * math.sqrt(8 / max(len(features), 8))
    configs = [
        EmbeddingBagConfig(
            name=feature["name"],
            num_embeddings=feature["rows"],
            embedding_dim=architecture.dim,
            feature_names=[feature["name"]],
            pooling=PoolingType.MEAN if feature["is_list"] else PoolingType.SUM,
            weight_init_min=-bound,
            weight_init_max=bound,
        )
        for feature in features
    ]
    kind, arguments = MODELS[architecture.name]
    return kind(
        EmbeddingBagCollection(configs, device=device),
        description["dense_features"],
        linear=architecture.linear,
        **{key: getattr(architecture, key) for key in arguments},
    )
