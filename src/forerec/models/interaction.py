"""DLRM's dot interaction, fused."""

from typing import Any

import torch

from forerec.errors import InputError
from forerec.kernels import kernels_for, pairs


def dot_interaction(dense: torch.Tensor | None, sparse: torch.Tensor) -> torch.Tensor:
    """The dense vector, if there is one, then the dot product of every pair of vectors, in float32.

    With the dense vector as number 0, pairs come in the order (0, 1), (0, 2), ..., (1, 2), ...

    Args:
        dense: [samples, width], or None.
        sparse: [samples, features, width].

    Raises:
        InputError: If the shapes or the devices do not match.
    """
    if sparse.dim() != 3 or (
        dense is not None and (dense.shape != sparse.shape[::2] or dense.device != sparse.device)
    ):
        raise InputError(
            "dot_interaction takes [samples, width] or None, and [samples, features, width], on one device, "
            f"not {None if dense is None else list(dense.shape)} and {list(sparse.shape)}"
        )
    if sparse.is_meta:
        lead, count = (0, sparse.shape[1]) if dense is None else (sparse.shape[2], sparse.shape[1] + 1)
        return sparse.new_empty(len(sparse), lead + count * (count - 1) // 2, dtype=torch.float32)
    dense, sparse = None if dense is None else dense.float().contiguous(), sparse.float().contiguous()
    if torch.compiler.is_compiling():
        return pairs.interact(dense, sparse)
    if not torch.is_grad_enabled():
        return kernels_for(sparse.device).interact(dense, sparse)
    return _Interaction.apply(dense, sparse)


class _Interaction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, dense: torch.Tensor | None, sparse: torch.Tensor) -> Any:
        ctx.save_for_backward(dense, sparse)
        return kernels_for(sparse.device).interact(dense, sparse)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> Any:
        kernels: Any = pairs if torch.is_grad_enabled() else kernels_for(gradient.device)  # For create_graph.
        return kernels.interact_backward(*ctx.saved_tensors, gradient.contiguous())
