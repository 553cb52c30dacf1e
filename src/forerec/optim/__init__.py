"""Optimizers for tables, which update in `step()`."""

from forerec.optim.base import TableOptimizer
from forerec.optim.gradients import LossScaler, clip_grad_norm_
from forerec.optim.rules import SGD, Adagrad, Adam, RowWiseAdagrad

__all__ = ["SGD", "Adagrad", "Adam", "LossScaler", "RowWiseAdagrad", "TableOptimizer", "clip_grad_norm_"]
