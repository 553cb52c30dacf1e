"""Triton kernels. No float is added atomically, so the same input always gives the same bits."""

from functools import partial

import torch

from forerec.kernels.cuda.group import Grouper, shift
from forerec.kernels.cuda.initialise import initialise
from forerec.kernels.cuda.launch import Launcher
from forerec.kernels.cuda.messages import split, unpack
from forerec.kernels.cuda.moves import copy, move_rows
from forerec.kernels.cuda.pool import Pooler, dots
from forerec.kernels.cuda.select import Selector
from forerec.kernels.cuda.slots import SlotIndex
from forerec.kernels.cuda.update import Updater
from forerec.kernels.pairs import factorise, factorise_backward, interact, interact_backward
from forerec.kernels.ranking import best_rows


class Backend:
    """The `Kernels` of a CUDA device, or the same code interpreted on "cpu".

    A job's addresses must be in the device's memory, or in pinned memory.
    """

    def __init__(self, device: torch.device | str) -> None:
        launcher = Launcher(torch.device(device))
        self.empty, self.zeros, self.put = launcher.empty, launcher.zeros, launcher.put
        self.selector, self.grouper = partial(Selector, launcher), partial(Grouper, launcher)
        self.pooler, self.updater = partial(Pooler, launcher), partial(Updater, launcher)
        self.split, self.unpack = partial(split, launcher), partial(unpack, launcher)
        self.copy, self.move_rows = partial(copy, launcher), partial(move_rows, launcher)
        self.dots, self.shift = partial(dots, launcher), partial(shift, launcher)
        self.initialise, self.SlotIndex = partial(initialise, launcher), partial(SlotIndex, launcher)
        self.interact, self.interact_backward = interact, interact_backward
        self.factorise, self.factorise_backward = factorise, factorise_backward
        self.best_rows = best_rows
