"""A channel's transfers, straight on a UCC team: its own headers have already compared the sizes."""

import torch
import torch.distributed as dist

from forerec.comm.progress import Transfer
from forerec.comm.ucc import collectives, requests
from forerec.comm.ucc.team import Team


class UccEngine:
    def __init__(self, store: dist.Store, rank: int, size: int, timeout: float) -> None:
        self._team = Team(store, rank, size, timeout)

    def all_to_all(
        self, received: torch.Tensor, sent: torch.Tensor, received_sizes: list[int], sent_sizes: list[int]
    ) -> Transfer:
        pieces = requests.split(received, received_sizes), requests.split(sent, sent_sizes)
        return self._team.run(requests.all_to_all(self._team.rank, *pieces))

    def all_reduce(self, tensor: torch.Tensor) -> Transfer:
        collectives.check_reduction("SUM", tensor.dtype)
        for request in collectives.all_reduce(tensor, "SUM", self._team.size):
            yield from self._team.run(request)

    def broadcast(self, tensor: torch.Tensor, source: int) -> Transfer:
        return self._team.run(requests.broadcast(tensor, source))

    def close(self) -> None:
        self._team.close(patience=0)
