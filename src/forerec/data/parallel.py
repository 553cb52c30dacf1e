"""Threads for reading and encoding, whose kernels let go of Python's lock. Results keep their order."""

import os
from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")
_MOST_THREADS = 16


def thread_count() -> int:
    """The cores that this process may use. The host's other ranks wait while a log is prepared."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min(cores, _MOST_THREADS)


def in_order(
    function: Callable[[Item], Result], items: Iterable[Item], threads: int | None = None, ahead: int = 2
) -> Generator[Result, None, None]:
    """As `map`, with at most `ahead` results waiting beyond one for each thread."""
    threads = threads or thread_count()
    pool, running = ThreadPoolExecutor(threads, "forerec-reader"), deque[Future[Result]]()
    try:
        for item in items:
            running.append(pool.submit(function, item))
            if len(running) >= threads + ahead:
                yield running.popleft().result()
        while running:
            yield running.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)
