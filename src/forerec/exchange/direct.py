"""A shortcut on the CPU, where a small batch would spend its time in routing."""

from typing import TYPE_CHECKING

import numpy as np
import torch

from forerec.exchange.layout import Layout
from forerec.exchange.selection import MAX_IDS, key_places
from forerec.kernels import kernels_for
from forerec.kernels.jobs import FORMATS, Bags, Ints, bag_jobs
from forerec.sparse import KeyedJaggedTensor

if TYPE_CHECKING:
    from forerec.kernels.cpu.infer import BatchPooler

_CPU = torch.device("cpu")
_IDS, _LENGTHS, _WEIGHTS = (torch.int64,), (torch.int32, torch.int64), (torch.float32,)


class DirectLookup:
    """Pools from whole tables. `addresses` has each one's address and stride, in the layout's order.

    It gives None for any batch that is not plainly right. The data path then converts it, or says what is
    wrong with it.
    """

    def __init__(self, layout: Layout, addresses: Ints, owners: object = None) -> None:
        self._layout, self.addresses, self._owners = layout, addresses, owners  # Which keep the tables alive.
        addresses = addresses[layout.table]
        self._first_bags = np.zeros(2, np.int64)
        self._jobs = bag_jobs(
            len(layout.table),
            width=layout.width,
            source=addresses[:, 0],
            source_stride=addresses[:, 1],
            format=np.array([FORMATS[spec.data_type] for spec in layout.specs])[layout.table],
            mean=layout.mean,
            target=4 * layout.column,
            target_stride=4 * layout.total_width,
        )
        self._expect(list(dict.fromkeys(layout.features)))

    @staticmethod
    def serves(layout: Layout) -> bool:
        return not layout.sequence and all(spec.padding is None for spec in layout.specs)

    def with_bags(self, features: KeyedJaggedTensor) -> tuple[torch.Tensor, Bags] | None:
        """Also what `select` would give, for an unweighted batch whose keys are the lookups' in order."""
        count, stride, first_bags = len(self._layout.features), features.stride(), self._first_bags
        if features.keys() != self._layout.features or not 0 < count * stride <= features._bags():
            return None
        kernels = kernels_for(_CPU)
        offsets = kernels.empty((count * stride + 1,), torch.int64)
        ids = kernels.empty((features.values().numel(),), torch.int64)
        if ids.numel() > MAX_IDS or (pooled := self(features, (offsets, ids))) is None:
            return None
        if first_bags[1] != stride:
            self._first_bags = first_bags = np.arange(count + 1) * stride
        return pooled, Bags(ids, offsets, None, first_bags, offsets.numpy()[::stride])

    def __call__(
        self, features: KeyedJaggedTensor, kept: tuple[torch.Tensor, torch.Tensor] | None = None
    ) -> torch.Tensor | None:
        (known, pooler), keys, stride = self._last, features.keys(), features.stride()
        if keys != known:
            pooler = self._expect(keys)[1]
        values, weights = features.values(), features.weights_or_none() if self._layout.weighted else None
        if (offsets := features.offsets_or_none()) is not None and not (
            _plain(offsets, _LENGTHS, len(keys) * stride + 1) and offsets[0] == 0
        ):
            return None
        lengths, count = features.lengths(), values.numel()
        if not (_plain(values, _IDS, count) and _plain(lengths, _LENGTHS, len(keys) * stride)):
            return None
        if self._layout.weighted and (weights is None or not _plain(weights, _WEIGHTS, count)):
            return None
        return pooler(values, lengths, weights, stride, kept)

    def _expect(self, keys: list[str]) -> "tuple[list[str], BatchPooler]":
        from forerec.kernels.cpu.infer import BatchPooler  # It loads Numba.

        layout = self._layout
        facts = np.stack([key_places(layout, keys), layout.select_jobs["rows"]], 1)
        # One assignment, since threads may bring batches with different keys.
        self._last = last = list(keys), BatchPooler(self._jobs, facts, len(keys), layout.total_width)
        return last


def _plain(tensor: torch.Tensor, dtypes: tuple[torch.dtype, ...], size: int) -> bool:
    return tensor.dtype in dtypes and tensor.is_cpu and tensor.shape == (size,) and tensor.is_contiguous()
