"""Streaming metrics that merge across ranks."""

from forerec.metrics.binary import BinaryMetrics, BinaryResult

__all__ = ["BinaryMetrics", "BinaryResult"]
