import numpy as np
import pytest
import torch
from sklearn import metrics as reference

from forerec.metrics import BinaryMetrics, RegressionMetrics
from forerec.metrics.grouped import grouped_auc


def merged(kind, *columns):
    """The result of three parts that were measured apart."""
    parts = [kind() for _ in range(3)]
    for start, part in enumerate(parts):
        part.update(*(torch.from_numpy(column[start::3]) for column in columns))
    return kind.from_state(sum(part.state() for part in parts)).result()


@pytest.mark.parametrize("seed", range(4))
def test_weighted_metrics_are_scikit_learns(seed):
    random = np.random.default_rng(seed)
    values, weights = (
        random.normal(size=3000).round(seed),
        random.lognormal(size=3000) * 10.0 ** (2 - 2 * seed),
    )
    amounts = values + random.normal(size=3000)
    labels, weighted = (amounts > 0).astype(float), {"sample_weight": weights}

    binary = merged(BinaryMetrics, values, labels, weights)
    assert binary["auc"] == pytest.approx(reference.roc_auc_score(labels, values, **weighted), abs=1e-4)
    assert binary["logloss"] == pytest.approx(
        reference.log_loss(labels, 1 / (1 + np.exp(-values)), **weighted)
    )
    assert merged(RegressionMetrics, values, amounts, weights) == pytest.approx(
        {
            "rmse": reference.root_mean_squared_error(amounts, values, **weighted),
            "mae": reference.mean_absolute_error(amounts, values, **weighted),
            "r2": reference.r2_score(amounts, values, **weighted),
            "rows": binary["rows"],
        }
    )


@pytest.mark.parametrize("seed", range(3))
def test_grouped_auc_averages_scikit_learns_over_the_groups_with_both_classes(seed):
    random = np.random.default_rng(seed)
    groups, labels = random.zipf(1.6, 300), random.integers(2, size=300)
    scores = (labels + random.normal(size=300)).round(seed)
    mixed = [rows for each in set(groups) if len(set(labels[rows := groups == each])) == 2]
    aucs = [reference.roc_auc_score(labels[rows], scores[rows]) for rows in mixed]
    assert grouped_auc(groups, scores, labels) == pytest.approx(np.average(aucs, weights=np.sum(mixed, 1)))
    assert grouped_auc(labels, scores, labels) is None
