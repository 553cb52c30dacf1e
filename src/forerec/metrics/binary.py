"""AUC, log loss and calibration of a binary classifier, in fixed memory."""

import math
from typing import TypedDict

import numpy as np
import torch
from torch import Tensor, nn

from forerec.errors import InputError
from forerec.metrics.common import Curve, check_totals, columns
from forerec.tables import communicator_of

# A fixed, increasing map takes logits to places in a histogram, so that histograms merge by addition.
# Bins are 1e-7 wide around a logit of zero. From 0.01 to 80 their width is a ten-thousandth of the logit.
# Coarser ones reach to the end of float32, so that very large logits keep their order too.
BINS = 2**18
_UNIT = 1e-3
_KNOTS = (-100.0, -12.0, 12.0, 100.0)  # Of asinh(logit / _UNIT).
_PLACES = (0.0, 8192.0, BINS - 8192.0, BINS - 0.5)

_LOSS, _PREDICTED, _NOT_FINITE, _ROWS, _WEIGHTED = range(5)
_TOTALS = 5
_STATE_SIZE = _TOTALS + 4 * BINS


def place_of(logits: np.ndarray) -> np.ndarray:
    """The whole part is the bin; the fraction is how far through that bin the logit lies."""
    return np.interp(np.arcsinh(logits / _UNIT), _KNOTS, _PLACES)


def logit_at(places: np.ndarray) -> np.ndarray:
    return np.sinh(np.interp(places, _PLACES, _KNOTS)) * _UNIT


class BinaryResult(TypedDict):
    """Plain numbers, fit for JSON. A measure that the labels leave undefined is None."""

    auc: float | None  # Needs both classes.
    logloss: float  # Mean, in nats.
    ne: float | None  # Log loss over that of always predicting the share of positives. Needs both classes.
    calibration: float | None  # Predicted positives over actual ones. Needs a positive.
    rows: int


