"""Memory taken, by rank and by host, against limits."""

import math
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from forerec.planner.access import Floats
from forerec.planner.topology import Topology

Ranks = NDArray[np.intp]


class Limits(NamedTuple):
    """Bytes of tables."""

    device_memory: float  # Per rank.
    host_memory: float  # Per host.

    @classmethod
    def of(cls, topology: Topology, headroom: float) -> Self:
        budgets = (topology.device_memory, topology.host_memory)
        return cls(*(math.inf if size is None else size - int(size * headroom) for size in budgets))

    def covers(self, need: "Limits") -> bool:
        return need.device_memory <= self.device_memory and need.host_memory <= self.host_memory


class Ledger:
    """Counts are float64: exact up to 9 PB, and they cannot overflow."""

    def __init__(self, topology: Topology) -> None:
        self.topology = topology
        self.device = np.zeros(topology.world_size)
        self.host = np.zeros(topology.hosts)

    def added(self, ranks: Ranks, device: Floats, host: Floats) -> Self:
        """A ledger that also holds shards of these sizes on these ranks."""
        topology = self.topology
        ledger = type(self)(topology)
        ledger.device = self.device + np.bincount(ranks, device, topology.world_size)
        ledger.host = self.host + np.bincount(ranks // topology.ranks_per_host, host, topology.hosts)
        return ledger

    @property
    def peak(self) -> Limits:
        return Limits(float(self.device.max()), float(self.host.max()))


def host_share(topology: Topology) -> int:
    """How much of a byte on the device tier is also a byte of host memory."""
    return int(topology.device_type == "cpu")
