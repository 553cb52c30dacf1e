"""Reads TorchRec's own jagged tensors, without importing TorchRec."""

import sys
import weakref
from typing import Any

from forerec.errors import InputError
from forerec.sparse.keyed_jagged import KeyedJaggedTensor

# For each of TorchRec's objects, the work that was done ahead for it. All its views share that.
_prepared: weakref.WeakKeyDictionary[Any, dict[Any, Any]] = weakref.WeakKeyDictionary()


def is_torchrecs(value: Any, kind: str) -> bool:
    """Whether the value is of the TorchRec class that has this name. None is, before TorchRec is imported."""
    return isinstance(value, getattr(sys.modules.get("torchrec.sparse.jagged_tensor"), kind, ()))


def adopted(features: Any) -> KeyedJaggedTensor:
    """Either library's `KeyedJaggedTensor` as forerec's, over the same tensors."""
    if isinstance(features, KeyedJaggedTensor):
        return features
    if not is_torchrecs(features, "KeyedJaggedTensor"):
        raise InputError(
            f"a collection takes a forerec.KeyedJaggedTensor, or TorchRec's, not {type(features)}"
        )
    if features.variable_stride_per_key():
        raise InputError(
            f"the features {features.keys()} have a batch size for each key (stride_per_key_per_rank), "
            "which is not supported: give every feature a bag for every sample"
        )
    view = KeyedJaggedTensor(
        features.keys(),
        features.values(),
        features.weights_or_none(),
        features.lengths(),
        features.offsets_or_none(),
        features.stride(),
        length_per_key=features.length_per_key_or_none(),
    )
    view._prepared = _prepared.setdefault(features, {})
    return view
