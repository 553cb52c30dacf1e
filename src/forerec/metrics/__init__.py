"""Streaming metrics that merge across ranks."""

from forerec.metrics.binary import BinaryMetrics

__all__ = ["BinaryMetrics"]
