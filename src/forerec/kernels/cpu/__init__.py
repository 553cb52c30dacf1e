"""CPU kernels, compiled by Numba for the host's vector width. No result depends on the thread count."""

from forerec.kernels.cpu.best import best_rows
from forerec.kernels.cpu.buffers import empty, put, zeros
from forerec.kernels.cpu.factors import factorise, factorise_backward
from forerec.kernels.cpu.group import Grouper as grouper
from forerec.kernels.cpu.group import shift
from forerec.kernels.cpu.initialise import initialise
from forerec.kernels.cpu.interaction import interact, interact_backward
from forerec.kernels.cpu.messages import split, unpack
from forerec.kernels.cpu.moves import copy, move_rows
from forerec.kernels.cpu.pool import Pooler as pooler
from forerec.kernels.cpu.pool import dots
from forerec.kernels.cpu.select import Selector as selector
from forerec.kernels.cpu.slots import SlotIndex
from forerec.kernels.cpu.update import Updater as updater

__all__ = [
    "SlotIndex",
    "best_rows",
    "copy",
    "dots",
    "empty",
    "factorise",
    "factorise_backward",
    "grouper",
    "initialise",
    "interact",
    "interact_backward",
    "move_rows",
    "pooler",
    "put",
    "selector",
    "shift",
    "split",
    "unpack",
    "updater",
    "zeros",
]
