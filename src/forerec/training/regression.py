"""Logistic regression solved in memory, with a penalty for each group of columns chosen from the data.

Each round takes one Newton step, then moves every penalty to where the evidence is highest (MacKay's
update: the number of weights that the data determine, over their squared norm). That needs no held-out rows
and no grid. The number comes from random probes, solved by conjugate gradients as the Newton step is.
"""

import warnings
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits

PROBES = 7
SEARCH_ROUNDS = 10
FINAL_ROUNDS = 3
# Each group's variance is drawn towards this one as if by this many weights, so that a group of two or three
# weights is neither switched off nor left free by chance.
PRIOR_VARIANCE = 0.05
PRIOR_WEIGHTS = 0.5
INTERCEPT_PENALTY = 1e-2


class Design:
    """Rows of a regression: dense columns [rows, D], then sparse ones given as (row, column) entries of 1."""

    def __init__(self, dense: Tensor, rows: Tensor, columns: Tensor, sparse_width: int) -> None:
        self.dense = dense.double()
        ones = torch.ones(len(rows), dtype=torch.float64)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Sparse CSR tensor support is in beta")
            entries = torch.sparse_coo_tensor(
                torch.stack([rows, columns]), ones, (len(dense), sparse_width), check_invariants=False
            ).coalesce()
            self.sparse = entries.to_sparse_csr()
            self.sparse_transposed = entries.t().to_sparse_csr()

    def times(self, weights: Tensor) -> Tensor:
        """[columns, k] -> [rows, k]."""
        width = self.dense.shape[1]
        return (self.sparse @ weights[width:]).addmm_(self.dense, weights[:width])

    def transposed_times(self, values: Tensor) -> Tensor:
        """[rows, k] -> [columns, k]."""
        return torch.cat([self.dense.T @ values, self.sparse_transposed @ values])

    def diagonal(self, curvature: Tensor) -> Tensor:
        """Of the Hessian, for preconditioning: an id repeated within a bag is not squared."""
        return torch.cat([self.dense.square().T @ curvature, self.sparse_transposed @ curvature])


@dataclass(frozen=True)
class Solution:
    weights: Tensor  # float64 [columns]
    penalties: Tensor  # float64 [groups]; the loss is the sum over rows plus penalty × weight² / 2.


def solve(design: Design, labels: Tensor, groups: Tensor, penalties: Tensor | None = None) -> Solution:
    """Fit the weights, and the penalties too unless they are given.

    `groups` gives each column's group. Group 0 is the intercept, which is all but free.
    """
    labels = labels.double()[:, None]
    count = int(groups.max()) + 1
    searching = SEARCH_ROUNDS if penalties is None else 0
    if penalties is None:
        penalties = torch.full((count,), 4.0, dtype=torch.float64)
        penalties[0] = INTERCEPT_PENALTY
    weights = torch.zeros(len(groups), 1, dtype=torch.float64)
    generator = torch.Generator().manual_seed(0)
    probes = torch.randint(2, (len(groups), PROBES), generator=generator).double() * 2 - 1
    solved = torch.zeros_like(probes)

    for _ in range(FINAL_ROUNDS):
        weights = _newton_step(design, labels, penalties[groups, None], weights)
    for _ in range(searching):
        penalty = penalties[groups, None]
        solved = _solve_hessian(design, design.times(weights), penalty, penalty.sqrt() * probes, solved)
        determined = 1 - (penalty.sqrt() * probes * solved).mean(1)
        determined = torch.bincount(groups, determined, count).clamp(min=0)
        norms = torch.bincount(groups, weights[:, 0].square(), count)
        penalties = (determined + PRIOR_WEIGHTS) / (norms + PRIOR_WEIGHTS * PRIOR_VARIANCE)
        penalties[0] = INTERCEPT_PENALTY
        weights = _newton_step(design, labels, penalties[groups, None], weights)
    for _ in range(FINAL_ROUNDS):
        weights = _newton_step(design, labels, penalties[groups, None], weights)
    return Solution(weights[:, 0], penalties)


def _newton_step(design: Design, labels: Tensor, penalty: Tensor, weights: Tensor) -> Tensor:
    def loss(candidate: Tensor) -> Tensor:
        fit = binary_cross_entropy_with_logits(design.times(candidate), labels, reduction="sum")
        return fit + (penalty * candidate.square()).sum() / 2

    logits = design.times(weights)
    gradient = design.transposed_times(logits.sigmoid() - labels) + penalty * weights
    step = _solve_hessian(design, logits, penalty, gradient, torch.zeros_like(weights))
    before = loss(weights)
    for halvings in range(10):
        candidate = weights - step / 2**halvings
        if loss(candidate) <= before:
            return candidate
    return weights


def _solve_hessian(design: Design, logits: Tensor, penalty: Tensor, right: Tensor, start: Tensor) -> Tensor:
    curvature = logits.sigmoid() * (-logits).sigmoid()
    return _conjugate_gradients(
        lambda x: design.transposed_times(curvature * design.times(x)) + penalty * x,
        design.diagonal(curvature) + penalty,
        right,
        start,
    )


def _conjugate_gradients(
    apply: Callable[[Tensor], Tensor], diagonal: Tensor, right: Tensor, x: Tensor, steps: int = 40
) -> Tensor:
    """Solve apply(x) = right for each column, from `x`, to a thirtieth of the first residual."""
    residual = right - apply(x)
    direction = residual / diagonal
    size = (residual * direction).sum(0)
    target = size * 1e-3
    for _ in range(steps):
        if (size <= target).all():
            break
        image = apply(direction)
        length = size / (direction * image).sum(0).clamp(min=1e-300)
        x = x + length * direction
        residual = residual - length * image
        previous, size = size, (residual.square() / diagonal).sum(0)
        direction = residual / diagonal + size / previous.clamp(min=1e-300) * direction
    return x
