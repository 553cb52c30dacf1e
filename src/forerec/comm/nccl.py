"""Transfers over NCCL, which deadlocks unless all ranks launch on their communicators in the same order."""

import time
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from forerec.comm.engine import TorchEngine, host_engine, private_store
from forerec.comm.progress import Transfer, Wait, wake
from forerec.errors import CollectiveError


class LaunchOrder:
    """Rank 0 launches transfers as they become ready, and tells the others whose turn it is.

    Program order would not do: a payload that is not there yet would hold up the other channels. A transfer
    asks for its turn only once the headers show that every rank has its payload, so none waits for long.
    """

    def __init__(self, group: dist.ProcessGroup, timeout: float) -> None:
        self._engine, self._timeout = host_engine(group, timeout), timeout
        self._alone = group.size() == 1
        self._next: int | None = None  # The channel whose turn has been announced.
        self._announcing = False
        self.failure: Exception | None = None

    def launch(self, channel: int, launch: Callable[[], None]) -> Transfer:
        deadline = time.monotonic() + self._timeout

        def ready() -> bool:
            return self.failure is not None or (not self._announcing and self._next in (None, channel))

        try:
            while not self._alone and self._next != channel:
                if not (yield Wait(ready, deadline)):
                    raise TimeoutError(f"its turn to launch did not come in {self._timeout:g} s")
                if self.failure is not None:
                    raise CollectiveError(f"an earlier launch failed: {self.failure}")
                if self._next is None:
                    self._announcing, turn = True, torch.tensor([channel], device="cpu")
                    yield from self._engine.broadcast(turn, 0)
                    self._announcing, self._next = False, int(turn)
                    wake()
            launch()
            self._next = None
            wake()
        except Exception as error:
            self.fail(error)
            raise

    def fail(self, error: Exception) -> None:
        self.failure = self.failure or error
        wake()

    def close(self) -> None:
        self._engine.close()


class NcclEngine(TorchEngine):
    """A transfer ends on the host once the current stream waits for it. NCCL's watchdog times it out."""

    def __init__(self, group: dist.ProcessGroup, timeout: float, order: LaunchOrder, channel: int) -> None:
        options = dist.ProcessGroupNCCL.Options()
        options._timeout = timedelta(seconds=timeout)
        super().__init__(
            dist.ProcessGroupNCCL(private_store(group), group.rank(), group.size(), options), timeout
        )
        self._order, self._channel = order, channel

    def _run(self, method: str, *arguments: Any) -> Transfer:
        return self._order.launch(self._channel, lambda: getattr(self._backend, method)(*arguments).wait())

    def close(self) -> None:
        backend, self._backend = self._backend, None
        if backend is not None:
            # Shutting down waits for launched transfers, which a lost peer would never join.
            backend.shutdown() if self._order.failure is None else backend.abort()


def group_without_nccl(group: dist.ProcessGroup, timeout: float) -> dist.ProcessGroup:
    """The same ranks on Gloo, for host and device tensors."""
    store, rank, size = private_store(group), group.rank(), group.size()
    backend = dist.ProcessGroupGloo(store, rank, size, timedelta(seconds=timeout))
    companion, kind = dist.ProcessGroup(store, rank, size), dist.ProcessGroup.BackendType.GLOO
    companion._set_default_backend(kind)
    for device_type in ("cpu", "cuda"):
        companion._register_backend(torch.device(device_type), kind, backend)
    return companion