class BinaryMetrics:
    """Metrics of all the rows given to `update`, in 8 MB whatever their number.

    Log loss and calibration are exact. AUC comes from a histogram that also keeps where in each bin its
    rows lie. Only the order of three or more rows whose logits agree to four digits is estimated. So AUC
    of 2,000 rows or more is within 1e-4 of the exact value, unless the logits' spread is under a
    thousandth of their size.
    """

    def __init__(self) -> None:
        self._state = np.zeros(_STATE_SIZE)

    def _histogram(self) -> np.ndarray:
        """A view, `[summed weights or weighted fractions, label, bin]`."""
        return self._state[_TOTALS:].reshape(2, 2, BINS)

    def update(self, logits: Tensor, labels: Tensor, weights: Tensor | None = None) -> None:
        """Add rows, on any device. Labels are 0 or 1, and weights 0 or more.

        A logit that is not finite is only counted here. Reading a result then raises, which after a merge
        happens on every rank alike.
        """
        scores, truth, shares = columns("logit", logits, labels, weights)
        wrong = truth[(truth != 0) & (truth != 1)]
        if len(wrong):
            raise InputError(f"labels must be 0 or 1, but one is {wrong[0]:g}")
        finite = np.isfinite(scores)
        self._state[_NOT_FINITE] += len(scores) - finite.sum()
        scores, positive, shares = scores[finite], truth[finite] == 1, shares[finite]
        self._state[_ROWS] += len(scores)
        self._state[_WEIGHTED] += weights is not None
        self._state[_LOSS] += (shares * np.logaddexp(0, np.where(positive, -scores, scores))).sum()
        self._state[_PREDICTED] += (shares * _sigmoid(scores)).sum()
        fractions, bins = np.modf(place_of(scores))
        cells = bins.astype(np.int64) + positive * BINS
        counts, sums = self._histogram().reshape(2, -1)
        np.add.at(counts, cells, shares)
        np.add.at(sums, cells, shares * fractions)

    def state(self) -> Tensor:
        """A float64 copy. The sum of several states is the state of all their rows."""
        return torch.from_numpy(self._state.copy())

    @classmethod
    def from_state(cls, state: Tensor) -> "BinaryMetrics":
        """The metrics of the rows behind a `state()`, or behind a sum of several."""
        if state.shape != (_STATE_SIZE,) or state.dtype != torch.float64:
            raise InputError(
                f"a metrics state is {_STATE_SIZE} float64 values from state(), "
                f"not {state.dtype} of the shape {list(state.shape)}"
            )
        metrics = cls()
        metrics._state[:] = state.numpy(force=True)
        return metrics

    def merged(self, model: nn.Module) -> "BinaryMetrics":
        """The metrics of the rows of all of the model's ranks, which must all call this."""
        comm, state = communicator_of(model), self.state()
        return self.from_state(
            state if comm is None else comm.channel("step").all_reduce("metrics", state).result()
        )

    def _used_bins(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The bins that hold rows, lowest first, with their counts and summed fractions by label."""
        counts, sums = self._histogram()
        (bins,) = counts.any(0).nonzero()
        check_totals(self._state[_NOT_FINITE], len(bins))
        return bins, counts[:, bins], sums[:, bins]

    def result(self) -> BinaryResult:
        """A dict of `auc`, `logloss`, `ne` (normalised entropy), `calibration` and `rows`."""
        _, counts, sums = self._used_bins()
        negatives, positives = counts.sum(1).tolist()
        rows = negatives + positives
        logloss = float(self._state[_LOSS]) / rows
        auc = ne = None
        if negatives and positives:
            auc = _ordered_pairs(counts, sums, not self._state[_WEIGHTED]) / (negatives * positives)
            ne = logloss / -sum(n / rows * math.log(n / rows) for n in (negatives, positives))
        calibration = float(self._state[_PREDICTED]) / positives if positives else None
        return {
            "auc": auc,
            "logloss": logloss,
            "ne": ne,
            "calibration": calibration,
            "rows": int(self._state[_ROWS]),
        }

    def roc_curve(self, points: int = 200) -> tuple[list[float], list[float]]:
        """False and true positive rates from (0, 0) to (1, 1), about evenly spaced along the curve.

        Both lists are empty unless both classes were seen.
        """
        counts = self._used_bins()[1]
        if not counts.any(1).all():
            return [], []
        passed = np.pad(counts[:, ::-1].cumsum(1), ((0, 0), (1, 0)))
        rates = passed / passed[:, -1:]
        after = np.searchsorted(rates.sum(0), np.linspace(0, 2, max(points // 2, 2)))
        kept = np.union1d(after, np.maximum(after - 1, 0))  # The points before keep a long step's corner.
        return rates[0, kept].tolist(), rates[1, kept].tolist()

    def calibration_curve(self, groups: int = 10) -> tuple[list[float], list[float], list[int]]:
        """Mean prediction, share of positives and rows of groups of about equal size, lowest scores first.

        Rows with the same score stay together, so there can be fewer groups than asked for.
        """
        if groups < 1:
            raise InputError(f"a calibration curve needs 1 group or more, not {groups}")
        bins, counts, sums = self._used_bins()
        rows = counts.sum(0)
        predicted = rows * _sigmoid(logit_at(bins + sums.sum(0) / rows))
        group = (rows.cumsum() - rows / 2) * groups // rows.sum()
        starts = np.unique(group, return_index=True)[1]
        predicted, positives, sizes = np.add.reduceat([predicted, counts[1], rows], starts, axis=1)
        return (predicted / sizes).tolist(), (positives / sizes).tolist(), sizes.astype(np.int64).tolist()

    def curves(self) -> list[Curve]:
        """The ROC curve, if there is one, and the calibration curve."""
        roc = list(zip(*self.roc_curve(), strict=True))
        groups = list(zip(*self.calibration_curve()[:2], strict=True))
        curves = [
            Curve("ROC curve", "false positive rate", "true positive rate", "model", "chance", roc, False),
            Curve(
                "Calibration curve",
                "mean score",
                "share of positives",
                "rows grouped by score",
                "perfect",
                groups,
            ),
        ]
        return [curve for curve in curves if curve.points]


def _sigmoid(logits: np.ndarray) -> np.ndarray:
    return np.exp(-np.logaddexp(0, -logits))


def _ordered_pairs(counts: np.ndarray, sums: np.ndarray, unweighted: bool) -> float:
    """How many pairs of a positive and a negative have the positive higher, a tie counting as half."""
    negatives, positives = counts
    means = sums / np.where(counts > 0, counts, 1)
    lead = means[1] - means[0]
    # Within a bin, the share is 1/2 + lead for any two linear densities. A lone pair's order is known.
    within = np.where(
        unweighted & (negatives * positives == 1), 0.5 + np.sign(lead) / 2, np.clip(0.5 + lead, 0, 1)
    )
    return float((positives * (negatives.cumsum() - negatives + negatives * within)).sum())
