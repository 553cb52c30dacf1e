"""Optimizers for tables, which update in `step()`."""

from forerec.optim.gradients import LossScaler
from forerec.optim.rules import SGD, Adagrad, Adam, RowWiseAdagrad

__all__ = ["SGD", "Adagrad", "Adam", "LossScaler", "RowWiseAdagrad"]
