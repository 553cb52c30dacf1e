"""The planner's result."""

from dataclasses import dataclass

from forerec.planner.topology import Topology
from forerec.specs import Placement


@dataclass(frozen=True)
class Plan:
    """Where every table of a model lives, by `TableSpec.key`."""

    topology: Topology
    placements: dict[str, Placement]
