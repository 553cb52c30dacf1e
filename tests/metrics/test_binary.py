import json

import numpy as np
import pytest
import torch
from scipy.special import expit
from sklearn.calibration import calibration_curve
from sklearn.metrics import log_loss, roc_auc_score, roc_curve

from forerec.errors import InputError
from forerec.metrics import BinaryMetrics


def scored(seed, rows, share=0.3, centre=0.0, spread=1.0):
    random = np.random.default_rng(seed)
    labels = (random.permutation(rows) < max(1, share * rows)).astype(np.float32)
    return (centre + spread * (random.normal(size=rows) + labels)).astype(np.float32), labels


def measured(logits, labels):
    metrics = BinaryMetrics()
    metrics.update(torch.as_tensor(logits), torch.as_tensor(labels))
    return metrics


@pytest.mark.parametrize("seed", range(3))
def test_results_match_scikit_learn(seed):
    logits, labels = scored(seed, 5000, centre=-1)
    predictions = expit(logits.astype(np.float64))
    loss = log_loss(labels, predictions)
    result = measured(logits, labels).result()
    assert json.loads(json.dumps(result)) == pytest.approx(
        {
            "auc": roc_auc_score(labels, logits),
            "logloss": loss,
            "ne": loss / log_loss(labels, np.full(5000, 0.3)),
            "calibration": predictions.mean() / 0.3,
            "rows": 5000,
        },
        abs=1e-6,
    )


@pytest.mark.parametrize(("rows", "share"), [(2000, 0.3), (100_000, 1e-4), (100_000, 0.5)])
@pytest.mark.parametrize(
    ("centre", "spread"), [(0, 3), (-9, 0.5), (-4, 0.01), (0.7, 0.001), (0, 1e-5), (300, 100), (0, 1e30)]
)
def test_auc_holds_for_rare_positives_and_narrow_or_wide_scores(rows, share, centre, spread):
    logits, labels = scored(rows, rows, share, centre, spread)
    assert measured(logits, labels).result()["auc"] == pytest.approx(roc_auc_score(labels, logits), abs=1e-4)


@pytest.mark.parametrize("seed", range(10))
def test_auc_holds_for_a_handful_of_rows(seed):
    logits, labels = scored(seed, 60, centre=-2, spread=0.1)
    assert measured(logits, labels).result()["auc"] == pytest.approx(roc_auc_score(labels, logits), abs=1e-4)


@pytest.mark.parametrize("spread", [0, 2])
def test_tied_scores_count_half(spread):
    logits, labels = scored(0, 3000, centre=1, spread=spread)
    logits = logits.round()
    assert measured(logits, labels).result()["auc"] == pytest.approx(roc_auc_score(labels, logits), abs=1e-9)


def test_states_of_uneven_parts_add_up_to_the_whole():
    logits, labels = scored(0, 1000)
    parts = [measured(logits[a:b], labels[a:b]) for a, b in [(0, 0), (0, 1), (1, 700)]]
    parts[1].update(torch.as_tensor(logits[700:]), torch.as_tensor(labels[700:]))
    merged = BinaryMetrics.from_state(sum(part.state() for part in parts))
    assert merged.result() == pytest.approx(measured(logits, labels).result(), abs=1e-12)


def test_a_state_is_a_copy_so_reducing_it_in_place_is_safe():
    metrics = measured(*scored(0, 10))
    metrics.state().mul_(2)
    assert metrics.result()["rows"] == 10


def test_takes_a_models_output_as_it_comes():
    logits = torch.tensor([[-1.0], [2.0]], dtype=torch.bfloat16, requires_grad=True)
    assert measured(logits, torch.tensor([False, True])).result()["auc"] == 1


@pytest.mark.parametrize(("label", "calibration"), [(0, None), (1, 0.5)])
def test_one_class_leaves_auc_undefined(label, calibration):
    metrics = measured([0.0, 0.0], [label, label])
    expected = {"auc": None, "logloss": np.log(2), "ne": None, "calibration": calibration, "rows": 2}
    assert metrics.result() == pytest.approx(expected)
    assert metrics.roc_curve() == ([], [])


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
def test_an_output_that_is_not_finite_on_one_rank_fails_the_merged_result(value):
    state = measured([value, 1.0], [0, 1]).state() + measured(*scored(0, 10)).state()
    with pytest.raises(InputError, match="1 of the model's outputs are NaN or infinite"):
        BinaryMetrics.from_state(state).result()


@pytest.mark.parametrize(
    ("logits", "labels", "message"),
    [
        ([0.0, 1.0], [0, 2], "one is 2"),
        ([0.0], [np.nan], "one is nan"),
        ([0.0, 1.0], [1], "not 1 for 2"),
        ([[0.0, 1.0]], [0, 1], r"logits must have the shape .* not \[1, 2\]"),
    ],
)
def test_bad_rows_are_refused_and_not_counted(logits, labels, message):
    metrics = BinaryMetrics()
    with pytest.raises(InputError, match=message):
        metrics.update(torch.tensor(logits), torch.tensor(labels))
    with pytest.raises(InputError, match="no rows"):
        metrics.result()


def test_a_state_that_lost_its_precision_is_refused():
    with pytest.raises(InputError, match="float32"):
        BinaryMetrics.from_state(BinaryMetrics().state().float())


@pytest.mark.parametrize("share", [0.3, 0.001])
def test_the_roc_curve_is_a_short_list_of_scikit_learns_points(share):
    logits, labels = scored(0, 20_000, share)
    false, true = measured(logits, labels).roc_curve()
    exact = np.stack(roc_curve(labels, logits, drop_intermediate=False)[:2], 1)
    assert len(false) <= 200
    assert (false[0], true[0], false[-1], true[-1]) == (0, 0, 1, 1)
    assert max(np.abs(exact - point).sum(1).min() for point in zip(false, true, strict=True)) < 1e-12
    assert np.trapezoid(true, false) == pytest.approx(roc_auc_score(labels, logits), abs=2e-3)


def test_the_calibration_curve_matches_scikit_learn():
    logits, labels = scored(0, 20_000, centre=-1)
    predicted, observed, rows = measured(logits, labels).calibration_curve(10)
    expected = calibration_curve(labels, expit(logits), n_bins=10, strategy="quantile")
    np.testing.assert_allclose([observed, predicted], expected, atol=1e-3)
    assert sum(rows) == 20_000
