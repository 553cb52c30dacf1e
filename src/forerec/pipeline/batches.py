"""Looks inside a user's batch: any nest of tuples, lists, dicts and dataclasses."""

import copy
import dataclasses
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch

from forerec.kernels import streams_for
from forerec.sparse import JaggedTensor, KeyedJaggedTensor, KeyedTensor

_MOVABLE = (torch.Tensor, JaggedTensor, KeyedJaggedTensor, KeyedTensor)


def _children(node: Any) -> dict[Any, Any]:
    if isinstance(node, Mapping):
        return dict(node)
    if isinstance(node, tuple | list):
        return dict(enumerate(node))
    if dataclasses.is_dataclass(node) and not isinstance(node, type):
        return {field.name: getattr(node, field.name, None) for field in dataclasses.fields(node)}
    return {}


def sparse_features(batch: Any) -> Iterator[KeyedJaggedTensor]:
    if isinstance(batch, KeyedJaggedTensor):
        yield batch
    for child in _children(batch).values():
        yield from sparse_features(child)


def tensors_in(batch: Any) -> Iterator[torch.Tensor]:
    if isinstance(batch, torch.Tensor):
        yield batch
    elif isinstance(batch, KeyedTensor):
        yield batch.values()
    elif isinstance(batch, JaggedTensor | KeyedJaggedTensor):
        yield from (part for part in batch._parts().values() if part is not None)
    for child in _children(batch).values():
        yield from tensors_in(child)


def _mapped(value: Any, change: Callable[[torch.Tensor], torch.Tensor]) -> Any:
    if isinstance(value, torch.Tensor):
        return change(value)
    if isinstance(value, KeyedTensor):
        return value._with(change(value.values()))
    parts = value._map(change)
    return value._with(parts) if isinstance(value, KeyedJaggedTensor) else JaggedTensor(**parts)


def to_device(batch: Any, device: torch.device) -> Any:
    """The batch itself if it is all there, or else a copy of the same shape."""
    if isinstance(batch, _MOVABLE):
        found = batch.device if isinstance(batch, torch.Tensor) else batch.device()
        return batch if found == device else _mapped(batch, streams_for(device).bring)
    old = _children(batch)
    new = {key: to_device(child, device) for key, child in old.items()}
    if all(new[key] is child for key, child in old.items()):
        return batch
    if isinstance(batch, Mapping):
        return new
    if isinstance(batch, tuple | list):
        return getattr(batch, "_make", type(batch))(new.values())
    moved = copy.copy(batch)
    for name, child in new.items():
        object.__setattr__(moved, name, child)
    return moved


def stamp(*tensors: torch.Tensor | None) -> list[tuple[int, int]]:
    """Changes when one of the tensors is replaced or written in place."""
    return [(t.data_ptr(), 0 if t.is_inference() else t._version) for t in tensors if t is not None]
