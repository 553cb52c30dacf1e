"""The kernel interface. `jobs` describes its records; each device type has one back end."""

from types import ModuleType

import torch

from forerec.errors import InputError


def kernels_for(device: torch.device) -> ModuleType:
    """The back end for a device. It is imported on first use, since Numba takes a while to load."""
    if device.type != "cpu":
        raise InputError(
            f"forerec has no kernels for {device.type!r} tensors; move tables and ids to the CPU"
        )
    from forerec.kernels import cpu

    return cpu
