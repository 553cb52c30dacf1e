"""A dense column's transform: a scaled value that outliers cannot dominate, and a quantile bucket."""

import math
from dataclasses import dataclass

import numpy as np
from numba import njit

from forerec.kernels.caching import can_cache

_LINEAR = 2.0  # Spreads from the median within which values stay linear. Past it they grow as a logarithm.
_CLIP = 8.0
_LARGEST = float(np.finfo(np.float32).max)


@njit(cache=can_cache(), nogil=True)
def _scale(
    numbers: np.ndarray, centre: float, spread: float, mean: float, deviation: float, out: np.ndarray
) -> None:
    for row in range(len(numbers)):
        value = (min(max(float(np.float32(numbers[row])), -_LARGEST), _LARGEST) - centre) / spread
        if abs(value) > _LINEAR:
            value = math.copysign(_LINEAR + math.log(abs(value) - _LINEAR + 1), value)
        out[row] = 0 if math.isnan(numbers[row]) else min(max((value - mean) / deviation, -_CLIP), _CLIP)


@njit(cache=can_cache(), nogil=True)
def _bucket(numbers: np.ndarray, edges: np.ndarray, out: np.ndarray) -> None:
    for row in range(len(numbers)):
        out[row] = not math.isnan(numbers[row])
    for edge in edges:
        for row in range(len(numbers)):
            out[row] += np.float32(numbers[row]) > edge


@dataclass(frozen=True)
class Scaling:
    """Numbers are rounded to float32 first, so that text, doubles and a request's floats all agree."""

    centre: float
    spread: float
    mean: float
    deviation: float

    def __post_init__(self) -> None:
        finite = all(isinstance(value, float) and math.isfinite(value) for value in vars(self).values())
        if not (finite and self.spread > 0 and self.deviation > 0):
            raise ValueError(f"{self} cannot scale a column")

    @classmethod
    def fit(cls, numbers: np.ndarray) -> "Scaling":
        values = _present(numbers).astype(np.float64)
        if not len(values):
            return cls(0.0, 1.0, 0.0, 1.0)
        low, centre, high = map(float, np.quantile(values, [0.25, 0.5, 0.75]))
        away = np.abs(values[values != centre] - centre)
        spread = (high - low) / 1.349 or (float(np.median(away)) if len(away) else 1.0)
        scaled = np.empty(len(values), np.float32)
        _scale(values, centre, spread, 0.0, 1.0, scaled)
        # The floor keeps the rare values of a nearly constant column from all reaching the clip.
        return cls(centre, spread, float(scaled.mean(dtype=float)), max(float(scaled.std(dtype=float)), 0.5))

    def apply(self, numbers: np.ndarray, out: np.ndarray) -> None:
        """A missing value becomes 0, the mean."""
        _scale(numbers, self.centre, self.spread, self.mean, self.deviation, out)


def _present(numbers: np.ndarray) -> np.ndarray:
    return np.clip(numbers[~np.isnan(numbers)], -_LARGEST, _LARGEST).astype(np.float32)


def fit_edges(numbers: np.ndarray, buckets: int) -> np.ndarray:
    """float32 upper edges of all buckets but the last. Few distinct values get a bucket each."""
    values = _present(numbers)
    distinct = np.unique(values)
    if len(distinct) <= buckets:
        return distinct[:-1]
    edges = np.unique(np.quantile(values, np.arange(1, buckets) / buckets, method="lower"))
    return edges[edges < distinct[-1]]


def find_buckets(numbers: np.ndarray, edges: np.ndarray, out: np.ndarray) -> None:
    """Bucket 0 is for missing values, so there are len(edges) + 2."""
    _bucket(numbers, edges, out)
