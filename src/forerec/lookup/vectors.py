"""Where each bag's output, or its gradient, lies in memory."""

from collections.abc import Sequence

import numpy as np
import torch

from forerec.kernels.interface import Kernels
from forerec.kernels.jobs import Bags, Ints, Vectors
from forerec.lookup.layout import Layout


def vectors_at(kernels: Kernels, addresses: Ints, strides: Ints, tensors: Sequence[torch.Tensor]) -> Vectors:
    places = np.stack([addresses, strides], 1)
    return Vectors(0, 0, places, kernels.put(places), tensors)


class Outputs:
    """One [samples, all widths] matrix, or for sequences an [ids, width] matrix for each lookup.

    The matrices are in declared order, and the places in the layout's.
    """

    def __init__(self, layout: Layout, kernels: Kernels) -> None:
        self._layout, self._kernels = layout, kernels
        self._columns = vectors_at(kernels, 4 * layout.column, 0 * layout.column, ())[2:4]
        self._widths = layout.width[layout.declared].tolist()

    def shapes(self, bags: Bags) -> list[tuple[int, int]]:
        if not self._layout.sequence:
            return [(bags.first_bag.item(1), self._layout.total_width)]
        return list(zip(bags.counts[self._layout.declared].tolist(), self._widths, strict=True))

    def new(self, bags: Bags) -> Vectors:
        if self._layout.sequence:
            return self.of(list(map(self._kernels.empty, self.shapes(bags))))
        matrix = self._kernels.empty((bags.first_bag.item(1), width := self._layout.total_width))
        return Vectors(matrix.data_ptr(), 4 * width, *self._columns, [matrix])

    def of(self, matrices: list[torch.Tensor]) -> Vectors:
        for at, matrix in enumerate(matrices):
            if matrix.stride(1) != 1:
                matrices[at] = matrix.contiguous()
        if not self._layout.sequence:
            return Vectors(matrices[0].data_ptr(), 4 * matrices[0].stride(0), *self._columns, matrices)
        places = np.array([(each.data_ptr(), 4 * each.stride(0)) for each in matrices])[self._layout.output]
        return Vectors(0, 0, places, self._kernels.put(places), matrices)
