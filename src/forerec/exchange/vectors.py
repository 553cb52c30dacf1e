"""Where each bag's output, or its gradient, lies in memory."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch

from forerec.exchange.layout import Layout
from forerec.exchange.selection import Selection
from forerec.kernels import kernels_for
from forerec.kernels.jobs import Ints


@dataclass(frozen=True)
class Vectors:
    """Bag b of segment s has its float32 vector at address[s] + b * stride[s]."""

    address: Ints
    stride: Ints | int
    tensors: Sequence[torch.Tensor]


def new_outputs(layout: Layout, selection: Selection, device: torch.device) -> Vectors:
    """One [samples, all widths] matrix, or for sequences an [ids, width] matrix for each lookup."""
    empty = kernels_for(device).empty
    return vectors_of(layout, [empty(shape) for shape in output_shapes(layout, selection)])


def output_shapes(layout: Layout, selection: Selection) -> list[tuple[int, int]]:
    if not layout.sequence:
        return [(selection.stride, layout.total_width)]
    counts, widths = selection.bags.counts[layout.declared], layout.width[layout.declared]
    return list(zip(counts.tolist(), widths.tolist(), strict=True))


def vectors_of(layout: Layout, matrices: Sequence[torch.Tensor]) -> Vectors:
    """Each lookup's vectors in the outputs or their gradients, which are in declared order."""
    matrices = [matrix if matrix.stride(1) == 1 else matrix.contiguous() for matrix in matrices]
    if not layout.sequence:
        return Vectors(matrices[0].data_ptr() + 4 * layout.column, 4 * matrices[0].stride(0), matrices)
    places = np.array([(matrix.data_ptr(), 4 * matrix.stride(0)) for matrix in matrices])[layout.output]
    return Vectors(places[:, 0], places[:, 1], matrices)
