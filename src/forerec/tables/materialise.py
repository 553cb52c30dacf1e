"""Gives memory and first values to the dense parts of a model that was built on the meta device."""

import torch
from torch import nn

from forerec.errors import UsageError
from forerec.tables.collection import Collection


def materialise_dense(model: nn.Module, device: torch.device) -> None:
    """Allocate meta tensors, then call `reset_parameters`, children first, as constructors do."""
    made: dict[torch.Tensor, torch.Tensor] = {}  # Tied tensors stay tied.
    unset: dict[str, torch.Tensor] = {}
    _visit(model, "", device, made, unset, set())
    for name, tensor in unset.items():
        if (tensor.isnan() | (tensor == _blank(tensor))).any():
            raise UsageError(
                f"{name!r} is on the meta device and no reset_parameters() sets it: give its module that "
                "method, or build that module on a real device"
            )


def _blank(tensor: torch.Tensor) -> float:
    """A value that no initialiser means. One-byte types have none, and go unchecked if there is a reset."""
    if tensor.is_floating_point() or tensor.is_complex():
        return torch.nan
    return torch.iinfo(tensor.dtype).max - 3 if tensor.dtype.itemsize > 1 else 0


def _visit(
    module: nn.Module,
    prefix: str,
    device: torch.device,
    made: dict[torch.Tensor, torch.Tensor],
    unset: dict[str, torch.Tensor],
    seen: set[nn.Module],
) -> set[bool]:
    """Returns whether each dense tensor in and under the module was on meta."""
    if isinstance(module, Collection) or module in seen:
        return set()
    seen.add(module)
    below: set[bool] = set()
    for name, child in module.named_children():
        below |= _visit(child, f"{prefix}{name}.", device, made, unset, seen)
    own: set[bool] = set()
    reset = getattr(module, "reset_parameters", None) or getattr(module, "_reset_parameters", None)
    for name, tensor in [*module._parameters.items(), *module._buffers.items()]:
        if tensor is None:
            continue
        own.add(tensor.is_meta)
        if tensor.is_meta and tensor not in made:
            blank = torch.full_like(tensor, _blank(tensor), device=device)
            made[tensor] = (
                nn.Parameter(blank, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else blank
            )
            if blank.numel() and (reset is None or blank.dtype.itemsize > 1):
                unset[prefix + name] = blank
        if tensor.is_meta:
            setattr(module, name, made[tensor])
    if reset is not None and (True in own or own | below == {True}):
        with torch.no_grad():
            reset()
        for name, tensor in [*module._parameters.items(), *module._buffers.items()]:
            if tensor is not None and prefix + name in unset:
                unset[prefix + name] = tensor  # A reset may assign a new tensor.
    return own | below
