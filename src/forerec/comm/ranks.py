"""Long work that the ranks of a group do side by side."""

import threading
from collections.abc import Callable
from typing import Any, TypeVar

import torch.distributed as dist

from forerec.comm.communicator import communicator
from forerec.errors import InputError, StorageError

T = TypeVar("T")
HEARTBEAT_SECONDS = 5.0
_RELAYED = (
    InputError,
    StorageError,
)  # Every rank raises these errors with their own type and message, not as a CollectiveError.


class Ranks:
    """The ranks of a process group or, with None, one process. All call each method, in the same order."""

    def __init__(self, group: dist.ProcessGroup | None = None) -> None:
        self.rank, self.size = (0, 1) if group is None else (group.rank(), group.size())
        shared = communicator(group) if self.size > 1 else None
        # Prefetching never uses this channel, so all ranks post to it in program order.
        self.channel = shared.channel("dense") if shared else None
        self._pause = min(HEARTBEAT_SECONDS, shared.timeout / 4) if shared else 0

    def on_each(self, work: Callable[[], T]) -> list[T]:
        """Run `work` on each rank and return all results, sent as JSON. If one rank raises, all do.

        It may take longer than the collectives' timeout: a rank keeps saying that it is at work.
        """
        if (channel := self.channel) is None:
            return [work()]
        done = threading.Event()

        def beat() -> None:
            while not done.wait(self._pause):
                channel.all_gather_json("work done", False)

        heart = threading.Thread(target=beat, name="forerec-heartbeat", daemon=True)
        heart.start()
        outcome: Any
        failure = None
        try:
            outcome = {"result": work()}
        except _RELAYED as error:
            failure, outcome = error, {"error": [isinstance(error, StorageError), str(error)]}
        except Exception as error:
            outcome = error
        finally:
            done.set()
            heart.join()
        while not all(channel.all_gather_json("work done", True).result()):
            pass
        outcomes = channel.all_gather_json("work outcome", outcome).result()
        for kind, message in (each["error"] for each in outcomes if "error" in each):
            raise failure or _RELAYED[kind](message)
        return [each["result"] for each in outcomes]

    def on_first(self, work: Callable[[], T]) -> T:
        """Run `work` on rank 0 alone, and give every rank its result or its error."""
        return self.on_each(work if self.rank == 0 else lambda: None)[0]  # type: ignore[return-value]
