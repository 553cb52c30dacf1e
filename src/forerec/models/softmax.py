"""The sampled softmax: each target against a few negatives that the whole step shares."""

from typing import Any

import torch
from torch import Tensor


class _SampledSoftmax(torch.autograd.Function):
    """It keeps one matrix of [targets, negatives], where autograd would make six."""

    @staticmethod
    def forward(context: Any, states: Tensor, targets: Tensor, negatives: Tensor, offsets: Tensor) -> Tensor:
        logits = offsets.addmm_(states, negatives.T)
        own = (states * targets).sum(1)
        top = torch.maximum(logits.amax(1), own)
        shares = logits.sub_(top[:, None]).exp_()
        others = shares.sum(1)
        total = others + (own - top).exp()
        context.save_for_backward(states, targets, negatives, shares, others, total)
        return total.log() + top - own

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, Tensor, Tensor, None]:
        states, targets, negatives, shares, others, total = context.saved_tensors
        scale = (gradient / total)[:, None]
        pull = -scale * others[:, None]
        return (shares @ negatives) * scale + pull * targets, pull * states, shares.T @ (scale * states), None


def sampled_softmax(states: Tensor, targets: Tensor, negatives: Tensor, offsets: Tensor) -> Tensor:
    """Each target's cross entropy, [targets], among itself and the negatives.

    Args:
        states: [targets, width]. A logit is a state's dot product with an item's row.
        targets: The rows of the items that came next, [targets, width].
        negatives: The rows of the sampled items, [negatives, width].
        offsets: [targets, negatives], which is overwritten. It is added to the negatives' logits: the log of
            the number of items that each stands for, or minus infinity to leave one out.
    """
    with torch.autocast(states.device.type, enabled=False):
        return _SampledSoftmax.apply(states.float(), targets, negatives, offsets)
