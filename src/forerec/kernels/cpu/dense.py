"""Consecutive linear layers, each with or without a ReLU, as matrix products. All tensors are float32."""

from collections.abc import Sequence
from itertools import accumulate

import torch
from torch import Tensor

from forerec.kernels.cpu.buffers import empty
from forerec.kernels.cpu.launch import address_in
from forerec.kernels.cpu.products import LANES, multiply_apart, multiply_in_turn, product

__all__ = ["LANES", "Stack", "backward"]

_FEW_ROWS = 16  # Up to which making a tensor for each layer costs more than its sums.
_ONE = torch.ones(1, dtype=torch.float32, device="cpu")


class Stack:
    """Layers with weights [outputs, inputs]. It copies those, unless they are stored transposed."""

    def __init__(self, weights: Sequence[Tensor], biases: Sequence[Tensor], relus: Sequence[bool]) -> None:
        self._tensors = [(w.t().contiguous(), b.contiguous()) for w, b in zip(weights, biases, strict=True)]
        self._layers = [
            (*right.shape, right.data_ptr(), bias.data_ptr(), relu)
            for (right, bias), relu in zip(self._tensors, relus, strict=True)
        ]
        self._starts = list(accumulate((4 * layer[1] for layer in self._layers[:-1]), initial=0))

    def outputs(self, values: Tensor) -> list[Tensor]:
        """Each layer's, from contiguous values [rows, inputs]."""
        outputs = [empty((values.shape[0], layer[1])) for layer in self._layers]
        self._run(values, [each.data_ptr() for each in outputs])
        return outputs

    def result(self, values: Tensor) -> Tensor:
        """The last layer's output alone."""
        rows = values.shape[0]
        if rows > _FEW_ROWS:
            return self.outputs(values)[-1]
        scratch, result = bytearray(rows * self._starts[-1]), empty((rows, self._layers[-1][1]))
        first = address_in(scratch)
        self._run(values, [first + rows * start for start in self._starts[:-1]] + [result.data_ptr()])
        return result

    def _run(self, values: Tensor, targets: list[int]) -> None:
        rows, left, products = values.shape[0], values.data_ptr(), []
        for (depth, columns, right, bias, relu), target in zip(self._layers, targets, strict=True):
            products.append(
                product(rows, columns, depth, left, 4 * depth, 4, right, bias, target * relu, target)
            )
            left = target
        multiply_in_turn(products, rows)


def backward(
    values: Sequence[Tensor],
    weights: Sequence[Tensor],
    relus: Sequence[bool],
    gradient: Tensor,
    to_input: bool,
) -> list[Tensor | None]:
    """The gradients of the input, then of each layer's weight and bias.

    `values` are the input and each layer's output; the last is read only after a ReLU. `gradient` is its.
    """
    rows, weights = len(gradient), [weight.contiguous() for weight in weights]
    if relus[-1]:
        gradient = torch.ops.aten.threshold_backward(gradient, values[-1], 0)
    sums = [empty(each.shape) for each in values[1:-1]] + [gradient.contiguous()]  # Of each layer's sums.
    results: list[Tensor | None] = [empty(values[0].shape) if to_input else None]
    down: list[bytes] = []  # From the last layer to the first.
    across = []
    for at, weight in enumerate(weights):
        outputs, inputs = weight.shape
        own, given = sums[at].data_ptr(), values[at].data_ptr()
        if (before := sums[at - 1] if at else results[0]) is not None:
            addresses = weight.data_ptr(), 0, given * (at > 0 and relus[at - 1]), before.data_ptr()
            down.insert(0, product(rows, inputs, outputs, own, 4 * outputs, 4, *addresses))
        to_weight, to_bias = weight.new_empty(outputs, inputs), weight.new_empty(outputs)
        across.append(product(outputs, inputs, rows, own, 4, 4 * outputs, given, 0, 0, to_weight.data_ptr()))
        across.append(product(1, outputs, rows, _ONE.data_ptr(), 0, 0, own, 0, 0, to_bias.data_ptr()))
        results += to_weight, to_bias
    multiply_in_turn(down, rows)
    multiply_apart(
        across, max(len(weight) for weight in weights), max(max(weight.shape) for weight in weights)
    )
    return results
