"""CPU kernels, compiled by Numba for the host's vector width. No result depends on the thread count."""

from forerec.kernels.cpu import dense
from forerec.kernels.cpu.buffers import empty, zeros
from forerec.kernels.cpu.group import group, shift
from forerec.kernels.cpu.initialise import initialise
from forerec.kernels.cpu.interaction import interact, interact_backward
from forerec.kernels.cpu.messages import split, unpack
from forerec.kernels.cpu.moves import copy, move_rows
from forerec.kernels.cpu.pool import dots, pool, spread
from forerec.kernels.cpu.select import scan, select
from forerec.kernels.cpu.slots import SlotIndex
from forerec.kernels.cpu.update import group_and_update, squares, update

__all__ = [
    "SlotIndex",
    "copy",
    "dense",
    "dots",
    "empty",
    "group",
    "group_and_update",
    "initialise",
    "interact",
    "interact_backward",
    "move_rows",
    "pool",
    "scan",
    "select",
    "shift",
    "split",
    "spread",
    "squares",
    "unpack",
    "update",
    "zeros",
]
