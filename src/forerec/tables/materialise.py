"""Gives memory and first values to the dense parts of a model that was built on the meta device."""

import torch
from torch import nn

from forerec.meta import materialise
from forerec.tables.collection import Collection


def materialise_dense(model: nn.Module, device: torch.device) -> None:
    """Tables are left as they are, and so is a dense layer's weight that is tied to one."""
    materialise(model, device, [module for module in model.modules() if isinstance(module, Collection)])
