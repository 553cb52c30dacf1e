"""Streaming metrics that merge across ranks."""

from forerec.metrics.binary import BinaryMetrics
from forerec.metrics.regression import RegressionMetrics

__all__ = ["BinaryMetrics", "RegressionMetrics"]
