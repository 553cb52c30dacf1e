"""Spreading tasks over the threads of all ranks. The tasks' kernels let go of Python's lock."""

import os
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import CancelledError, ThreadPoolExecutor, wait
from typing import Any, TypeVar

from forerec.comm import Ranks

Item = TypeVar("Item")
Progress = Callable[[str, int], None]  # Gets the name of a stage, and how much of it is done.
_MOST_THREADS = 16
_REPORT_SECONDS = 0.1


def thread_count() -> int:
    """This rank's share of the cores, and one more, since threads wait for the disk and for Python."""
    ranks = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    return min(-(-len(os.sched_getaffinity(0)) // ranks) + 1, _MOST_THREADS)


class Workers:
    """All ranks call `map` together."""

    def __init__(self, ranks: Ranks, progress: Progress | None = None) -> None:
        self.ranks, self.progress = ranks, progress or (lambda stage, done: None)
        self._threads = thread_count()
        self.count = sum(ranks.on_each(lambda: self._threads))
        self._lock, self._done, self._cancelled = threading.Lock(), 0, False

    def advance(self, amount: int) -> None:
        """For tasks to report their progress. It ends a task that is no longer wanted."""
        if self._cancelled:
            raise CancelledError
        with self._lock:
            self._done += amount

    def map(
        self,
        stage: str,
        task: Callable[[Item], Any],
        items: Sequence[Item],
        among: Sequence[int] | None = None,
        before: int = 0,
    ) -> list[Any]:
        """Return each item's result, sent as JSON. If several items fail, raise the first one's error.

        Only the ranks `among` take items. Progress is counted on from `before`.
        """
        ranks = self.ranks
        among = list(range(ranks.size) if among is None else among)
        numbers = (
            range(len(items))[among.index(ranks.rank) :: len(among)] if ranks.rank in among else range(0)
        )
        own: list[Any] = []
        failures: list[Exception] = []

        def work() -> list[Any]:
            try:
                self._run(stage, task, [items[number] for number in numbers], own, before, len(among))
            except Exception as error:
                failures.append(error)
            return own

        shares = ranks.on_each(work)
        results: list[Any] = []
        for number in range(len(items)):
            place, turn = divmod(number, len(among))
            if place == len(shares[among[turn]]):
                ranks.on_each(lambda: _raise(failures[0]) if ranks.rank == among[turn] else None)  # noqa: B023
            results.append(shares[among[turn]][place])
        return results

    def _run(
        self,
        stage: str,
        task: Callable[[Any], Any],
        items: list[Any],
        results: list[Any],
        before: int,
        ranks: int,
    ) -> None:
        """Run this rank's items until one fails. Progress is this rank's count times `ranks`."""
        self._done, self._cancelled = 0, False
        pool = ThreadPoolExecutor(self._threads, "forerec-preparing")
        try:
            for future in [pool.submit(task, item) for item in items]:
                while wait([future], _REPORT_SECONDS).not_done:
                    self.progress(stage, before + ranks * self._done)
                results.append(future.result())
                self.progress(stage, before + ranks * self._done)
        finally:
            self._cancelled = True
            pool.shutdown(cancel_futures=True)


def _raise(error: Exception) -> None:
    raise error
