"""Jagged and keyed tensors, under TorchRec's names."""

from forerec.sparse import pytrees  # noqa: F401  # Importing it registers the three types.
from forerec.sparse.jagged import JaggedTensor
from forerec.sparse.keyed import KeyedTensor
from forerec.sparse.keyed_jagged import KeyedJaggedTensor

__all__ = ["JaggedTensor", "KeyedJaggedTensor", "KeyedTensor"]
