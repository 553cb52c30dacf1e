"""Triton kernels. No float is added atomically, so the same input always gives the same bits."""

from functools import partial

import torch

from forerec.kernels.cuda.group import group, shift
from forerec.kernels.cuda.initialise import initialise
from forerec.kernels.cuda.launch import Launcher
from forerec.kernels.cuda.messages import split, unpack
from forerec.kernels.cuda.moves import copy, move_rows
from forerec.kernels.cuda.pool import dots, pool, spread
from forerec.kernels.cuda.select import scan, select
from forerec.kernels.cuda.slots import SlotIndex
from forerec.kernels.cuda.update import squares, update
from forerec.kernels.pairs import interact, interact_backward


class Backend:
    """The functions of `kernels.cpu`, on a CUDA device's current stream, or interpreted on "cpu".

    A job's addresses must be in the device's memory, or in pinned memory. Only `scan`, `select`, `group`,
    `split` and a `SlotIndex` wait for the device.
    """

    def __init__(self, device: torch.device | str) -> None:
        launcher = Launcher(torch.device(device))
        self.device, self.empty, self.zeros = launcher.device, launcher.empty, launcher.zeros
        self.scan, self.select = partial(scan, launcher), partial(select, launcher)
        self.group, self.initialise = partial(group, launcher), partial(initialise, launcher)
        self.split, self.unpack = partial(split, launcher), partial(unpack, launcher)
        self.copy, self.move_rows = partial(copy, launcher), partial(move_rows, launcher)
        self.pool, self.dots = partial(pool, launcher), partial(dots, launcher)
        self.spread, self.squares = partial(spread, launcher), partial(squares, launcher)
        self.update, self.shift = partial(update, launcher), partial(shift, launcher)
        self.SlotIndex = partial(SlotIndex, launcher)
        self.interact, self.interact_backward = interact, interact_backward
