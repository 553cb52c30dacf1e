"""Exports, and the predictor that loads one onto the devices of a single process."""

from forerec.inference.exporting import export
from forerec.inference.predictor import Predictor

__all__ = ["Predictor", "export"]
