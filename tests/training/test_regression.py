import numpy as np
import torch
from sklearn.linear_model import LogisticRegression

from forerec.training.regression import Design, solve


def problem(rows, spreads, ids=100):
    """An intercept, two dense columns, and a column of ids for each spread of true weights."""
    random = np.random.default_rng(0)
    dense = np.column_stack([np.ones(rows), random.standard_normal((rows, 2))])
    columns = random.integers(ids, size=(rows, len(spreads))) + ids * np.arange(len(spreads))
    weights = random.standard_normal(ids * len(spreads)) * np.repeat(spreads, ids)
    labels = random.logistic(size=rows) < dense @ [-1, 0.5, 0] + weights[columns].sum(1)
    places = torch.arange(rows).repeat_interleave(len(spreads))
    design = Design(torch.tensor(dense), places, torch.tensor(columns).flatten(), len(weights))
    groups = torch.repeat_interleave(torch.tensor([1, 1, 1] + [ids] * len(spreads)))
    return design, torch.tensor(labels), groups


def test_given_penalties_reach_scikit_learns_optimum():
    design, labels, groups = problem(1500, [1.0, 0.3])
    matrix = torch.cat([design.dense[:, 1:], design.sparse.to_dense()], 1).numpy()
    expected = LogisticRegression(C=0.5, solver="newton-cholesky", tol=1e-10).fit(matrix, labels.numpy())

    weights = solve(design, labels, groups, torch.tensor([1e-9, 2, 2, 2, 2], dtype=torch.float64)).weights

    np.testing.assert_allclose(weights, [*expected.intercept_, *expected.coef_[0]], atol=1e-5)


def test_chosen_penalties_find_each_groups_spread():
    spreads = solve(*problem(15_000, [1.0, 0.3, 0.0])).penalties[3:].rsqrt()
    np.testing.assert_allclose(spreads[:2], [1.0, 0.3], rtol=0.25)
    assert spreads[2] < 0.1
