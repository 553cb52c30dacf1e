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
)  # These are no fault of one rank, so every rank raises them as they are.


class Ranks:
    """The ranks of a process group or, with None, one process. All call each method, in the same order."""

    def __init__(self, group: dist.ProcessGroup | None = None) -> None:
        self.rank, self.size = (0, 1) if group is None else (group.rank(), group.size())
        # No look-ahead posts on this channel, so its order is that of the program.
        self.channel = communicator(group).channel("dense") if self.size > 1 else None

    def on_each(self, work: Callable[[], T]) -> list[T]:
        """Every rank's result of `work`, which JSON must hold. If it raises on any rank, all raise.

        It may take longer than the collectives' timeout: a rank keeps saying that it is at work.
        """
        if (channel := self.channel) is None:
            return [work()]
        done = threading.Event()

        def beat() -> None:
            while not done.wait(HEARTBEAT_SECONDS):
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
