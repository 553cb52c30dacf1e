"""A shortcut for inference on the CPU, where a small batch would spend its time in routing."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np
import torch

from forerec.exchange.layout import Layout
from forerec.exchange.selection import key_places
from forerec.kernels.jobs import FORMATS, bag_jobs
from forerec.sparse import KeyedJaggedTensor
from forerec.storage.store import addresses_of

if TYPE_CHECKING:
    from forerec.kernels.cpu.infer import BatchPooler

_IDS, _LENGTHS, _WEIGHTS = (torch.int64,), (torch.int32, torch.int64), (torch.float32,)


class DirectLookup:
    """Pools from whole tables that never move, given in the layout's order, without copying the ids.

    It gives None for any batch that is not plainly right. The data path then converts it, or says what is
    wrong with it.
    """

    def __init__(self, layout: Layout, matrices: Sequence[torch.Tensor]) -> None:
        self._layout, self._matrices = layout, matrices
        addresses = np.array([addresses_of(matrix, {}) for matrix in matrices])[layout.table]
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

    def __call__(self, features: KeyedJaggedTensor) -> torch.Tensor | None:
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
        return pooler(values, lengths, weights, stride)

    def _expect(self, keys: list[str]) -> "tuple[list[str], BatchPooler]":
        from forerec.kernels.cpu.infer import BatchPooler  # It loads Numba.

        layout = self._layout
        facts = np.stack([key_places(layout, keys), layout.select_jobs["rows"]], 1)
        # One assignment, since threads may bring batches with different keys.
        self._last = last = list(keys), BatchPooler(self._jobs, facts, len(keys), layout.total_width)
        return last


def _plain(tensor: torch.Tensor, dtypes: tuple[torch.dtype, ...], size: int) -> bool:
    return tensor.dtype in dtypes and tensor.is_cpu and tensor.shape == (size,) and tensor.is_contiguous()
