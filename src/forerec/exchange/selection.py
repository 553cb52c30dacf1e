"""The first step of routing: find a batch's features by name, check them, and copy their ids."""

from dataclasses import dataclass

import numpy as np
import torch

from forerec.errors import InputError
from forerec.exchange.layout import Layout
from forerec.kernels import kernels_for
from forerec.kernels.jobs import Bags, Ints, copy_of
from forerec.sparse import KeyedJaggedTensor

MAX_IDS = 2**31 - 1  # In one call or one step: places in the sorted order are 32 bits wide.
_INTEGERS = (torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8)


@dataclass(frozen=True)
class Selection:
    """A segment of bags for each lookup. It is a copy, so the user may reuse the batch's tensors."""

    bags: Bags
    origin: torch.Tensor | None  # int64 [ids]: each weight's place in the batch
    stride: int


def key_places(layout: Layout, keys: list[str]) -> Ints:
    """Where each lookup's feature is among a batch's keys."""
    known, found = layout.last_keys
    if keys != known:
        found = _find_keys(layout, keys)
        layout.last_keys = list(keys), found  # One assignment, since lanes bring batches at the same time.
    return found


def _find_keys(layout: Layout, keys: list[str]) -> Ints:
    places = {key: place for place, key in enumerate(keys)}
    if missing := [feature for feature in dict.fromkeys(layout.features) if feature not in places]:
        raise InputError(f"the batch lacks the features {missing}; it has {keys}")
    if len(places) < len(keys) and (
        twice := [f for f in dict.fromkeys(layout.features) if keys.count(f) > 1]
    ):
        raise InputError(f"the batch has the features {twice} more than once")
    return np.array([places[feature] for feature in layout.features])


def select(layout: Layout, features: KeyedJaggedTensor, device: torch.device) -> Selection:
    keys, stride, kernels = features.keys(), features.stride(), kernels_for(device)
    places = key_places(layout, keys)
    values = _integers("ids", features.values(), device).long()
    weights = _weights(features, device) if layout.weighted else None
    lengths = _lengths(features, device)
    if len(lengths) != len(keys) * stride:
        raise InputError(
            f"the batch has {len(lengths):,} lengths, but {stride:,} samples of the features {keys} "
            f"need {len(keys) * stride:,}"
        )
    offsets, edges = kernels.scan(lengths, len(keys), stride)
    if edges[-1] != len(values):
        raise _bad_lengths(keys, lengths, stride, len(values))
    if len(values) * len(places) > MAX_IDS and np.diff(edges)[places].sum() > MAX_IDS:
        raise InputError(f"one call takes at most {MAX_IDS:,} ids: use smaller batches")
    jobs = copy_of(layout.select_jobs)
    jobs["key"] = places
    bags, origin, faults = kernels.select(jobs, values, offsets, edges, weights, stride, layout.sequence)
    if any(faults.tolist()):
        lookup = int(faults.argmax())
        raise _bad_id(layout, lookup, values[edges[places[lookup]] : edges[places[lookup] + 1]])
    return Selection(bags, origin, stride)


def _integers(what: str, tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    if tensor.dim() != 1 or (tensor.dtype not in _INTEGERS and tensor.numel()):
        raise InputError(
            f"the batch's {what} must be a vector of integers, not {tensor.dtype} {list(tensor.shape)}"
        )
    if tensor.device != device:
        raise InputError(f"the batch's {what} are on {tensor.device}, but the tables are on {device}")
    return (tensor if tensor.dtype in _INTEGERS[:2] else tensor.long()).contiguous()


def _lengths(features: KeyedJaggedTensor, device: torch.device) -> torch.Tensor:
    offsets = features.offsets_or_none()
    if offsets is not None and offsets.numel() and (first := int(_integers("offsets", offsets, device)[0])):
        raise InputError(f"the batch's offsets must start at 0, not at {first}")
    return _integers("lengths", features.lengths(), device)


def _weights(features: KeyedJaggedTensor, device: torch.device) -> torch.Tensor:
    weights, values = features.weights_or_none(), features.values()
    if weights is None:
        raise InputError("the collection is weighted, but the batch has no weights")
    if weights.shape != values.shape or weights.device != device:
        raise InputError(
            f"the batch needs a weight for each of its {len(values):,} ids, on {device}, "
            f"but has weights of shape {list(weights.shape)} on {weights.device}"
        )
    return weights.detach().float().contiguous()


def _bad_lengths(keys: list[str], lengths: torch.Tensor, stride: int, limit: int) -> InputError:
    if (wrong := ((lengths < 0) | (lengths > limit)).nonzero()).numel():
        bag = int(wrong[0])
        return InputError(
            f"feature {keys[bag // stride]!r} has length {int(lengths[bag]):,} in sample {bag % stride}, "
            f"but lengths run from 0 to the batch's {limit:,} ids"
        )
    sums = dict(zip(keys, lengths.view(len(keys), stride).sum(1).tolist(), strict=True))
    return InputError(
        f"the batch's lengths add up to {sum(sums.values()):,}, but it has {limit:,} ids. By feature: {sums}"
    )


def _bad_id(layout: Layout, lookup: int, values: torch.Tensor) -> InputError:
    spec = layout.specs[layout.table[lookup]]
    value = int(values[(values < 0) | (values >= spec.rows)][0])
    return InputError(
        f"feature {layout.features[lookup]!r} has id {value}, but table {spec.name!r} has "
        f"{spec.rows} rows: its ids run from 0 to {spec.rows - 1}"
    )
