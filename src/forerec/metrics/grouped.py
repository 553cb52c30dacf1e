"""The AUC within groups of rows, such as each user's."""

import numpy as np


def grouped_auc(
    groups: np.ndarray, scores: np.ndarray, labels: np.ndarray, weights: np.ndarray | None = None
) -> float | None:
    """The exact AUC within each group that has both classes, averaged by the groups' rows or weights.

    All arguments have the shape [rows], in any order. Without such a group, the result is None.
    """
    if not len(groups):
        return None
    order = np.lexsort((scores, groups))
    groups, scores, positive = groups[order], scores[order], labels[order] == 1
    shares = np.ones(len(order)) if weights is None else weights[order].astype(np.float64)
    opens_group = np.append(True, groups[1:] != groups[:-1])
    ties = np.flatnonzero(opens_group | np.append(True, scores[1:] != scores[:-1]))  # Each run's first row.
    negatives, positives = (np.add.reduceat(shares * each, ties) for each in (~positive, positive))
    firsts = np.flatnonzero(opens_group[ties])  # Each group's first run.
    below = negatives.cumsum() - negatives
    below -= np.repeat(below[firsts], np.diff(firsts, append=len(ties)))
    ordered, negatives, positives = (
        np.add.reduceat(each, firsts) for each in (positives * (below + negatives / 2), negatives, positives)
    )
    both = (negatives > 0) & (positives > 0)
    if not both.any():
        return None
    aucs = ordered[both] / (negatives * positives)[both]
    return float(np.average(aucs, weights=(negatives + positives)[both]))
