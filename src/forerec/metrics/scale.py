"""A fixed, increasing map from logits to places in a histogram, so that histograms merge by addition.

Bins are 1e-7 wide around a logit of zero. From 0.01 to 80 their width is a ten-thousandth of the logit.
Coarser ones reach to the end of float32, so that very large logits keep their order too.
"""

import numpy as np

BINS = 2**18

_UNIT = 1e-3
_KNOTS = (-100.0, -12.0, 12.0, 100.0)  # Of asinh(logit / _UNIT).
_PLACES = (0.0, 8192.0, BINS - 8192.0, BINS - 0.5)


def place_of(logits: np.ndarray) -> np.ndarray:
    """The whole part is the bin; the fraction is how far through that bin the logit lies."""
    return np.interp(np.arcsinh(logits / _UNIT), _KNOTS, _PLACES)


def logit_at(places: np.ndarray) -> np.ndarray:
    return np.sinh(np.interp(places, _PLACES, _KNOTS)) * _UNIT
