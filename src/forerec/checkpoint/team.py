"""Steps that all ranks take together."""

from collections.abc import Callable
from typing import Any

from torch import nn

from forerec.comm import on_all_ranks
from forerec.tables import communicator_of


class Team:
    """The ranks that hold a model: one, unless it is sharded over a process group."""

    def __init__(self, model: nn.Module) -> None:
        shared = communicator_of(model)
        # Nothing else uses this channel outside backward, so no look-ahead can be queued in front.
        self.channel = None if shared is None else shared.channel("dense")
        self.rank = 0 if shared is None else shared.rank

    def together(self, tag: str, step: Callable[[], Any]) -> list[Any]:
        """Run a step on every rank and gather its JSON results. If it raises on any rank, all raise."""
        return on_all_ranks(self.channel, f"checkpoint {tag}", step)
